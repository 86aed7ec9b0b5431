//! Keeps one replica from starving the others.
//!
//! A replica that loses a race has to catch up before it tries again, while the winner starts its
//! next commit at once, so the winner would keep winning. The loser therefore leaves a marker file,
//! and whoever sees it waits for a turn of its own. The marker is a courtesy: no commit depends on
//! it to be correct, and any failure here is ignored.

use std::time::Duration;

use bytes::Bytes;
use object_store::path::Path;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::{Instant, sleep};

use super::folder::Folder;
use crate::error::Result;

const MARKER: &str = "_turn";
/// A marker that stays this long was left by a replica that died.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
/// The longest wait for a turn, after which the commit is tried without one.
const PATIENCE: Duration = Duration::from_secs(10);
/// The longest pause. It does not grow, as that would favour the replica that came last.
const MAX_PAUSE_MICROS: u64 = 8000;

pub(super) struct Turn {
    folder: Folder,
    path: Path,
    jitter: StdRng,
    held: bool,
    /// Whether another replica's marker was there at the last look.
    wanted_elsewhere: bool,
}

impl Turn {
    pub fn new(folder: Folder, seed: u64) -> Self {
        Self {
            path: folder.path(MARKER),
            folder,
            jitter: StdRng::seed_from_u64(seed),
            held: false,
            wanted_elsewhere: false,
        }
    }

    pub fn is_wanted_elsewhere(&self) -> bool {
        self.wanted_elsewhere
    }

    /// Notes whether another replica is waiting.
    pub async fn look(&mut self) {
        self.wanted_elsewhere =
            !self.held && matches!(self.folder.head(&self.path).await, Ok(Some(_)));
    }

    /// Waits until the other replicas hold back. With the turn in hand, it only pauses.
    pub async fn take(&mut self) {
        self.wanted_elsewhere = false;
        if self.held {
            return self.pause().await;
        }
        self.held = self.wait().await.unwrap_or(false);
    }

    pub async fn release(&mut self) {
        if std::mem::take(&mut self.held) {
            self.folder.discard(vec![self.path.clone()]).await;
        }
    }

    async fn wait(&mut self) -> Result<bool> {
        let ours = Bytes::from(uuid::Uuid::new_v4().to_string());
        let began = Instant::now();
        let mut holder = (Bytes::new(), began);
        while began.elapsed() < PATIENCE {
            match self.folder.get(&self.path).await? {
                None => {
                    let created = self.folder.create(&self.path, ours.clone()).await?;
                    if created.is_some() {
                        return Ok(true);
                    }
                }
                Some((marker, _)) if marker == ours => return Ok(true),
                Some((marker, _)) if marker != holder.0 => holder = (marker, Instant::now()),
                Some(_) if holder.1.elapsed() > ABANDONED_AFTER => {
                    self.folder.delete(vec![self.path.clone()]).await?;
                }
                Some(_) => {}
            }
            self.pause().await;
        }
        Ok(false)
    }

    async fn pause(&mut self) {
        let micros = self.jitter.random_range(0..MAX_PAUSE_MICROS);
        sleep(Duration::from_micros(micros)).await;
    }
}
