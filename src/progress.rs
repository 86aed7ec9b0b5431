//! [`Progress`]: how far work on many partitions has come, kept in the record of its job.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;

use crate::error::Result;

const SAVE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default)]
pub struct Checkpoint {
    pub done: u64,
    pub total: u64,
    /// Tells a later attempt where to go on. What it means is up to the work.
    pub position: Option<String>,
}

#[async_trait]
pub trait Journal: Send + Sync {
    /// Fails if the work is to stop.
    async fn save(&self, checkpoint: Checkpoint) -> Result<()>;
}

/// Clones share their state. The default is for work that has no job, and saves nothing.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Journaled>>);

struct Journaled {
    journal: Box<dyn Journal>,
    /// The latest checkpoint, and when one was last saved.
    state: Mutex<(Checkpoint, Instant)>,
}

impl Progress {
    /// Goes on from what an earlier attempt has saved.
    pub fn new(journal: impl Journal + 'static, saved: Checkpoint) -> Self {
        let state = Mutex::new((saved, Instant::now()));
        Self(Some(Arc::new(Journaled { journal: Box::new(journal), state })))
    }

    /// This one if it has a job, and otherwise `other`.
    pub fn or(&self, other: &Self) -> Self {
        if self.has_job() { self } else { other }.clone()
    }

    pub fn has_job(&self) -> bool {
        self.0.is_some()
    }

    pub fn position(&self) -> Option<String> {
        self.0.as_ref()?.state.lock().0.position.clone()
    }

    /// For work that starts at its beginning, whatever an earlier attempt has done.
    pub async fn begin(&self, total: usize) -> Result<()> {
        self.update(true, |it| (it.done, it.total) = (0, total as u64)).await
    }

    /// For work that goes on after [`Progress::position`].
    pub async fn resume(&self, total: usize) -> Result<()> {
        self.update(true, |it| it.total = total as u64).await
    }

    pub async fn advance(&self, count: usize, position: Option<String>) -> Result<()> {
        let advance = |it: &mut Checkpoint| {
            it.done += count as u64;
            it.total = it.total.max(it.done);
            it.position = position.or(it.position.take());
        };
        self.update(false, advance).await
    }

    /// Saves a position before it returns.
    pub async fn mark(&self, position: String) -> Result<()> {
        self.update(true, |it| it.position = Some(position)).await
    }

    pub async fn complete(&self) -> Result<()> {
        self.update(true, |it| it.done = it.total).await
    }

    pub async fn save(&self) -> Result<()> {
        self.update(true, |_| ()).await
    }

    async fn update(&self, at_once: bool, change: impl FnOnce(&mut Checkpoint)) -> Result<()> {
        let Some(shared) = &self.0 else { return Ok(()) };
        let checkpoint = {
            let (checkpoint, saved_at) = &mut *shared.state.lock();
            change(checkpoint);
            if !at_once && saved_at.elapsed() < SAVE_INTERVAL {
                return Ok(());
            }
            *saved_at = Instant::now();
            checkpoint.clone()
        };
        shared.journal.save(checkpoint).await
    }
}
