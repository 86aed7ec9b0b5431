//! The scheduler of routine maintenance: compaction, indexing, pruning and expiry of partitions.
//!
//! A partition that this replica writes is looked at within a second. A round over all of them
//! finds what other replicas and crashes left, and prunes versions. Nothing here is recorded,
//! because the next round finds whatever work is still to be done.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::namespaces::partitioned_namespaces;
use super::optimize::compact_and_index;
use super::prune::prune_versions;
use super::tasks::{catch_up, enqueue_task, roll_back_alter};
use crate::catalog::{self, Catalog, TableHandle, Target};
use crate::data;
use crate::dataset::Effort;
use crate::error::{Error, Result};
use crate::metrics::METRICS;
use crate::partition::Selection;
use crate::runtime::catch_panic;

const WRITTEN_POLL: Duration = Duration::from_millis(500);
const MAX_SCAN_INTERVAL: Duration = Duration::from_mins(1);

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

impl MaintenanceOptions {
    /// How often the job runner looks for namespace tasks that have no job. That never stops.
    pub fn scan_interval(&self) -> Duration {
        if self.upkeep_interval.is_zero() {
            return MAX_SCAN_INTERVAL;
        }
        self.upkeep_interval.min(MAX_SCAN_INTERVAL)
    }
}

/// Further work on a partition in each round, which a higher layer supplies.
pub type PartitionHook = fn(Target) -> BoxFuture<'static, Result<()>>;

/// Runs for as long as the server does.
pub async fn run_scheduler(
    catalog: Arc<Catalog>,
    options: MaintenanceOptions,
    hook: PartitionHook,
) {
    let is_enabled = !options.upkeep_interval.is_zero();
    if is_enabled {
        tokio::spawn(run_rounds(catalog.clone(), options, hook));
    }
    loop {
        tokio::time::sleep(WRITTEN_POLL).await;
        let written = catalog.written.drain();
        let oldest = written.iter().map(|(_, since)| since.elapsed()).max();
        METRICS.maintenance_lag.set(oldest.unwrap_or_default().as_secs_f64());
        for (handle, _) in written {
            report(catch_panic(maintain_written(&catalog, handle, is_enabled)).await);
        }
    }
}

async fn maintain_written(catalog: &Catalog, handle: TableHandle, compacts: bool) -> Result<()> {
    let handle = handle.refreshed().await?;
    // The write may have been refused because of a task that nobody is running.
    enqueue_task(catalog, handle.partition()?.0).await?;
    let handle = catch_up(&handle).await?;
    roll_back_alter(&handle).await?;
    if compacts {
        compact_and_index(&handle, Effort::Due).await?;
    }
    Ok(())
}

async fn run_rounds(catalog: Arc<Catalog>, options: MaintenanceOptions, hook: PartitionHook) {
    loop {
        tokio::time::sleep(options.upkeep_interval).await;
        let views = partitioned_namespaces(&catalog).await.unwrap_or_else(|error| vec![Err(error)]);
        for view in views {
            let handles = view.and_then(|view| catalog::all_handles(&catalog, &view));
            for handle in
                handles.inspect_err(|cause| report(Err(cause.clone()))).unwrap_or_default()
            {
                let retention = options.version_retention;
                report(catch_panic(maintain_partition(&catalog, handle, retention, hook)).await);
            }
        }
    }
}

async fn maintain_partition(
    catalog: &Arc<Catalog>,
    handle: TableHandle,
    retention: Duration,
    hook: PartitionHook,
) -> Result<()> {
    let handle = catch_up(&handle.refreshed().await?).await?;
    let (view, partition) = handle.partition()?;
    roll_back_alter(&handle).await?;
    data::merge_wal(&handle).await?;
    hook(catalog::system_target(catalog, view.clone(), Selection::of(&partition))).await?;
    compact_and_index(&handle, Effort::Due).await?;
    prune_versions(&handle, retention).await.map(drop)
}

fn report(outcome: Result<()>) {
    match outcome {
        Ok(()) => {}
        Err(cause @ Error::Conflict(_)) => tracing::debug!(%cause, "maintenance gave way"),
        Err(cause) => tracing::warn!(%cause, "maintenance failed and will be tried again"),
    }
}
