//! Group commit: the one task in this process that writes a manifest, in batches of queued changes.
//!
//! Each change is checked against the version that its batch is committed on. After a conflict the
//! whole batch is applied again to the newer version. Nothing is ever rebased.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep_until};

use super::attempt::{CommitOutcome, try_commit};
use super::compact::{self, Merge};
use super::edit::Edit;
use super::lock::AdvisoryLock;
use super::pending::PendingCommit;
use super::prune::Pruner;
use super::purge::{Unpurged, WINDOWS_PER_PURGE};
use super::tracker::{HeadView, Tracker};
use crate::error::{Error, Result};
use crate::metrics::METRICS;

/// The length of the queue, and also the size of the largest batch.
const MAX_QUEUED_CHANGES: usize = 8192;
/// How long a batch keeps trying against other writers.
const CONTENTION_TIMEOUT: Duration = Duration::from_secs(30);
/// A version that was the latest this recently is built on without asking storage first.
const OPTIMISTIC_WINDOW: Duration = Duration::from_secs(1);

/// The sending end of the committer's queue. The committer stops when this is dropped.
pub(super) struct Queue(mpsc::Sender<Box<dyn QueuedChange>>);

impl Queue {
    /// `seed` decides the pauses between attempts.
    pub fn start(tracker: Arc<Tracker>, seed: u64) -> Self {
        let (sender, changes) = mpsc::channel(MAX_QUEUED_CHANGES);
        let committer = Committer {
            lock: AdvisoryLock::new(tracker.folder.clone(), seed),
            pruner: Pruner::start(tracker.clone()),
            tracker,
            changes,
            batch: Vec::new(),
            merging: JoinSet::new(),
            merge: None,
            last_conflict: None,
            purge_at: None,
            purging: Unpurged::default(),
        };
        tokio::spawn(committer.run());
        Self(sender)
    }

    pub async fn submit<T: Send + 'static>(
        &self,
        change: impl FnMut(&mut Edit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let queued = Box::new(Submitted { change, outcome: None, reply });
        if let Err(mpsc::error::TrySendError::Full(_)) = self.0.try_send(queued) {
            return Err(Error::Throttled(format!(
                "{MAX_QUEUED_CHANGES} changes to the catalog are already waiting; try again shortly"
            )));
        }
        answer.await.unwrap_or_else(|_| Err(dropped()))
    }
}

fn dropped() -> Error {
    Error::internal("the committer dropped a change")
}

/// A change, with the type of its result erased.
trait QueuedChange: Send {
    fn apply(&mut self, edit: &mut Edit);
    /// Replies with the outcome of the last `apply`, unless the batch failed.
    fn finish(self: Box<Self>, batch: Result<()>);
}

struct Submitted<F, T> {
    change: F,
    outcome: Option<Result<T>>,
    reply: oneshot::Sender<Result<T>>,
}

impl<F: FnMut(&mut Edit) -> Result<T> + Send, T: Send> QueuedChange for Submitted<F, T> {
    fn apply(&mut self, edit: &mut Edit) {
        self.outcome = Some(edit.apply_isolated(&mut self.change));
    }

    fn finish(self: Box<Self>, batch: Result<()>) {
        let outcome = batch.and(self.outcome.unwrap_or_else(|| Err(dropped())));
        // The caller may have gone.
        drop(self.reply.send(outcome));
    }
}

struct Committer {
    tracker: Arc<Tracker>,
    changes: mpsc::Receiver<Box<dyn QueuedChange>>,
    batch: Vec<Box<dyn QueuedChange>>,
    lock: AdvisoryLock,
    pruner: Pruner,
    /// At most one merge that is being written.
    merging: JoinSet<Result<Merge>>,
    /// A written merge, for the next commit to include.
    merge: Option<Arc<Merge>>,
    last_conflict: Option<Instant>,
    /// When the fragments that hold purged rows are next rewritten, and those that are due now.
    purge_at: Option<Instant>,
    purging: Unpurged,
}

impl Committer {
    async fn run(mut self) {
        loop {
            self.plan_purge();
            let purge_at = self.purge_at.unwrap_or_else(Instant::now);
            tokio::select! {
                biased;
                () = sleep_until(purge_at), if self.purge_at.is_some() => {
                    self.purge_at = None;
                    let view = self.tracker.view();
                    self.purging = view.map(|it| Unpurged::of(&it.version.stored)).unwrap_or_default();
                    continue;
                }
                Some(merge) = self.merging.join_next() => {
                    match merge.map_err(Error::from).flatten() {
                        Ok(merge) => self.merge = Some(Arc::new(merge)),
                        Err(cause) => {
                            let manifest = &self.tracker.folder.location;
                            tracing::warn!(%manifest, %cause, "compaction failed");
                            continue;
                        }
                    }
                }
                queued = self.changes.recv() => match queued {
                    Some(queued) => self.batch.push(queued),
                    None => return,
                },
            }
            let outcome = self.commit().await;
            for queued in self.batch.drain(..) {
                queued.finish(outcome.clone());
            }
            // If the commit did not include the merge, pruning deletes the merge's file.
            self.merge = None;
            self.lock.release().await;
        }
    }

