//! The memory budget of writes, which `--max-write-memory` sets.
//!
//! A request reserves what it expects to take before it buffers or decodes anything, and grows that
//! reservation as it learns more. An eighth of the budget is kept for small writes, so that large
//! ones never hold them up. In each part, one key may take half, or more with a single write.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, Result};

/// Rows take about this many times their decoded size: as they came, regrouped, and encoded.
pub const COPIES_OF_ROWS: usize = 3;
/// The most rows of an upload that wait in memory to be written in larger files.
pub const MAX_BUFFERED_BYTES: usize = 128 << 20;
/// A connection buffers as much anyway, so this much needs no reservation.
const MAX_UNMETERED_BYTES: usize = 64 << 10;
/// A write is small if this many like it fit the part for small writes.
const SMALL_WRITES: usize = 16;
const WAIT_TIMEOUT: Duration = Duration::from_secs(20);

pub struct WriteBudget {
    small: Arc<Pool>,
    large: Arc<Pool>,
}

struct Pool {
    size: usize,
    ledger: Mutex<Ledger>,
    released: Notify,
}

/// A key has an entry only while it holds memory.
#[derive(Default)]
struct Ledger {
    all: Usage,
    by_key: HashMap<Arc<str>, Usage>,
}

#[derive(Default, Clone, Copy)]
struct Usage {
    held: usize,
    /// The part of `held` whose holders are waiting for more, and so are not about to release it.
    stalled: usize,
}

impl Ledger {
    fn update(&mut self, key: &Arc<str>, change: impl Fn(&mut Usage)) {
        change(&mut self.all);
        let own = self.by_key.entry(key.clone()).or_default();
        change(own);
        if own.held == 0 {
            self.by_key.remove(key);
        }
    }
}

/// Bytes of one pool, which go back to it when this is dropped.
struct Holding {
    pool: Arc<Pool>,
    key: Arc<str>,
    bytes: usize,
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.pool.ledger.lock().update(&self.key, |usage| usage.held -= self.bytes);
        self.pool.released.notify_waiters();
    }
}

/// Marks a holding as stalled until this is dropped.
struct Stall<'a>(&'a Holding);

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.pool.ledger.lock().update(&self.0.key, |usage| usage.stalled -= self.0.bytes);
    }
}

impl Holding {
    async fn grow_to(&mut self, bytes: usize, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        let pool = self.pool.clone();
        loop {
            let released = pool.released.notified();
            let Some(_stall) = self.take_or_stall(bytes - self.bytes)? else { break };
            timeout_at(deadline, released).await.map_err(|_| throttled())?;
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Stalls this while its write waits for the other pool, unless half of this one would be stalled.
    fn stall(&self) -> Option<Stall<'_>> {
        let mut ledger = self.pool.ledger.lock();
        if ledger.all.stalled + self.bytes > self.pool.size / 2 {
            return None;
        }
        ledger.update(&self.key, |usage| usage.stalled += self.bytes);
        Some(Stall(self))
    }

    /// Takes `more` bytes from the pool, or else tells the caller to wait. It refuses if only writes
    /// that are waiting themselves could make room.
    fn take_or_stall(&self, more: usize) -> Result<Option<Stall<'_>>> {
        let mut ledger = self.pool.ledger.lock();
        let all = ledger.all;
        let own = ledger.by_key.get(&self.key).copied().unwrap_or_default();
        // A write that has begun does not wait for those of its key that may be waiting for it.
        let others = if self.bytes == 0 { own.held } else { own.held - own.stalled - self.bytes };
        let is_within_share = others == 0 || own.held + more <= self.pool.size / 2;
        if is_within_share && all.held + more <= self.pool.size {
            ledger.update(&self.key, |usage| usage.held += more);
            return Ok(None);
        }
        if self.bytes > 0 && all.held == all.stalled + self.bytes {
            return Err(throttled());
        }
        ledger.update(&self.key, |usage| usage.stalled += self.bytes);
        Ok(Some(Stall(self)))
    }
}

fn throttled() -> Error {
    Error::Throttled(
        "other writes hold the memory that --max-write-memory allows; try again shortly".into(),
    )
}

impl WriteBudget {
    pub fn new(bytes: usize) -> Arc<Self> {
        let pool =
            |size| Arc::new(Pool { size, ledger: Mutex::default(), released: Notify::new() });
        Arc::new(Self { small: pool(bytes / 8), large: pool(bytes - bytes / 8) })
    }

    /// An empty reservation for one request of a key.
    pub fn reservation(self: &Arc<Self>, key_id: &str) -> Reservation {
        let holding = tokio::sync::Mutex::default();
        Reservation(Some(Arc::new(Account { budget: self.clone(), key: key_id.into(), holding })))
    }
}

