//! The memory that writes may hold: so much in all, and half of that for one key, so that a
//! holder with slow uploads cannot keep the others waiting.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use s3s::{S3Result, s3_error};
use tokio::sync::{Semaphore, SemaphorePermit};

const TOTAL_BYTES: usize = 512 << 20;

/// No more than a connection buffers anyway. Commits are this small, and so never wait for space.
const FREE_BYTES: u64 = 256 << 10;

const WAIT_FOR_SPACE: Duration = Duration::from_secs(10);

pub(super) struct Budget {
    total: Semaphore,
    /// Keys are hashed onto a fixed number of shares, so there is nothing to evict.
    shares: [Semaphore; 256],
    hasher: RandomState,
}

/// Reserved memory, which is given back when this is dropped.
pub(super) type Space<'a> = [SemaphorePermit<'a>; 2];

impl Budget {
    pub fn new() -> Self {
        Self {
            total: Semaphore::new(TOTAL_BYTES),
            shares: std::array::from_fn(|_| Semaphore::new(TOTAL_BYTES / 2)),
            hasher: RandomState::new(),
        }
    }

    pub async fn reserve(&self, key_id: &str, bytes: u64) -> S3Result<Space<'_>> {
        let reserve = async {
            let bytes = u32::try_from(if bytes <= FREE_BYTES { 0 } else { bytes }).ok()?;
            let own = self.share(key_id).acquire_many(bytes).await.ok()?;
            Some([own, self.total.acquire_many(bytes).await.ok()?])
        };
        let space = tokio::time::timeout(WAIT_FOR_SPACE, reserve).await.ok().flatten();
        space.ok_or_else(|| {
            s3_error!(SlowDown, "the gateway's write buffers are full; try again shortly")
        })
    }

    fn share(&self, key_id: &str) -> &Semaphore {
        let [index, ..] = self.hasher.hash_one(key_id).to_le_bytes();
        &self.shares[usize::from(index)]
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_key_that_fills_its_share_delays_only_its_own_large_writes() {
        let budget = Budget::new();
        let is_apart = |key: &String| !std::ptr::eq(budget.share(key), budget.share("slow"));
        let other = (0..100).map(|n| n.to_string()).find(is_apart).unwrap();
        let held = budget.reserve("slow", 256 << 20).await.unwrap();
        let mut waiting = Box::pin(budget.reserve("slow", 5 << 20));
        assert!(waiting.as_mut().now_or_never().is_none());

        assert!(budget.reserve("slow", FREE_BYTES).now_or_never().unwrap().is_ok());
        assert!(budget.reserve(&other, 128 << 20).now_or_never().unwrap().is_ok());
        drop(held);
        assert!(waiting.await.is_ok());
    }
}
