//! The lease on a system job, held by the request that began the work or by a runner.
//!
//! A system job's record stays until an attempt succeeds. Every system task is safe to run on two
//! replicas at once, so the lease only keeps runners from doing work that is in hand. A holder that
//! loses it goes on to the end, and leaves the record to the new holder.

use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::record::{Job, Status, now};
use super::sweeps::next_sweep;
use super::task::SystemTask;
use crate::catalog::Catalog;
use crate::error::Result;
use crate::manifest::{Edit, Snapshot};

/// Shorter than `--job-lease`, because an abandoned task can refuse its namespace's writes.
const LEASE: Duration = Duration::from_secs(10);
pub const RENEWALS_PER_LEASE: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_mins(1);

/// Renews itself until it is ended or dropped.
pub struct Lease {
    catalog: Arc<Catalog>,
    /// The record as it was when the attempt began.
    job: Job,
    pub task: SystemTask,
    began: DateTime<Utc>,
    renewal: AbortOnDropHandle<()>,
}

impl Lease {
    /// Records a job for a request to run itself. It replaces a job of the same id, leased or not.
    pub async fn begin(catalog: &Arc<Catalog>, task: SystemTask) -> Result<Self> {
        let mut job = Job::system(&task);
        if matches!(task, SystemTask::Purge { .. }) {
            // Another purge must not end this record, since it may finish before this one deletes.
            job.id = format!("purge-{}", Uuid::new_v4().simple());
        }
        let add = catalog.jobs.commit(move |records| {
            let job = start_attempt(job.clone());
            job.add(records, &task).map(|()| (job, task.clone()))
        });
        let (job, task) = add.await?;
        Ok(Self::hold(catalog, job, task))
    }

    /// Takes a job for a runner, if it is still recorded, due and not leased.
    pub async fn take(catalog: &Arc<Catalog>, id: String) -> Result<Option<Self>> {
        let take = catalog.jobs.commit(move |records| {
            let Some(job) = Job::find(records, &id)?.filter(|job| job.ready_at() <= now()) else {
                return Ok(None);
            };
            let task: SystemTask = job.order(records)?;
            let job = start_attempt(job);
            job.save(records).map(|()| Some((job, task)))
        });
        Ok(take.await?.map(|(job, task)| Self::hold(catalog, job, task)))
    }

    fn hold(catalog: &Arc<Catalog>, job: Job, task: SystemTask) -> Self {
        let renewal = AbortOnDropHandle::new(tokio::spawn(renew(catalog.clone(), job.clone())));
        Self { catalog: catalog.clone(), job, task, began: now(), renewal }
    }

    /// Removes the job if `outcome` is a success, and otherwise leaves it to the runners. If that
    /// cannot be recorded, the lease runs out and the job is run once more.
    pub async fn end<T>(self, outcome: Result<T>) -> Result<T> {
        let Self { catalog, job, task, began, renewal } = self;
        drop(renewal);
        let has_succeeded = outcome.is_ok();
        let end = catalog.jobs.commit(move |records| {
            if has_succeeded {
                finish(records, &job, began)
            } else {
                back_off(records, &job, &task)
            }
        });
        if let Err(cause) = end.await {
            tracing::warn!(%cause, "the end of a system job was not recorded");
        }
        if !has_succeeded {
            catalog.jobs_changed.notify_one();
        }
        outcome
    }
}

/// Leaves a task to the runners, unless it has a job already.
pub async fn enqueue(catalog: &Catalog, task: SystemTask) -> Result<()> {
    let mut job = Job::system(&task);
    if Job::find(&*catalog.jobs.latest().await?, &job.id)?.is_some() {
        return Ok(());
    }
    // The request that began the task may be about to record its own job.
    job.requeue(now() + FIRST_BACKOFF);
    let add = catalog.jobs.commit(move |records| {
        if Job::find(records, &job.id)?.is_some() { Ok(()) } else { job.add(records, &task) }
    });
    add.await?;
    catalog.jobs_changed.notify_one();
    Ok(())
}

/// Leaves a task to the runners at once, and ends any lease or back-off that it has.
pub async fn enqueue_now(catalog: &Catalog, task: SystemTask) -> Result<()> {
    catalog.jobs.commit(move |records| Job::system(&task).add(records, &task)).await?;
    catalog.jobs_changed.notify_one();
    Ok(())
}

fn start_attempt(mut job: Job) -> Job {
    job.status = Status::Running;
    job.attempts = job.attempts.saturating_add(1);
    job.holder = Some(Uuid::new_v4().simple().to_string());
    job.leased_until = Some(now() + LEASE);
    // An attempt that brings its server down backs off too.
    job.not_before = Some(now() + backoff(job.attempts));
    job
}

fn backoff(attempts: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2_u32.saturating_pow(attempts.saturating_sub(1))).min(MAX_BACKOFF)
}

/// The stored job, if `attempt` still holds it.
fn held(records: &Snapshot, attempt: &Job) -> Result<Option<Job>> {
    Ok(Job::find(records, &attempt.id)?.filter(|job| job.holder == attempt.holder))
}

async fn renew(catalog: Arc<Catalog>, attempt: Job) {
    loop {
        sleep(LEASE / RENEWALS_PER_LEASE).await;
        let attempt = attempt.clone();
        let renewal = catalog.jobs.commit(move |records| {
            let Some(mut job) = held(records, &attempt)? else { return Ok(false) };
            job.leased_until = Some(now() + LEASE);
            job.save(records).map(|()| true)
        });
        if renewal.await == Ok(false) {
            return;
        }
    }
}

fn finish(records: &mut Edit, attempt: &Job, began: DateTime<Utc>) -> Result<()> {
    let Some(mut job) = held(records, attempt)? else { return Ok(()) };
    // The stored task, because an erasure may have asked for a later sweep meanwhile.
    let Some(due) = next_sweep(&job.order(records)?, began) else {
        Job::remove(records, &job.id);
        return Ok(());
    };
    job.attempts = 0;
    job.requeue(due);
    job.save(records)
}

fn back_off(records: &mut Edit, attempt: &Job, task: &SystemTask) -> Result<()> {
    let retry_at = now() + backoff(attempt.attempts);
    let SystemTask::Purge { namespace, partitions } = task else {
        let Some(mut job) = held(records, attempt)? else { return Ok(()) };
        job.requeue(retry_at);
        return job.save(records);
    };
    // One job for each partition: failed purges then merge, and a damaged partition holds up no
    // other. They are added even if the lease was lost, since its taker may have run too early.
    Job::remove(records, &attempt.id);
    for partition in partitions {
        let task =
            SystemTask::Purge { namespace: namespace.clone(), partitions: vec![partition.clone()] };
        let mut job = Job::system(&task);
        job.attempts = attempt.attempts;
        job.requeue(retry_at);
        job.add(records, &task)?;
    }
    Ok(())
}