/// The memory of one request, which is released with the last clone. The default counts against no
/// budget, and is for the server's own work.
#[derive(Clone, Default)]
pub struct Reservation(Option<Arc<Account>>);

struct Account {
    budget: Arc<WriteBudget>,
    key: Arc<str>,
    holding: tokio::sync::Mutex<Option<Holding>>,
}

impl Reservation {
    pub async fn bytes(&self) -> usize {
        let Some(account) = &self.0 else { return 0 };
        account.holding.lock().await.as_ref().map_or(0, |holding| holding.bytes)
    }

    /// Waits until at least `bytes` are reserved. Fails with [`Error::Throttled`] if that takes too
    /// long, and with [`Error::InvalidInput`] if it could never be.
    pub async fn grow_to(&self, bytes: usize) -> Result<()> {
        let Some(account) = self.0.as_ref().filter(|_| bytes > MAX_UNMETERED_BYTES) else {
            return Ok(());
        };
        let WriteBudget { small, large } = &*account.budget;
        if bytes > large.size {
            return Err(Error::invalid(format!(
                "this write would take {} MiB of memory, and --max-write-memory leaves {} MiB for \
                 one; send it in smaller requests or batches",
                bytes.div_ceil(1 << 20),
                large.size >> 20
            )));
        }
        let pool = if bytes <= small.size / SMALL_WRITES { small } else { large };
        match &mut *account.holding.lock().await {
            Some(holding) if holding.bytes >= bytes => Ok(()),
            Some(holding) if Arc::ptr_eq(&holding.pool, pool) => {
                holding.grow_to(bytes, WAIT_TIMEOUT).await
            }
            earlier => {
                let mut holding =
                    Holding { pool: pool.clone(), key: account.key.clone(), bytes: 0 };
                let stall = earlier.as_ref().map(Holding::stall);
                let patience =
                    if matches!(stall, Some(None)) { Duration::ZERO } else { WAIT_TIMEOUT };
                holding.grow_to(bytes, patience).await?;
                drop(stall);
                *earlier = Some(holding);
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn reserved(budget: &Arc<WriteBudget>, key: &str, mebibytes: usize) -> Reservation {
        let reservation = budget.reservation(key);
        reservation.grow_to(mebibytes * MIB).now_or_never().unwrap().unwrap();
        reservation
    }

    #[tokio::test]
    async fn a_key_that_fills_its_share_delays_only_its_own_large_writes() {
        let budget = WriteBudget::new(1024 * MIB);
        let first = reserved(&budget, "greedy", 440);
        let second = budget.reservation("greedy");
        let mut waiting = Box::pin(second.grow_to(10 * MIB));
        assert!(waiting.as_mut().now_or_never().is_none());

        let _served = [reserved(&budget, "greedy", 1), reserved(&budget, "modest", 400)];
        drop(first);
        assert_eq!(waiting.await, Ok(()));
    }

    #[tokio::test]
    async fn writes_that_outgrow_the_small_part_leave_half_of_it_free() {
        let budget = WriteBudget::new(1024 * MIB);
        let _large = reserved(&budget, "a", 896);
        let mut waiting = Vec::new();
        for key in 0..32 {
            let reservation = reserved(&budget, &key.to_string(), 8);
            let mut growing = Box::pin(async move { reservation.grow_to(100 * MIB).await });
            if key < 8 {
                assert!(growing.as_mut().now_or_never().is_none());
                waiting.push(growing);
            } else {
                assert_eq!(growing.await, Err(throttled()));
            }
        }
    }

    #[tokio::test]
    async fn one_write_may_take_all_that_is_not_kept_for_small_ones() {
        let budget = WriteBudget::new(1024 * MIB);
        let _served = [reserved(&budget, "a", 896), reserved(&budget, "b", 1)];
        let refusal = budget.reservation("c").grow_to(897 * MIB).await;
        assert!(matches!(refusal, Err(Error::InvalidInput(_))));
    }

    #[tokio::test]
    async fn of_two_writes_that_wait_for_each_other_one_gives_way() {
        let budget = WriteBudget::new(1024 * MIB);
        let [first, second] = ["a", "b"].map(|key| reserved(&budget, key, 400));
        let mut waiting = Box::pin(first.grow_to(600 * MIB));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(second.grow_to(600 * MIB).now_or_never(), Some(Err(throttled())));
        drop(second);
        assert_eq!(waiting.await, Ok(()));

        drop(first);
        assert!(budget.large.ledger.lock().by_key.is_empty());
    }
}
