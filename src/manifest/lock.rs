//! An advisory lock that keeps one replica's commits from starving the others.
//!
//! A replica that loses a race must catch up before it retries, while the winner starts its next
//! commit at once and so would keep winning. The loser therefore creates a lock file, and replicas
//! that see it acquire the lock before they commit. Correctness never depends on the lock, so every
//! failure here is ignored.

use std::time::Duration;

use bytes::Bytes;
use object_store::path::Path;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::{Instant, sleep};

use super::folder::Folder;
use crate::error::Result;

const LOCK_FILE: &str = "_turn";
/// A lock file that stays unchanged this long is taken to belong to a dead replica.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
/// After this long, the commit is tried without the lock.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest pause. It does not grow, as that would favour the replica that came last.
const MAX_PAUSE_MICROS: u64 = 8000;

pub(super) struct AdvisoryLock {
    folder: Folder,
    path: Path,
    jitter: StdRng,
    held: bool,
    /// Whether another replica held the lock at the last check.
    contended: bool,
}

impl AdvisoryLock {
    pub fn new(folder: Folder, seed: u64) -> Self {
        Self {
            path: folder.path(LOCK_FILE),
            folder,
            jitter: StdRng::seed_from_u64(seed),
            held: false,
            contended: false,
        }
    }

    pub fn is_contended(&self) -> bool {
        self.contended
    }

    /// Records whether another replica holds the lock.
    pub async fn check_contention(&mut self) {
        self.contended = !self.held && matches!(self.folder.head(&self.path).await, Ok(Some(_)));
    }

    /// Waits for the lock. If it is already held, pauses so that commits under way can finish.
    pub async fn acquire(&mut self) {
        self.contended = false;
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
        while began.elapsed() < ACQUIRE_TIMEOUT {
            match self.folder.get(&self.path).await? {
                None => {
                    let created = self.folder.create(&self.path, ours.clone()).await?;
                    if created.is_some() {
                        return Ok(true);
                    }
                }
                Some((owner, _)) if owner == ours => return Ok(true),
                Some((owner, _)) if owner != holder.0 => holder = (owner, Instant::now()),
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
