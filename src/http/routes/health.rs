//! The routes that need no key.

use std::sync::{Arc, LazyLock};

use axum::Json;
use axum::extract::State;
use utoipa::openapi::OpenApi;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;
use crate::http::{App, document};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(healthz)).routes(routes!(readyz)).routes(routes!(openapi))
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

/// Gives this document.
#[utoipa::path(get, path = "/openapi.json", operation_id = "OpenApi", tag = "Server", security(()), responses((status = OK, body = Object)))]
async fn openapi() -> Json<&'static OpenApi> {
    static DOCUMENT: LazyLock<OpenApi> = LazyLock::new(document);
    Json(&DOCUMENT)
}
