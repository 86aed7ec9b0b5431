//! Routes that need no key: health checks, metrics and the OpenAPI document.

use std::sync::{Arc, LazyLock};

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use crate::error::Result;
use crate::http::app::App;
use crate::http::app::Routes;
use crate::metrics::METRICS;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(healthz))
        .routes(routes!(readyz))
        .routes(routes!(metrics))
        .routes(routes!(openapi))
}

/// Liveness check: succeeds while the process is running.
#[utoipa::path(get, path = "/healthz", operation_id = "Health", tag = "Server", security(()), responses((status = OK, body = String)))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// Readiness check: succeeds while the storage root can be read.
#[utoipa::path(get, path = "/readyz", operation_id = "Ready", tag = "Server", security(()), responses((status = OK, body = String)))]
async fn readyz(State(app): State<Arc<App>>) -> Result<&'static str> {
    app.catalog.check_ready().await.map(|()| "ok\n")
}

/// Returns this replica's Prometheus metrics.
#[utoipa::path(get, path = "/metrics", operation_id = "Metrics", tag = "Server", security(()),
    responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
async fn metrics() -> Result<impl IntoResponse> {
    Ok((
        [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        METRICS.text()?,
    ))
}

/// Returns this document.
#[utoipa::path(get, path = "/openapi.json", operation_id = "OpenApi", tag = "Server", security(()), responses((status = OK, body = Object)))]
async fn openapi(
    Extension(document): Extension<&'static LazyLock<OpenApi>>,
) -> Json<&'static OpenApi> {
    Json(LazyLock::force(document))
}
