//! What every request passes: an id, admission, the choice of API or gateway, and the log.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::response::{IntoResponse, Response};
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::Semaphore;
use tower::{Service, ServiceExt};
use tracing::Instrument;

use super::dialect;
use super::drain::draining;
use crate::error::Error;
use crate::vending::Gateway;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const PROBES: [&str; 2] = ["/healthz", "/readyz"];

#[derive(Clone)]
pub struct Edge(Arc<Services>);

struct Services {
    api: Router,
    gateway: Option<Gateway>,
    admitted: Semaphore,
}

impl Edge {
    pub(super) fn new(api: Router, gateway: Option<Gateway>, max_requests: usize) -> Self {
        let admitted = Semaphore::new(max_requests.min(Semaphore::MAX_PERMITS));
        Self(Arc::new(Services { api, gateway, admitted }))
    }

    async fn handle(self, request: Request) -> Response {
        let started = Instant::now();
        let id = request_id(&request);
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let request_id = id.to_str().unwrap_or_default();

        let span = tracing::debug_span!("request", request_id);
        let mut response = self.dispatch(request).instrument(span).await;

        // The path is logged as it was sent, still percent-encoded, and the query not at all.
        let (status, path) = (response.status().as_u16(), uri.path());
        match response.extensions().get::<Error>().filter(|_| status >= 500) {
            Some(error) => {
                tracing::error!(request_id, %method, path, status, cause = error.to_string(), "request failed");
            }
            None => {
                tracing::debug!(request_id, %method, path, status, elapsed = ?started.elapsed(), "request");
            }
        }
        response.headers_mut().insert(REQUEST_ID, id);
        response
    }

    async fn api(&self, request: Request) -> Response {
        self.0.api.clone().oneshot(request.map(draining)).await.into_response()
    }

    async fn dispatch(&self, request: Request) -> Response {
        let permit = self.0.admitted.try_acquire();
        if permit.is_err() && !PROBES.contains(&request.uri().path()) {
            let message =
                "the server is at its limit of requests, set by --max-requests; try again shortly";
            drop(draining(request.into_body()));
            return Error::Throttled(message.into()).into_response();
        }
        match self.0.gateway.as_ref().filter(|gateway| gateway.claims(&request)) {
            Some(gateway) => Box::pin(gateway.serve(request)).await,
            None if dialect::is_remote(&request) => {
                Box::pin(dialect::serve(request, async |request| self.api(request).await)).await
            }
            // LanceDB's remote client lists a namespace by the spec's own route.
            None if request.uri().path().ends_with("/table/list") => {
                let mut response = self.api(request).await;
                dialect::announce(&mut response);
                response
            }
            None => self.api(request).await,
        }
    }
}

impl Service<Request> for Edge {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.clone().handle(request).map(Ok).boxed()
    }
}

/// The caller's own id if it is short and plain enough for a log, else a new one.
fn request_id(request: &Request) -> HeaderValue {
    let plain = |id: &&HeaderValue| {
        let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte);
        (1..=128).contains(&id.len()) && id.as_bytes().iter().all(allowed)
    };
    request.headers().get(REQUEST_ID).filter(plain).cloned().unwrap_or_else(|| {
        let drawn = hex::encode(rand::random::<[u8; 12]>());
        HeaderValue::try_from(drawn).unwrap_or(HeaderValue::from_static("unknown"))
    })
}
