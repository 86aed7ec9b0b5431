//! The one writer of a manifest in this process. It commits queued changes in batches.
//!
//! Each change is judged against the version that its batch lands on. After a lost race the whole
//! batch is judged again, and nothing is ever rebased.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::Instant;

use super::attempt::{Landing, land};
use super::compact::{self, Merge};
use super::edit::Edit;
use super::lock::Turn;
use super::pending::Draft;
use super::prune::Pruner;
use super::tracker::{Tracker, View};
use crate::error::{Error, Result};
use crate::metrics::METRICS;

/// Changes that may wait, and also the most in one batch.
const QUEUE_LENGTH: usize = 8192;
/// How long a batch keeps trying against other writers.
const CONTENTION_LIMIT: Duration = Duration::from_secs(30);
/// A version that was the latest this recently is built on without asking storage first.
const OPTIMISM: Duration = Duration::from_secs(1);

/// The way in to the committer, which stops when this is dropped.
pub(super) struct Queue(mpsc::Sender<Box<dyn Job>>);

impl Queue {
    /// `seed` decides the pauses between attempts.
    pub fn start(tracker: Arc<Tracker>, seed: u64) -> Self {
        let (sender, jobs) = mpsc::channel(QUEUE_LENGTH);
        let committer = Committer {
            turn: Turn::new(tracker.folder.clone(), seed),
            pruner: Pruner::start(tracker.clone()),
            tracker,
            jobs,
            batch: Vec::new(),
            merging: JoinSet::new(),
            merge: None,
            last_loss: None,
        };
        tokio::spawn(committer.run());
        Self(sender)
    }

    pub async fn submit<T: Send + 'static>(
        &self,
        change: impl FnMut(&mut Edit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let job = Box::new(Submitted { change, outcome: None, reply });
        if let Err(mpsc::error::TrySendError::Full(_)) = self.0.try_send(job) {
            return Err(Error::Throttled(format!(
                "{QUEUE_LENGTH} changes to the catalog are already waiting; try again shortly"
            )));
        }
        answer.await.unwrap_or_else(|_| Err(dropped()))
    }
}

fn dropped() -> Error {
    Error::internal("the committer dropped a change")
}

/// A change, with the type of its result erased.
trait Job: Send {
    fn apply(&mut self, edit: &mut Edit);
    /// Replies with the outcome of the last `apply`, unless the batch failed.
    fn finish(self: Box<Self>, batch: Result<()>);
}

struct Submitted<F, T> {
    change: F,
    outcome: Option<Result<T>>,
    reply: oneshot::Sender<Result<T>>,
}

impl<F: FnMut(&mut Edit) -> Result<T> + Send, T: Send> Job for Submitted<F, T> {
    fn apply(&mut self, edit: &mut Edit) {
        self.outcome = Some(edit.isolate(&mut self.change));
    }

    fn finish(self: Box<Self>, batch: Result<()>) {
        let outcome = batch.and(self.outcome.unwrap_or_else(|| Err(dropped())));
        // The caller may have gone.
        drop(self.reply.send(outcome));
    }
}

struct Committer {
    tracker: Arc<Tracker>,
    jobs: mpsc::Receiver<Box<dyn Job>>,
    batch: Vec<Box<dyn Job>>,
    turn: Turn,
    pruner: Pruner,
    /// At most one merge that is being written.
    merging: JoinSet<Result<Merge>>,
    /// A written merge, for the next commit to include.
    merge: Option<Arc<Merge>>,
    last_loss: Option<Instant>,
}

impl Committer {
    async fn run(mut self) {
        loop {
            tokio::select! {
                biased;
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
                job = self.jobs.recv() => match job {
                    Some(job) => self.batch.push(job),
                    None => return,
                },
            }
            let outcome = self.commit().await;
            for job in self.batch.drain(..) {
                job.finish(outcome.clone());
            }
            // Pruning removes the file of a merge that did not get in.
            self.merge = None;
            self.turn.release().await;
        }
    }

    async fn commit(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut take_turn = self.turn.is_wanted_elsewhere();
        let mut optimistic = !take_turn && self.last_loss.is_none_or(|at| at.elapsed() > OPTIMISM);
        while began.elapsed() < CONTENTION_LIMIT {
            if take_turn {
                self.turn.take().await;
            }
            // Before the refresh, so that a fresh version is fresh for the whole batch.
            self.fill_batch();
            let recent = |view: &View| optimistic && view.confirmed.age() < OPTIMISM;
            let (base, fresh) = match self.tracker.view().filter(recent) {
                Some(view) => (view, false),
                None => (self.tracker.refresh().await?, true),
            };
            optimistic = false;
            let Some(draft) = self.draft(&base).await? else {
                // No write will prove that the changes were judged against the latest version.
                if fresh {
                    return Ok(());
                }
                continue;
            };
            self.tracker.folder.check_conditional_writes().await?;
            // Also for an attempt that fails: on a full disk, pruning is what makes room.
            self.pruner.wake();
            match land(&self.tracker, &mut self.turn, &base, &draft).await? {
                Landing::Won => {
                    METRICS
                        .commit_batches
                        .observe(u32::try_from(self.batch.len()).map_or(f64::MAX, f64::from));
                    self.start_merge(&draft);
                    return Ok(());
                }
                Landing::Lost => {
                    METRICS.commit_conflicts.inc();
                    self.last_loss = Some(Instant::now());
                    take_turn = fresh || self.turn.is_wanted_elsewhere();
                }
            }
        }
        Err(Error::Throttled(
            "other writers kept changing the catalog first; nothing was changed, so try again"
                .into(),
        ))
    }

    fn fill_batch(&mut self) {
        let room = QUEUE_LENGTH.saturating_sub(self.batch.len());
        let waiting = std::iter::from_fn(|| self.jobs.try_recv().ok());
        self.batch.extend(waiting.take(room));
    }

    async fn draft(&mut self, base: &View) -> Result<Option<Draft>> {
        let (tracker, base) = (self.tracker.clone(), base.version.clone());
        let merge = self.merge.clone();
        let merge = merge.filter(|merge| tracker.within_lease(merge.began));
        let mut batch = std::mem::take(&mut self.batch);
        let drafting = spawn_blocking(move || {
            let mut edit = Edit::new((*base.snapshot).clone());
            for job in &mut batch {
                job.apply(&mut edit);
            }
            let (folder, retention) = (&tracker.folder, tracker.retention);
            let draft = Draft::new(folder, retention, &base, edit.finish(), merge.as_deref());
            (batch, draft)
        });
        let draft;
        (self.batch, draft) = drafting.await?;
        draft
    }

    fn start_merge(&mut self, committed: &Draft) {
        if self.merging.is_empty()
            && let Some(sources) = compact::plan(&committed.version.fragments)
        {
            let (folder, version) = (self.tracker.folder.clone(), committed.version.clone());
            self.merging.spawn(Merge::write(folder, version, sources));
        }
    }
}