    async fn commit(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut needs_lock = self.lock.is_contended();
        let mut optimistic =
            !needs_lock && self.last_conflict.is_none_or(|at| at.elapsed() > OPTIMISTIC_WINDOW);
        while began.elapsed() < CONTENTION_TIMEOUT {
            if needs_lock {
                self.lock.acquire().await;
            }
            // Fill first: the base must be read after every change of the batch arrived.
            self.fill_batch();
            let recent =
                |view: &HeadView| optimistic && view.confirmed_at.age() < OPTIMISTIC_WINDOW;
            let (base, fresh) = match self.tracker.view().filter(recent) {
                Some(view) => (view, false),
                None => (self.tracker.refresh().await?, true),
            };
            optimistic = false;
            let Some(pending) = self.prepare(&base).await? else {
                // There is nothing to write, so no put-if-absent will show that the base was the
                // latest version. The outcomes stand only if it was just read from storage.
                if fresh {
                    return Ok(());
                }
                continue;
            };
            self.tracker.folder.check_conditional_writes().await?;
            // Also for an attempt that fails: on a full disk, pruning is what makes room.
            self.pruner.wake();
            match try_commit(&self.tracker, &mut self.lock, &base, &pending).await? {
                CommitOutcome::Committed => {
                    METRICS
                        .commit_batches
                        .observe(u32::try_from(self.batch.len()).map_or(f64::MAX, f64::from));
                    self.start_merge(&pending);
                    return Ok(());
                }
                CommitOutcome::Conflict => {
                    METRICS.commit_conflicts.inc();
                    self.last_conflict = Some(Instant::now());
                    needs_lock = fresh || self.lock.is_contended();
                }
            }
        }
        Err(Error::Throttled(
            "other writers kept changing the catalog first; nothing was changed, so try again"
                .into(),
        ))
    }

    fn fill_batch(&mut self) {
        let room = MAX_QUEUED_CHANGES.saturating_sub(self.batch.len());
        let waiting = std::iter::from_fn(|| self.changes.try_recv().ok());
        self.batch.extend(waiting.take(room));
    }

    /// Applies the batch to `base` and encodes the next version. `None` if nothing changed.
    async fn prepare(&mut self, base: &HeadView) -> Result<Option<PendingCommit>> {
        let tracker = self.tracker.clone();
        let base = base.version.clone();
        let merge = self.merge.clone();
        let merge = merge.filter(|merge| tracker.within_lease(merge.began));
        let mut batch = std::mem::take(&mut self.batch);
        let preparing = spawn_blocking(move || {
            let mut edit = Edit::new((*base.snapshot).clone());
            for queued in &mut batch {
                queued.apply(&mut edit);
            }
            let folder = &tracker.folder;
            let retention = tracker.retention;
            let pending =
                PendingCommit::new(folder, retention, &base, edit.finish(), merge.as_deref());
            (batch, pending)
        });
        let (batch, pending) = preparing.await?;
        self.batch = batch;
        pending
    }

    /// Starts the next rewrite that is due, and sets a time for those that are not.
    fn plan_purge(&mut self) {
        let Some(HeadView { version, .. }) = self.tracker.view() else { return };
        if self.merging.is_empty()
            && let Some(source) = self.purging.pop(&version.fragments).cloned()
        {
            self.merging.spawn(Merge::write(
                self.tracker.folder.clone(),
                version.clone(),
                vec![source],
            ));
        }
        if self.purge_at.is_none() && !Unpurged::of(&version.stored).is_empty() {
            let pause = self.tracker.retention.saturating_mul(WINDOWS_PER_PURGE);
            self.purge_at = Instant::now().checked_add(pause);
        }
    }

    fn start_merge(&mut self, committed: &PendingCommit) {
        if self.merging.is_empty()
            && let Some(sources) = compact::plan(&committed.version.fragments)
        {
            let folder = self.tracker.folder.clone();
            let version = committed.version.clone();
            self.merging.spawn(Merge::write(folder, version, sources));
        }
    }
}
