//! Every route, grouped by what it works on. A route and its documentation are declared together.

mod batches;
mod columns;
pub mod context;
mod data;
mod health;
mod history;
mod indexes;
mod jobs;
pub mod keys;
mod mutations;
mod namespaces;
mod partitions;
mod queries;
mod tables;
mod versions;

use std::sync::Arc;

use utoipa_axum::router::OpenApiRouter;

use super::App;
use crate::catalog::CreateMode;

type Routes = OpenApiRouter<Arc<App>>;

const CREATE_MODES: [(&str, CreateMode); 3] = [
    ("Create", CreateMode::Create),
    ("ExistOk", CreateMode::ExistOk),
    ("Overwrite", CreateMode::Overwrite),
];

pub fn all() -> Routes {
    Routes::new()
        .merge(namespaces::routes())
        .merge(tables::routes())
        .merge(data::routes())
        .merge(queries::routes())
        .merge(mutations::routes())
        .merge(indexes::routes())
        .merge(versions::routes())
        .merge(history::routes())
        .merge(batches::routes())
        .merge(columns::routes())
        .merge(jobs::routes())
        .merge(partitions::routes())
        .merge(context::routes())
        .merge(keys::routes())
        .merge(health::routes())
}
