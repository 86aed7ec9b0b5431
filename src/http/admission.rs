//! Admission control: limits the request rate of each key, and how many queries run at once for
//! each key and in total.
//!
//! Each query has a memory limit, so the limit on queries also bounds their total memory.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::auth::Scope;
use crate::error::{Error, Result};
use crate::limits::Limits;

const MAX_TRACKED_KEYS: u64 = 100_000;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

/// Limits are tracked by key id, so a token counts against the key that issued it.
pub struct Admission {
    quota: Option<Quota>,
    rate_limiters: moka::sync::Cache<String, Arc<DefaultDirectRateLimiter>>,
    queries: Arc<Semaphore>,
    key_queries: moka::sync::Cache<String, Arc<Semaphore>>,
    max_key_queries: usize,
}

/// A slot in the key's limit and one in the server's. Dropping it frees both.
pub(super) type QueryPermit = [OwnedSemaphorePermit; 2];

impl Admission {
    pub fn new(limits: &Limits) -> Self {
        Self {
            quota: NonZeroU32::new(limits.max_key_rate).map(Quota::per_second),
            rate_limiters: moka::sync::Cache::new(MAX_TRACKED_KEYS),
            queries: Arc::new(Semaphore::new(limits.max_queries.get().into())),
            key_queries: moka::sync::Cache::new(MAX_TRACKED_KEYS),
            max_key_queries: limits.max_key_queries.get().into(),
        }
    }

    pub(super) fn check_rate(&self, scope: &Scope) -> Result<()> {
        let Some(quota) = self.quota else {
            return Ok(());
        };
        let rate = self
            .rate_limiters
            .get_with_by_ref(&scope.key().id, || Arc::new(RateLimiter::direct(quota)));
        rate.check().map_err(|_| {
            Error::Throttled(
                "this key sends more requests a second than --max-key-rate allows; slow down"
                    .into(),
            )
        })
    }

    /// Waits until both the key and the server have room for one more query.
    pub(super) async fn admit_query(&self, scope: &Scope) -> Result<QueryPermit> {
        let key_queries = self
            .key_queries
            .get_with_by_ref(&scope.key().id, || Arc::new(Semaphore::new(self.max_key_queries)));
        let acquire = async |semaphore: Arc<Semaphore>, flag| {
            let permit = tokio::time::timeout(QUEUE_TIMEOUT, semaphore.acquire_owned()).await;
            permit.ok().and_then(Result::ok).ok_or_else(|| {
                Error::Throttled(format!(
                    "too many queries are running: the limit is set by {flag}; try again shortly"
                ))
            })
        };
        Ok([
            acquire(key_queries, "--max-key-queries").await?,
            acquire(self.queries.clone(), "--max-queries").await?,
        ])
    }
}
