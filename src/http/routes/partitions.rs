//! The routes that partitioned namespaces add to the spec.

use std::collections::HashMap;

use axum::Json;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::catalog::PartitionInfo;
use crate::error::{Error, Result};
use crate::http::call::{Call, Caller};
use crate::page::Paging;

const VENDS_AT_ONCE: usize = 16;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list))
}

#[derive(Deserialize, ToSchema)]
struct ListPartitionsRequest {
    /// Not supported; narrow the list with `selector`.
    filter: Option<String>,
    limit: Option<i32>,
    page_token: Option<String>,
    /// Adds `storage_options` for each partition that lies wholly within the caller's grant.
    vend_credentials: Option<bool>,
    /// Adds `version` and `num_rows`, which opens each partition.
    load_detailed_metadata: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct ListPartitionsResponse {
    partitions: Vec<Partition>,
    page_token: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Partition {
    /// The id that opens this partition as a table.
    table_id: Vec<String>,
    spec_id: u32,
    /// By partition field. Numbers and booleans are themselves, and all else is selector text.
    #[schema(value_type = Object)]
    values: Map<String, Value>,
    location: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    num_rows: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    storage_options: Option<HashMap<String, String>>,
}

/// Lists the partitions that a selector matches.
#[utoipa::path(post, path = "/v1/partition/{id}/list", operation_id = "ListPartitions", tag = "Partitions",
    request_body = ListPartitionsRequest, responses((status = OK, body = ListPartitionsResponse)))]
async fn list(call: Call<ListPartitionsRequest>) -> Result<Json<ListPartitionsResponse>> {
    let Call { caller, id, body } = &call;
    if body.filter.as_ref().is_some_and(|filter| !filter.trim().is_empty()) {
        return Err(Error::Unsupported(
            "filter is not supported here; narrow the list with selector".into(),
        ));
    }
    let paging = Paging::new(body.page_token.as_deref(), body.limit)?;
    let page = caller
        .app
        .catalog
        .list_partitions(&caller.scope, id, &paging, body.load_detailed_metadata == Some(true))
        .await?;
    let partitions: Vec<_> = page
        .items
        .into_iter()
        .map(|info| shown(caller, info, body.vend_credentials == Some(true)))
        .collect();
    let partitions = stream::iter(partitions).buffered(VENDS_AT_ONCE).try_collect().await?;
    Ok(Json(ListPartitionsResponse { partitions, page_token: page.token }))
}

async fn shown(caller: &Caller, info: PartitionInfo, vend: bool) -> Result<Partition> {
    Ok(Partition {
        location: caller.uri_of(info.part.location()),
        storage_options: caller.credentials(&info.part, vend).await?,
        table_id: info.table_id,
        spec_id: info.spec_id,
        values: info.values,
        version: info.version,
        num_rows: info.num_rows,
    })
}
