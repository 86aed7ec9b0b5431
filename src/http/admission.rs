//! Each key's share of the server: a rate of requests, and a number of queries at a time.
//!
//! A query's memory is bounded, so the places for queries are also the budget for their memory.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::Response;
use futures::{StreamExt, stream};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::extract::Caller;
use crate::auth::Scope;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::runtime::spawn_query;

const KEYS: u64 = 100_000;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// By the id of the key, which its tokens share.
pub struct Admission {
    quota: Option<Quota>,
    rates: moka::sync::Cache<String, Arc<DefaultDirectRateLimiter>>,
    queries: Arc<Semaphore>,
    own_queries: moka::sync::Cache<String, Arc<Semaphore>>,
}

type Place = [OwnedSemaphorePermit; 2];

impl Admission {
    pub fn new(limits: &Limits) -> Self {
        Self {
            quota: NonZeroU32::new(limits.max_key_rate).map(Quota::per_second),
            rates: moka::sync::Cache::new(KEYS),
            queries: Arc::new(Semaphore::new(limits.max_queries.get().into())),
            own_queries: moka::sync::Cache::new(KEYS),
        }
    }

    pub(super) fn admit(&self, scope: &Scope) -> Result<()> {
        let Some(quota) = self.quota else {
            return Ok(());
        };
        let rate =
            self.rates.get_with_by_ref(&scope.key().id, || Arc::new(RateLimiter::direct(quota)));
        rate.check().map_err(|_| {
            Error::Throttled(
                "this key sends more requests a second than --max-key-rate allows; slow down"
                    .into(),
            )
        })
    }
}

impl Caller {
    async fn place(&self) -> Result<Place> {
        let (admission, most) = (&self.app.admission, self.app.limits.max_key_queries.get().into());
        let own = admission
            .own_queries
            .get_with_by_ref(&self.scope.key().id, || Arc::new(Semaphore::new(most)));
        let wait = async |places: Arc<Semaphore>, flag| {
            let place = tokio::time::timeout(LONGEST_WAIT, places.acquire_owned()).await;
            place.ok().and_then(Result::ok).ok_or_else(|| {
                Error::Throttled(format!(
                    "too many queries are running: the limit is set by {flag}; try again shortly"
                ))
            })
        };
        Ok([
            wait(own, "--max-key-queries").await?,
            wait(admission.queries.clone(), "--max-queries").await?,
        ])
    }

    /// Runs a read of rows in its turn.
    pub async fn query<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let _place = self.place().await?;
        spawn_query(work)?.await?
    }

    /// Like [`Caller::query`], for a reply whose body goes on reading. A client that stops taking
    /// it loses its place, and the rest of the reply.
    pub async fn download(
        &self,
        work: impl Future<Output = Result<Response>> + Send + 'static,
    ) -> Result<Response> {
        let place = self.place().await?;
        let (head, body) = spawn_query(work)?.await??.into_parts();
        if body.size_hint().exact().is_some() {
            return Ok(Response::from_parts(head, body));
        }
        let ((sender, receiver), patience) = (mpsc::channel(1), self.app.limits.client_timeout);
        let pump = spawn_query(async move {
            let (_place, mut chunks) = (place, body.into_data_stream());
            while let Some(chunk) = chunks.next().await {
                sender.send_timeout(chunk, patience).await.ok()?;
            }
            Some(())
        })?;
        let chunks = stream::unfold(Some((receiver, pump)), async |state| {
            let (mut receiver, pump) = state?;
            match receiver.recv().await {
                Some(chunk) => Some((chunk, Some((receiver, pump)))),
                None if matches!(pump.await, Ok(Some(()))) => None,
                None => Some((Err(axum::Error::new("the reply was cut off")), None)),
            }
        });
        Ok(Response::from_parts(head, Body::from_stream(chunks)))
    }
}
