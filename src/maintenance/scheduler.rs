//! `optimize`, and the upkeep that each partition gets in the background.
//!
//! A partition that this replica writes is looked at within a second. A round over all of them
//! finds what other replicas and crashes left, and prunes versions.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::collect::prune_versions;
use super::optimize::compact_and_index;
use super::tasks::{finish_tasks, roll_back_alter};
use crate::catalog::{self, Catalog, NamespaceView, TableHandle, Target, Task};
use crate::data;
use crate::dataset::Effort;
use crate::error::{Error, Result};
use crate::format::MOUNT_KEY;
use crate::manifest::Kind;
use crate::metrics::METRICS;
use crate::partition::{Layout, Selection};
use crate::runtime::try_map_concurrently;

const PAUSE: Duration = Duration::from_millis(500);
/// How often tasks are looked for when upkeep is off or rare.
const LONGEST_TASK_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Copy, clap::Args)]
#[command(next_help_heading = "Upkeep")]
pub struct MaintenanceOptions {
    /// How often every partition is checked for compaction, indexing and pruning; 0s turns that off
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    upkeep_interval: Duration,
    /// How long a replaced version of a partition is kept
    #[arg(long, value_name = "DURATION", default_value = "1d", value_parser = humantime::parse_duration)]
    pub version_retention: Duration,
    /// How long an erasure leaves uncommitted files, which may belong to a write that is under way
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    pub orphan_grace: Duration,
}

/// Further work on a partition in each round, which a higher layer knows of.
pub type Extra = fn(Target) -> BoxFuture<'static, Result<()>>;

/// Runs for as long as the server does.
pub async fn run_scheduler(catalog: Arc<Catalog>, options: MaintenanceOptions, extra: Extra) {
    let interval = options.upkeep_interval;
    let every = |pause: Duration, catalog: Arc<Catalog>, extra: Option<Extra>| async move {
        loop {
            if extra.is_some() {
                tokio::time::sleep(pause).await;
            }
            report(run_round(&catalog, options, extra).await);
            if extra.is_none() {
                tokio::time::sleep(pause).await;
            }
        }
    };
    if interval.is_zero() {
        tokio::spawn(every(LONGEST_TASK_INTERVAL, catalog.clone(), None));
    } else {
        tokio::spawn(every(interval.min(LONGEST_TASK_INTERVAL), catalog.clone(), None));
        tokio::spawn(every(interval, catalog.clone(), Some(extra)));
    }
    loop {
        tokio::time::sleep(PAUSE).await;
        let noted: Vec<_> = catalog.written.drain();
        let oldest = noted.iter().map(|(_, since)| since.elapsed()).max();
        METRICS.maintenance_lag.set(oldest.unwrap_or_default().as_secs_f64());
        for (handle, _) in noted {
            report(Box::pin(maintain_written(&catalog, handle, !interval.is_zero())).await);
        }
    }
}

async fn maintain_written(catalog: &Arc<Catalog>, handle: TableHandle, tends: bool) -> Result<()> {
    let handle = handle.refreshed().await?;
    let (catalog, view) = (catalog.clone(), handle.partition()?.0.clone());
    if Task::of(&view.snapshot)?.is_some() {
        tokio::spawn(async move { report(finish_tasks(&catalog, &view).await) });
    }
    roll_back_alter(&handle).await?;
    if tends {
        compact_and_index(&handle, Effort::Due).await?;
    }
    Ok(())
}

pub async fn partitioned_namespaces(catalog: &Catalog) -> Result<Vec<Result<NamespaceView>>> {
    let root = catalog.manifest().latest().await?;
    if Layout::is_recorded_in(root.metadata()) {
        return Ok(vec![catalog.root.view(root)]);
    }
    let folders =
        move || root.all(Kind::Namespace).filter_map(|row| row.property(MOUNT_KEY)).collect();
    let folders: Vec<String> = tokio::task::spawn_blocking(folders).await?;
    try_map_concurrently(folders, |folder| async move { Ok(catalog.view_of(&folder).await) }).await
}

/// Finishes tasks, or with `extra` tends every partition.
async fn run_round(
    catalog: &Arc<Catalog>,
    options: MaintenanceOptions,
    extra: Option<Extra>,
) -> Result<()> {
    for view in partitioned_namespaces(catalog).await? {
        let Ok(view) = view.inspect_err(|cause| report(Err(cause.clone()))) else { continue };
        let Some(extra) = extra else {
            report(Box::pin(finish_tasks(catalog, &view)).await);
            continue;
        };
        for handle in catalog::all_handles(catalog, &view)
            .inspect_err(|cause| report(Err(cause.clone())))
            .unwrap_or_default()
        {
            let tend = async {
                let handle = handle.refreshed().await?;
                let (view, partition) = handle.partition()?;
                roll_back_alter(&handle).await?;
                data::merge_wal(&handle).await?;
                extra(catalog::system_target(catalog, view.clone(), Selection::of(&partition)))
                    .await?;
                compact_and_index(&handle, Effort::Due).await?;
                prune_versions(&handle, options.version_retention).await.map(drop)
            };
            report(Box::pin(tend).await);
        }
    }
    Ok(())
}

fn report(outcome: Result<()>) {
    match outcome {
        Ok(()) => {}
        Err(cause @ Error::Conflict(_)) => tracing::debug!(%cause, "upkeep gave way"),
        Err(cause) => tracing::warn!(%cause, "upkeep failed and will be tried again"),
    }
}
