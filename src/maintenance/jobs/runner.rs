//! The runner: the one loop of a replica that resumes unfinished work.
//!
//! It starts keys' jobs and system jobs whose lease has run out or that are due. It also drives gc,
//! and looks for namespace tasks that have no job. All work runs beside the loop, so that nothing
//! slow holds up the rest.
//!
//! Drops and batches keep records of their own in place of a job. A tombstone also reserves its
//! folder's name, and a batch's record is its commit decision, so a job would not replace either:
//! it would add two commits to every DropTable and batch.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use super::Jobs;
use super::lease::{Lease, RENEWALS_PER_LEASE};
use super::record::{Job, now};
use super::task::{SystemTask, is_sweep_id};
use crate::catalog::{Catalog, GC_GRACE};
use crate::error::Result;
use crate::maintenance::erase::resume_purge;
use crate::maintenance::finish_drops::run_finish_drops;
use crate::maintenance::namespaces::{find_namespace, find_partition};
use crate::maintenance::prune::sweep_orphans;
use crate::maintenance::tasks::{finish_tasks, scan_for_tasks};
use crate::manifest::Snapshot;
use crate::runtime::catch_panic;

/// Sweeps come on top of these. They fall due in great numbers, so they run one after another.
const MAX_RUNNING_SYSTEM_JOBS: usize = 4;
/// How soon the runner looks again while a system job is ready.
const READY_POLL: Duration = Duration::from_secs(1);

struct Runner {
    jobs: Arc<Jobs>,
    key_slots: Arc<Semaphore>,
    system_slots: Arc<Semaphore>,
    sweeps: Background,
}

/// Work of which one run at a time is under way.
#[derive(Default)]
struct Background(Option<JoinHandle<()>>);

impl Background {
    fn start_if_idle(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        if self.0.as_ref().is_none_or(JoinHandle::is_finished) {
            self.0 = Some(tokio::spawn(work));
        }
    }
}

impl Jobs {
    /// Runs for as long as the server does. It looks through all partitioned namespaces at the
    /// start, and then once in each `scan_interval`.
    pub async fn run_forever(self: Arc<Self>, scan_interval: Duration) {
        let catalog = self.catalog.clone();
        let poll_interval = self.options.job_lease / RENEWALS_PER_LEASE;
        let mut runner = Runner {
            key_slots: Arc::new(Semaphore::new(self.options.max_running_jobs.into())),
            system_slots: Arc::new(Semaphore::new(MAX_RUNNING_SYSTEM_JOBS)),
            sweeps: Background::default(),
            jobs: self,
        };
        let mut gc = Background::default();
        let mut gc_due = Instant::now();
        let mut scan = Background::default();
        let mut scan_due = Instant::now() + scan_interval;
        scan.start_if_idle(scan_for_tasks(catalog.clone(), true));
        loop {
            if gc_due <= Instant::now() {
                gc_due = Instant::now() + GC_GRACE / 2;
                gc.start_if_idle(run_finish_drops(catalog.clone()));
            }
            if scan_due <= Instant::now() {
                scan_due = Instant::now() + scan_interval;
                scan.start_if_idle(scan_for_tasks(catalog.clone(), false));
            }
            let until_ready = runner.start_jobs().await.unwrap_or_else(|cause| {
                tracing::warn!(%cause, "the queue of jobs is not served for now");
                Duration::MAX
            });
            let poll_due = Instant::now() + until_ready.min(poll_interval);
            let wake_at = poll_due.min(gc_due).min(scan_due);
            let _ = timeout_at(wake_at, catalog.jobs_changed.notified()).await;
        }
    }
}

impl Runner {
    /// Returns how long it is until a system job may be ready.
    async fn start_jobs(&mut self) -> Result<Duration> {
        let records = self.jobs.catalog.jobs.latest().await?;
        let until_ready = self.start_system_jobs(records.clone()).await?;
        self.jobs.start_key_jobs(&records, &self.key_slots).await?;
        Ok(until_ready)
    }

    async fn start_system_jobs(&mut self, records: Arc<Snapshot>) -> Result<Duration> {
        let list = move || {
            // A kind that only a newer release knows is left to that release.
            let is_known = |job: &Job| job.order::<SystemTask>(&records).is_ok();
            let known = Job::open_system(&records).filter(is_known);
            let mut jobs: Vec<_> = known.map(|job| (job.ready_at(), job.id)).collect();
            jobs.sort_unstable();
            jobs
        };
        let catalog = self.jobs.catalog.clone();
        let mut until_ready = Duration::MAX;
        let mut sweeps = Vec::new();
        for (ready_at, id) in spawn_blocking(list).await? {
            if let Ok(wait) = (ready_at - now()).to_std() {
                until_ready = until_ready.min(wait);
                break;
            }
            until_ready = READY_POLL;
            if is_sweep_id(&id) {
                sweeps.push(id);
            } else if let Ok(slot) = self.system_slots.clone().try_acquire_owned() {
                let catalog = catalog.clone();
                tokio::spawn(async move {
                    run_system_job(&catalog, id).await;
                    drop(slot);
                });
            }
        }
        if !sweeps.is_empty() {
            self.sweeps.start_if_idle(async move {
                for id in sweeps {
                    run_system_job(&catalog, id).await;
                }
            });
        }
        Ok(until_ready)
    }
}

async fn run_system_job(catalog: &Arc<Catalog>, job: String) {
    let outcome = match Lease::take(catalog, job.clone()).await {
        Ok(Some(lease)) => {
            let outcome = catch_panic(run_system_task(catalog, &lease.task)).await;
            lease.end(outcome).await
        }
        Ok(None) => Ok(()),
        Err(error) => Err(error),
    };
    if let Err(cause) = outcome {
        tracing::warn!(job, %cause, "a system job failed and will be tried again");
    }
}

/// There is nothing left to do in a namespace or a partition that has been dropped.
async fn run_system_task(catalog: &Arc<Catalog>, task: &SystemTask) -> Result<()> {
    let Some(view) = find_namespace(catalog, task.namespace()).await? else {
        return Ok(());
    };
    match task {
        SystemTask::Alter { .. } | SystemTask::Repartition { .. } | SystemTask::Erase { .. } => {
            finish_tasks(catalog, &view).await
        }
        SystemTask::Purge { partitions, .. } => resume_purge(catalog, &view, partitions).await,
        SystemTask::Sweep { partition, .. } => match find_partition(catalog, &view, partition)? {
            Some(handle) => sweep_orphans(&handle).await,
            None => Ok(()),
        },
    }
}
