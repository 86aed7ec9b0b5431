//! The memory budget for buffered gateway writes.
//!
//! One API key may hold at most half of it, so its slow uploads cannot keep other keys waiting.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use s3s::{S3Result, s3_error};
use tokio::sync::{Semaphore, SemaphorePermit};

const MAX_TOTAL_BYTES: usize = 512 << 20;

/// Writes up to this size reserve nothing, as a connection buffers as much anyway. Lance's version
/// files are this small, so commits never wait for memory.
const MAX_UNMETERED_BYTES: u64 = 256 << 10;

const RESERVE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct MemoryBudget {
    total: Semaphore,
    /// Keys are hashed onto a fixed number of shares, so there is nothing to evict.
    shares: [Semaphore; 256],
    hasher: RandomState,
}

/// Reserved memory, which is given back when this is dropped.
pub(super) type Reservation<'a> = [SemaphorePermit<'a>; 2];

impl MemoryBudget {
    pub fn new() -> Self {
        Self {
            total: Semaphore::new(MAX_TOTAL_BYTES),
            shares: std::array::from_fn(|_| Semaphore::new(MAX_TOTAL_BYTES / 2)),
            hasher: RandomState::new(),
        }
    }

    pub async fn reserve(&self, key_id: &str, bytes: u64) -> S3Result<Reservation<'_>> {
        let reserve = async {
            let bytes = u32::try_from(if bytes <= MAX_UNMETERED_BYTES { 0 } else { bytes }).ok()?;
            let own = self.share(key_id).acquire_many(bytes).await.ok()?;
            Some([own, self.total.acquire_many(bytes).await.ok()?])
        };
        let reservation = tokio::time::timeout(RESERVE_TIMEOUT, reserve).await.ok().flatten();
        reservation.ok_or_else(|| {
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
        let budget = MemoryBudget::new();
        let is_apart = |key: &String| !std::ptr::eq(budget.share(key), budget.share("slow"));
        let other = (0..100).map(|n| n.to_string()).find(is_apart).unwrap();
        let reserved = budget.reserve("slow", 256 << 20).await.unwrap();
        let mut waiting = Box::pin(budget.reserve("slow", 5 << 20));
        assert!(waiting.as_mut().now_or_never().is_none());

        assert!(budget.reserve("slow", MAX_UNMETERED_BYTES).now_or_never().unwrap().is_ok());
        assert!(budget.reserve(&other, 128 << 20).now_or_never().unwrap().is_ok());
        drop(reserved);
        assert!(waiting.await.is_ok());
    }
}
