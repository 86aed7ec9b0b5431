//! Schedules the second sweep that completes an erasure.
//!
//! A write that was under way during an erasure may copy erased rows into a file for up to one
//! `--orphan-grace`, and that file may be deleted only once it is a grace old. So a sweep is due two
//! graces after the erasure, rounded up to a multiple of the grace. A partition has one sweep job,
//! which runs at each multiple from the earliest that was promised to the latest that is needed.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::record::{Job, now};
use super::task::{SystemTask, sweep_id};
use crate::catalog::{Catalog, NamespaceView, TableHandle};
use crate::error::Result;
use crate::maintenance::namespaces::folder_of;
use crate::manifest::Entry;

const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// When the sweep is due for an erasure of these partitions that has just ended. `None` if there
/// is no partition.
pub fn sweep_due_at(erased: &[TableHandle]) -> Result<Option<DateTime<Utc>>> {
    Ok(interval_of(erased)?.map(|interval| first_sweep(now(), interval)))
}

fn interval_of(erased: &[TableHandle]) -> Result<Option<Duration>> {
    let Some(handle) = erased.first() else { return Ok(None) };
    Ok(Some(handle.store()?.options.orphan_grace.max(MIN_INTERVAL)))
}

/// Records a sweep of each partition, to be run at [`sweep_due_at`].
pub async fn schedule_sweeps(
    catalog: &Catalog,
    view: &NamespaceView,
    erased: &[TableHandle],
) -> Result<()> {
    let Some(interval) = interval_of(erased)? else { return Ok(()) };
    let due = first_sweep(now(), interval);
    let namespace = folder_of(catalog, view);
    let partitions: Vec<_> = erased.iter().map(|handle| handle.entry.id().to_owned()).collect();
    let schedule = catalog.jobs.commit(move |records| {
        for partition in &partitions {
            let earlier = Job::find(records, &sweep_id(&namespace, partition))?;
            let last_due = match earlier.as_ref().map(|job| job.order(records)).transpose()? {
                Some(SystemTask::Sweep { last_due, .. }) => last_due.max(due),
                _ => due,
            };
            let task = SystemTask::Sweep {
                namespace: namespace.clone(),
                partition: partition.clone(),
                interval,
                last_due,
            };
            let mut job = earlier.unwrap_or_else(|| Job::system(&task));
            job.not_before = Some(job.not_before.map_or(due, |promised| promised.min(due)));
            job.add(records, &task)?;
        }
        Ok(())
    });
    schedule.await?;
    catalog.jobs_changed.notify_one();
    Ok(())
}

/// Removes the sweeps of dropped partitions. It looks only at the jobs in memory, so that a drop
/// makes no request for this; a sweep that it misses finds no partition when it runs.
pub async fn cancel_sweeps(catalog: &Catalog, view: &NamespaceView, dropped: &[Entry]) {
    let Some(known) = catalog.jobs.cached() else { return };
    let namespace = folder_of(catalog, view);
    let mut ids: Vec<_> = dropped.iter().map(|row| sweep_id(&namespace, row.id())).collect();
    ids.retain(|id| matches!(Job::find(&known, id), Ok(Some(_))));
    if ids.is_empty() {
        return;
    }
    let cancel = catalog.jobs.commit(move |records| {
        for id in &ids {
            Job::remove(records, id);
        }
        Ok(())
    });
    if let Err(cause) = cancel.await {
        tracing::warn!(%cause, "the sweeps of dropped partitions stay until they are due");
    }
}

/// When `task` is due again after a run that began at `began`, if it is a sweep and is not done.
pub fn next_sweep(task: &SystemTask, began: DateTime<Utc>) -> Option<DateTime<Utc>> {
    match task {
        SystemTask::Sweep { interval, last_due, .. } if *last_due > began => {
            Some(nth_multiple_after(began, *interval, 1).min(*last_due))
        }
        _ => None,
    }
}

/// The third multiple is the first that is always more than two intervals away.
fn first_sweep(erased_at: DateTime<Utc>, interval: Duration) -> DateTime<Utc> {
    nth_multiple_after(erased_at, interval, 3)
}

fn nth_multiple_after(time: DateTime<Utc>, interval: Duration, n: i64) -> DateTime<Utc> {
    let interval = i64::try_from(interval.as_millis()).unwrap_or(i64::MAX).max(1);
    let millis = (time.timestamp_millis() / interval + n).saturating_mul(interval);
    DateTime::from_timestamp_millis(millis).unwrap_or(DateTime::<Utc>::MAX_UTC)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(10);

    fn at(seconds: i64) -> DateTime<Utc> {
        DateTime::from_timestamp(seconds, 0).unwrap()
    }

    #[test]
    fn a_sweep_is_due_two_to_three_graces_after_its_erasure() {
        assert_eq!([100, 109, 110].map(|it| first_sweep(at(it), GRACE)), [130, 130, 140].map(at));
    }

    #[test]
    fn a_merged_sweep_runs_at_every_time_that_was_promised() {
        let task = SystemTask::Sweep {
            namespace: String::new(),
            partition: String::new(),
            interval: GRACE,
            last_due: at(150),
        };
        let next = [131, 140, 150].map(|began| next_sweep(&task, at(began)));
        assert_eq!(next, [Some(at(140)), Some(at(150)), None]);
    }
}
