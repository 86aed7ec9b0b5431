//! The runner: the one loop of a replica that resumes unfinished work.
//!
//! It starts keys' jobs and system jobs whose lease has run out or that are due. It also drives gc,
//! and looks for namespace tasks that have no job. All work runs beside the loop, so that nothing
//! slow holds up the rest.
//!
//! Drops and batches keep records of their own in place of a job. A tombstone also reserves its
//! folder's name, and a batch's record is its commit decision, so a job would not replace either:
//! it would add two commits to every DropTable and batch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use super::Jobs;
use super::lease::{Lease, RENEWALS_PER_LEASE};
use super::record::{Job, SYSTEM, now};
use super::task::{Replay, SystemTask};
use crate::catalog::GC_GRACE;
use crate::error::Result;
use crate::maintenance::erase::resume_purge;
use crate::maintenance::finish_drops::run_finish_drops;
use crate::maintenance::namespaces::{find_namespace, find_partition};
use crate::maintenance::prune::sweep_orphans;
use crate::maintenance::tasks::{finish_tasks, scan_for_tasks};
use crate::maintenance::upkeep::Upkeep;
use crate::manifest::Snapshot;
use crate::runtime::catch_panic;

/// How many system jobs of each lane run at a time: those that requests have left, sweeps, upkeep
/// and the walk. Each kind has a lane of its own, since some fall due in great numbers.
const WORKERS: [usize; 4] = [4, 1, 4, 1];
/// How soon the runner looks again while a system job is ready.
const READY_POLL: Duration = Duration::from_secs(1);

struct Runner {
    jobs: Arc<Jobs>,
    key_slots: Arc<Semaphore>,
    lanes: [Arc<Lane>; 4],
    upkeep: Arc<Upkeep>,
    replay: Replay,
}

struct Lane {
    /// The ids of the jobs that were ready at the last look, the longest waiting first.
    ready: Mutex<VecDeque<String>>,
    workers: Arc<Semaphore>,
}

impl Lane {
    /// `None` for a job that this replica leaves to others.
    fn of(task: &SystemTask, does_upkeep: bool) -> Option<usize> {
        match task {
            SystemTask::Sweep { .. } => Some(1),
            SystemTask::Upkeep { .. } => does_upkeep.then_some(2),
            SystemTask::Walk(_) => does_upkeep.then_some(3),
            _ => Some(0),
        }
    }

    fn serve(self: &Arc<Self>, ready: VecDeque<String>, upkeep: &Arc<Upkeep>) {
        let count = ready.len();
        *self.ready.lock() = ready;
        for worker in (0..count).map_while(|_| self.workers.clone().try_acquire_owned().ok()) {
            let (lane, upkeep) = (self.clone(), upkeep.clone());
            tokio::spawn(async move {
                let next = || lane.ready.lock().pop_front();
                while let Some(id) = next() {
                    run_system_job(&upkeep, id).await;
                }
                drop(worker);
            });
        }
    }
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
    /// start, and then once in each scan interval.
    pub async fn run_forever(self: Arc<Self>, upkeep: Arc<Upkeep>, replay: Replay) {
        let scan_interval = upkeep.options.scan_interval();
        let lane = |workers| {
            Arc::new(Lane { ready: Mutex::default(), workers: Arc::new(Semaphore::new(workers)) })
        };
        let catalog = self.catalog.clone();
        let poll_interval = self.options.job_lease / RENEWALS_PER_LEASE;
        let runner = Runner {
            key_slots: Arc::new(Semaphore::new(self.options.max_running_jobs.into())),
            lanes: WORKERS.map(lane),
            upkeep,
            replay,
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
    async fn start_jobs(&self) -> Result<Duration> {
        let records = self.jobs.catalog.jobs.latest().await?;
        let until_ready = self.start_system_jobs(records.clone()).await?;
        self.jobs.start_key_jobs(&records, &self.key_slots, &self.replay).await?;
        Ok(until_ready)
    }

    async fn start_system_jobs(&self, records: Arc<Snapshot>) -> Result<Duration> {
        let does_upkeep = self.upkeep.options.is_enabled();
        let list = move || {
            // A kind that only a newer release knows is left to that release.
            let placed = |job: Job| {
                let lane = Lane::of(&job.order(&records).ok()?, does_upkeep)?;
                Some((job.ready_at(), lane, job.id))
            };
            let mut jobs: Vec<_> = Job::all(&records, SYSTEM).filter_map(placed).collect();
            jobs.sort_unstable();
            jobs
        };
        let mut jobs = spawn_blocking(list).await?;
        let now = now();
        let later = jobs.split_off(jobs.partition_point(|(ready_at, ..)| *ready_at <= now));
        for (position, lane) in self.lanes.iter().enumerate() {
            let own = jobs.iter().filter(|(_, lane, _)| *lane == position);
            lane.serve(own.map(|(.., id)| id.clone()).collect(), &self.upkeep);
        }
        let until_later = later.first().and_then(|(ready_at, ..)| (*ready_at - now).to_std().ok());
        let longest = if jobs.is_empty() { Duration::MAX } else { READY_POLL };
        Ok(until_later.map_or(longest, |wait| wait.min(longest)))
    }
}

async fn run_system_job(upkeep: &Upkeep, job: String) {
    let outcome = match Lease::take(&upkeep.catalog, job.clone()).await {
        Ok(Some(lease)) => {
            let outcome = catch_panic(run_system_task(upkeep, &lease)).await;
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
async fn run_system_task(upkeep: &Upkeep, lease: &Lease) -> Result<()> {
    let catalog = &upkeep.catalog;
    let folder = match &lease.task {
        SystemTask::Walk(lap) => return upkeep.walk(*lap, &lease.progress).await,
        SystemTask::Upkeep { namespace, table } => {
            return upkeep.run(namespace.as_deref(), table).await;
        }
        task => task.namespace().unwrap_or_default(),
    };
    let Some(view) = find_namespace(catalog, folder).await? else {
        return Ok(());
    };
    match &lease.task {
        SystemTask::Purge { partitions, .. } => resume_purge(catalog, &view, partitions).await,
        SystemTask::Sweep { partition, .. } => match find_partition(catalog, &view, partition)? {
            Some(handle) => sweep_orphans(&handle).await,
            None => Ok(()),
        },
        _ => finish_tasks(catalog, &view, &lease.progress).await,
    }
}
