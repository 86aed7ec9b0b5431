//! Routes for agents' records, in JSON. The MCP tools call the same handlers.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use crate::auth::Role;
use crate::context::{
    Forget, Get, Hit, List, Listed, Ranked, Record, RecordText, Retrieve, Search,
};
use crate::error::Result;
use crate::http::app::Routes;
use crate::http::extract::Call;
use crate::http::reply::run_to_completion;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(add))
        .routes(routes!(upsert))
        .routes(routes!(get))
        .routes(routes!(list))
        .routes(routes!(search))
        .routes(routes!(retrieve))
        .routes(routes!(forget_or_defer))
}

#[derive(Deserialize, ToSchema)]
pub struct Records {
    /// Objects with the schema's column names. `text` is short for `text_payload`.
    #[schema(value_type = Vec<Object>)]
    pub records: Vec<Record>,
    /// Only validates the records: nothing is stored, and no ids are returned.
    pub dry_run: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Ids {
    ids: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Found {
    /// Null if there is none.
    #[schema(value_type = Option<Object>)]
    record: Option<RecordText>,
}

#[derive(Serialize, ToSchema)]
struct Hits {
    results: Vec<Hit>,
}

#[derive(Serialize, ToSchema)]
pub struct Ranking {
    results: Vec<Ranked>,
}

#[derive(Serialize, ToSchema)]
pub struct Forgotten {
    forgotten: u64,
    /// After a purge: when the files of writes that were under way are swept as well.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    sweep_due_at: Option<chrono::DateTime<chrono::Utc>>,
}

/// Stores records. A record whose `id` is already stored is skipped, so a retry is safe.
#[utoipa::path(post, path = "/v1/context/{id}/add", operation_id = "AddRecords", tag = "Context",
    request_body = Records, responses((status = OK, body = Ids)))]
pub async fn add(call: Call<Records>) -> Result<Json<Ids>> {
    let target = call.target_with_head(Role::Writer).await?;
    let dry_run = call.body.dry_run == Some(true);
    let ids = call.caller.app.contexts.add(target, call.body.records, dry_run).await?;
    Ok(Json(Ids { ids }))
}

/// Stores records, replacing any with the same `external_id` and partition key values.
#[utoipa::path(post, path = "/v1/context/{id}/upsert", operation_id = "UpsertRecords", tag = "Context",
    request_body = Records, responses((status = OK, body = Ids)))]
pub async fn upsert(call: Call<Records>) -> Result<Json<Ids>> {
    let target = call.target_with_head(Role::Writer).await?;
    let dry_run = call.body.dry_run == Some(true);
    let ids = call.caller.app.contexts.upsert(target, call.body.records, dry_run).await?;
    Ok(Json(Ids { ids }))
}

/// Returns one record, by its `id` or its `external_id`.
#[utoipa::path(post, path = "/v1/context/{id}/get", operation_id = "GetRecord", tag = "Context",
    request_body = Get, responses((status = OK, body = Found)))]
async fn get(call: Call<Get>) -> Result<Json<Found>> {
    let target = call.target_with_head(Role::Reader).await?;
    Ok(Json(Found { record: call.caller.run_query(call.body.run(target)).await? }))
}

/// Lists records, oldest first.
#[utoipa::path(post, path = "/v1/context/{id}/list", operation_id = "ListRecords", tag = "Context",
    request_body = List, responses((status = OK, body = Listed)))]
pub async fn list(call: Call<List>) -> Result<Json<Listed>> {
    let target = call.target_with_head(Role::Reader).await?;
    call.caller.run_query(call.body.run(target)).await.map(Json)
}

/// Finds the records nearest to a vector.
#[utoipa::path(post, path = "/v1/context/{id}/search", operation_id = "SearchRecords", tag = "Context",
    request_body = Search, responses((status = OK, body = Hits)))]
async fn search(call: Call<Search>) -> Result<Json<Hits>> {
    let target = call.target_with_head(Role::Reader).await?;
    Ok(Json(Hits { results: call.caller.run_query(call.body.run(target)).await? }))
}

/// Hybrid search: combines full-text and vector results by reciprocal rank fusion.
#[utoipa::path(post, path = "/v1/context/{id}/retrieve", operation_id = "RetrieveRecords", tag = "Context",
    request_body = Retrieve, responses((status = OK, body = Ranking)))]
pub async fn retrieve(mut call: Call<Retrieve>) -> Result<Json<Ranking>> {
    let target = call.target_with_head(Role::Reader).await?;
    call.caller.app.contexts.embed_query(&target, &mut call.body).await?;
    Ok(Json(Ranking { results: call.caller.run_query(call.body.run(target)).await? }))
}

/// Deletes records.
#[utoipa::path(post, path = "/v1/context/{id}/forget", operation_id = "ForgetRecords", tag = "Context",
    request_body = Forget, responses((status = OK, body = Forgotten)))]
async fn forget_or_defer(call: Call<Forget>) -> Result<Response> {
    if call.caller.deferrable.is_some() {
        call.body.check(call.target(Role::Writer).await?)?;
    }
    if let Some(accepted) = call.defer(Role::Writer).await? {
        return Ok(accepted);
    }
    Ok(forget(call).await?.into_response())
}

pub async fn forget(call: Call<Forget>) -> Result<Json<Forgotten>> {
    let target = call.target(Role::Writer).await?;
    let erased = run_to_completion(Box::pin(call.body.run(target))).await?;
    Ok(Json(Forgotten { forgotten: erased.outcome, sweep_due_at: erased.sweep_due_at }))
}
