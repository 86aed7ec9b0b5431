//! What every request passes: an id, admission, the choice of API or gateway, and its records.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::response::{IntoResponse, Response};
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tracing::Instrument;
use tracing::field::Empty;

use super::audit::{Pending, Trail};
use super::drain::draining;
use super::{App, dialect};
use crate::error::Error;
use crate::metrics::METRICS;
use crate::vending::Gateway;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const PROBES: [&str; 3] = ["/healthz", "/readyz", "/metrics"];

#[derive(Clone)]
pub struct Edge(Arc<Services>);

struct Services {
    app: Arc<App>,
    api: Router,
    gateway: Option<Gateway>,
    admitted: Semaphore,
}

impl Edge {
    pub(super) fn new(app: Arc<App>, api: Router, gateway: Option<Gateway>) -> Self {
        let admitted = Semaphore::new(app.limits.max_requests.min(Semaphore::MAX_PERMITS));
        Self(Arc::new(Services { app, api, gateway, admitted }))
    }

    pub(super) async fn handle(self, mut request: Request) -> Response {
        let started = Instant::now();
        let id = request_id(&request);
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let request_id = id.to_str().unwrap_or_default();
        let trail = Trail::default();
        trail.note(|facts| (facts.request_id, facts.operation) = (request_id.into(), "Other"));
        request.extensions_mut().insert(trail.clone());
        let mut pending = Pending { audit: &self.0.app.audit, trail, status: None };

        let span = tracing::debug_span!("request", request_id, operation = Empty, status = Empty);
        let mut response = self.dispatch(request, &pending.trail).instrument(span.clone()).await;

        let (status, operation) =
            (response.status().as_u16(), pending.trail.note(|facts| facts.operation));
        pending.status = Some(status);
        span.record("operation", operation).record("status", status);
        let class = match status {
            ..400 => "ok",
            400..500 => "refused",
            _ => "failed",
        };
        let latency =
            METRICS.requests.get_or_create(&[("operation", operation), ("outcome", class)]);
        latency.observe(started.elapsed().as_secs_f64());
        drop(latency);
        // The path is logged as it was sent, still percent-encoded, and the query not at all.
        let path = uri.path();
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
        let patience = self.0.app.limits.client_timeout;
        self.0
            .api
            .clone()
            .oneshot(request.map(|body| draining(body, patience)))
            .await
            .into_response()
    }

    async fn dispatch(&self, request: Request, trail: &Trail) -> Response {
        let full =
            "the server is at its limit of requests, set by --max-requests; try again shortly";
        let permit = self.0.admitted.try_acquire().map_err(|_| Error::Throttled(full.into()));
        let refusal =
            permit.as_ref().err().cloned().or_else(|| self.0.app.audit.require_room().err());
        if let Some(refusal) = refusal.filter(|_| !PROBES.contains(&request.uri().path())) {
            drop(draining(request.into_body(), self.0.app.limits.client_timeout));
            return refusal.into_response();
        }
        match self.0.gateway.as_ref().filter(|gateway| gateway.claims(&request)) {
            Some(gateway) => {
                let is_read = [Method::GET, Method::HEAD].contains(request.method());
                trail.name(if is_read { "GetObject" } else { "WriteObject" });
                let object = request.uri().path().into();
                trail.note(|facts| {
                    (facts.holder, facts.object) = (Gateway::holder(&request), Some(object));
                });
                Box::pin(gateway.serve(request)).await
            }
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
