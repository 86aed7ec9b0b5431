//! The routes that need no key.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::http::{App, document};
use crate::metrics::METRICS;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(healthz))
        .routes(routes!(readyz))
        .routes(routes!(metrics))
        .routes(routes!(openapi))
}

/// Succeeds while the process serves.
#[utoipa::path(get, path = "/healthz", operation_id = "Health", tag = "Server", security(()), responses((status = OK, body = String)))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// Succeeds while the root can be read.
#[utoipa::path(get, path = "/readyz", operation_id = "Ready", tag = "Server", security(()), responses((status = OK, body = String)))]
async fn readyz(State(app): State<Arc<App>>) -> Result<&'static str> {
    app.catalog.check_ready().await.map(|()| "ok\n")
}

/// Gives this replica's figures, for Prometheus.
#[utoipa::path(get, path = "/metrics", operation_id = "Metrics", tag = "Server", security(()),
    responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
async fn metrics() -> Result<impl IntoResponse> {
    Ok((
        [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        METRICS.text()?,
    ))
}

/// Gives this document.
#[utoipa::path(get, path = "/openapi.json", operation_id = "OpenApi", tag = "Server", security(()), responses((status = OK, body = Object)))]
async fn openapi() -> Json<&'static OpenApi> {
    static DOCUMENT: LazyLock<OpenApi> = LazyLock::new(document);
    Json(&DOCUMENT)
}
