//! Routes that create a table from rows, insert rows and count rows.

use axum::Json;
use lance_namespace::models::{
    CountTableRowsRequest, CreateTableRequest, CreateTableResponse, InsertIntoTableRequest,
    InsertIntoTableResponse,
};
use utoipa_axum::routes;

use crate::auth::Role;
use crate::data;
use crate::dataset::{Revision, WriteMode};
use crate::error::{Error, Result};
use crate::http::app::Routes;
use crate::http::extract::{ArrowCall, Call};
use crate::http::fields::{CREATE_MODES, Fields, parse_enum, parse_strict};
use crate::http::openapi::doc;
use crate::http::reply::{run_to_completion, to_i64};
use crate::http::vend;
use crate::sql::Filter;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create)).routes(routes!(insert)).routes(routes!(count_rows))
}

/// Creates a table or partition from an Arrow stream.
#[utoipa::path(post, path = "/v1/table/{id}/create", operation_id = "CreateTable", tag = "Data", params(doc::CreateParameters),
    request_body(content = doc::ArrowStream, content_type = "application/vnd.apache.arrow.stream"),
    responses((status = OK, body = doc::CreateTableResponse)))]
async fn create(
    ArrowCall(call, upload): ArrowCall<CreateTableRequest>,
) -> Result<Json<CreateTableResponse>> {
    let Call { caller, id, body } = call;
    let mode = parse_enum("mode", body.mode.as_deref(), &CREATE_MODES)?;
    if body.storage_options.is_some_and(|options| !options.is_empty()) {
        return Err(Error::invalid(
            "a request cannot configure the server's storage client; leave storage_options out",
        ));
    }
    run_to_completion(async move {
        let properties = body.properties.unwrap_or_default();
        let rows = upload.rows().await?;
        let request = (caller.idempotency_key.as_ref(), &caller.request);
        let (handle, version) = data::create_table(
            &caller.app.catalog,
            &caller.scope,
            id,
            mode,
            properties,
            rows,
            request,
        )
        .await?;
        Ok(Json(CreateTableResponse {
            location: Some(vend::client_uri(&caller, handle.location())),
            version: Some(to_i64(version)),
            properties: Some(handle.properties()),
            ..Default::default()
        }))
    })
    .await
}

/// Adds the rows of an Arrow stream. In a partitioned namespace each goes to its own partition.
#[utoipa::path(post, path = "/v1/table/{id}/insert", operation_id = "InsertIntoTable", tag = "Data", params(doc::InsertParameters),
    request_body(content = doc::ArrowStream, content_type = "application/vnd.apache.arrow.stream"),
    responses((status = OK, body = doc::InsertIntoTableResponse)))]
async fn insert(
    ArrowCall(call, upload): ArrowCall<InsertIntoTableRequest>,
) -> Result<Json<InsertIntoTableResponse>> {
    let mode = parse_enum(
        "mode",
        call.body.mode.as_deref(),
        &[("Append", WriteMode::Append), ("Overwrite", WriteMode::Overwrite)],
    )?;
    let branch = Revision::on_branch(call.body.branch.as_deref())?;
    let target = if upload.is_small() {
        call.target_with_head(Role::Writer).await?
    } else {
        call.target(Role::Writer).await?
    };
    let inserted = run_to_completion(async move {
        data::insert(&target, &branch, mode, upload.rows().await?).await
    })
    .await?;
    Ok(Json(InsertIntoTableResponse {
        num_inserted_rows: Some(to_i64(inserted.rows)),
        version: inserted.version.map(to_i64),
        ..Default::default()
    }))
}

/// Counts the rows that match a predicate, at a `version` or a `tag` if one is given.
#[utoipa::path(post, path = "/v1/table/{id}/count_rows", operation_id = "CountTableRows", tag = "Data",
    request_body = doc::CountTableRowsRequest, responses((status = OK, body = u64, content_type = "application/json")))]
async fn count_rows(mut call: Call<Fields>) -> Result<Json<u64>> {
    let tag: Option<String> = parse_strict("tag", call.body.remove("tag").unwrap_or_default())?;
    let request: CountTableRowsRequest =
        parse_strict("the request", std::mem::take(&mut call.body).into())?;
    let revision = Revision::new(request.branch.as_deref(), request.version, tag.as_deref())?;
    let filter = Filter::parse(request.predicate.as_deref(), &call.caller.app.limits)?;
    let target = call.target(Role::Reader).await?;
    call.caller
        .run_query(async move { data::count(&target, &revision, filter.as_ref()).await })
        .await
        .map(Json)
}
