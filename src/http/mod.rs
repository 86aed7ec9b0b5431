//! Routes, extractors and middleware.
//!
//! A handler parses, calls one function of a lower layer and shapes the reply.

mod admission;
mod audit;
mod dialect;
mod dispatch;
mod download;
mod drain;
mod extract;
mod listen;
mod mcp;
mod openapi;
mod operation_name;
mod query_request;
mod reply;
mod routes;
mod static_files;
mod upload;
mod vend;

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower_http::catch_panic::CatchPanicLayer;

use crate::auth::Authenticator;
use crate::catalog::{self, Catalog};
use crate::context::Contexts;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::maintenance::{Jobs, MaintenanceOptions};
use crate::storage::Location;
use crate::vending::{Standing, Vendor};

pub use admission::Admission;
pub use audit::Audit;
pub use download::JSON_LINES;
pub use listen::{TlsOptions, serve};
pub use openapi::document;
pub use routes::keys::{CreatedKey, KeyList};

/// Everything that handlers share.
pub struct App {
    pub catalog: Arc<Catalog>,
    pub auth: Arc<Authenticator>,
    pub jobs: Arc<Jobs>,
    pub contexts: Contexts,
    pub vendor: Vendor,
    pub audit: Audit,
    pub admission: Admission,
    pub limits: Limits,
    pub maintenance: MaintenanceOptions,
    pub read_only: bool,
    /// How clients reach this server, if the operator has said.
    pub public_url: Option<String>,
    /// The address that it listens on, for a request that names no host.
    pub local_url: String,
}

/// The API and the S3 gateway as one service.
pub fn service(app: App) -> dispatch::Edge {
    let app = Arc::new(app);
    let (api, _) = routes::all().split_for_parts();
    let api: Router = api
        .route_layer(tower::util::MapRequestLayer::new(operation_name::name))
        .route("/mcp", axum::routing::any(mcp::serve))
        .merge(static_files::routes())
        .fallback(async |request: Request| {
            Error::NoRoute(format!("{} {:?}", request.method(), request.uri().path()))
        })
        .method_not_allowed_fallback(async |request: Request| {
            Error::WrongMethod(format!(
                "this route does not take {}; the Allow header has its methods",
                request.method()
            ))
        })
        .layer(CatchPanicLayer::custom(panicked))
        .with_state(app.clone());
    let gateway = app.vendor.gateway(app.clone(), app.read_only);
    dispatch::Edge::new(app, api, gateway)
}

fn panicked(_: Box<dyn Any + Send>) -> Response {
    Error::internal("a handler panicked").into_response()
}

#[async_trait]
impl Standing for App {
    async fn key_is_valid(&self, key_id: &str) -> Result<bool> {
        self.auth.is_valid(key_id).await
    }

    async fn table_is_live(&self, location: &Location) -> Result<bool> {
        catalog::is_live(&self.catalog, location).await
    }
}
