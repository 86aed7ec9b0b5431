//! Routes that change several tables atomically.
//!
//! Each operation requires the same role as its own route does.

use axum::Json;
use lance_namespace::models::{
    BatchCommitTablesRequest, BatchCommitTablesResponse, BatchCreateTableVersionsRequest,
    BatchCreateTableVersionsResponse, BatchDeleteTableVersionsResponse, CommitTableOperation,
    CommitTableResult, CreateTableVersionEntry, CreateTableVersionRequest,
    CreateTableVersionResponse, TableVersion,
};
use utoipa_axum::routes;

use super::tables::{declare_response, deregister_response};
use super::versions::{manifest_prefix, parse_staged_version, ranges, to_table_version};
use crate::auth::Role;
use crate::catalog::{self, TableHandle};
use crate::data::Batch;
use crate::dataset::Revision;
use crate::error::{Error, Result};
use crate::http::app::Routes;
use crate::http::caller::Caller;
use crate::http::extract::CallWithoutId;
use crate::http::openapi::doc;
use crate::http::reply::{run_to_completion, to_i64};
use crate::http::vend;
use crate::id::{Id, SelectorText};
use crate::limits::within;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create_versions)).routes(routes!(commit_tables))
}

/// Publishes a staged manifest in each of several tables, or in none.
#[utoipa::path(post, path = "/v1/table/version/batch-create", operation_id = "BatchCreateTableVersions", tag = "Versions",
    params(doc::Delimiter), request_body = doc::BatchCreateTableVersionsRequest,
    responses((status = OK, body = doc::BatchCreateTableVersionsResponse)))]
async fn create_versions(
    call: CallWithoutId<BatchCreateTableVersionsRequest>,
) -> Result<Json<BatchCreateTableVersionsResponse>> {
    let operations = call.body.entries.into_iter().map(as_operation).collect();
    let results = commit(&call.caller, operations).await?.into_iter();
    let versions = results.filter_map(|result| Some(*result.create_table_version?.version?));
    Ok(Json(BatchCreateTableVersionsResponse::new(versions.collect())))
}

/// Declares and deregisters tables and creates and deletes versions, all or none.
#[utoipa::path(post, path = "/v1/table/batch-commit", operation_id = "BatchCommitTables", tag = "Versions",
    params(doc::Delimiter), request_body = doc::BatchCommitTablesRequest,
    responses((status = OK, body = doc::BatchCommitTablesResponse)))]
async fn commit_tables(
    call: CallWithoutId<BatchCommitTablesRequest>,
) -> Result<Json<BatchCommitTablesResponse>> {
    let results = commit(&call.caller, call.body.operations).await?;
    Ok(Json(BatchCommitTablesResponse::new(results)))
}

fn as_operation(entry: CreateTableVersionEntry) -> CommitTableOperation {
    let request = CreateTableVersionRequest {
        id: Some(entry.id),
        branch: entry.branch,
        manifest_size: entry.manifest_size,
        e_tag: entry.e_tag,
        metadata: entry.metadata,
        naming_scheme: entry.naming_scheme,
        ..CreateTableVersionRequest::new(entry.version, entry.manifest_path)
    };
    CommitTableOperation { create_table_version: Some(Box::new(request)), ..Default::default() }
}

/// An operation's result, as far as it is known before the commit.
enum PendingResult {
    Known(CommitTableResult),
    /// A new version, which is known only after the commit. Holds the table's manifest path prefix.
    Version(String),
}

async fn commit(
    caller: &Caller,
    operations: Vec<CommitTableOperation>,
) -> Result<Vec<CommitTableResult>> {
    let limit = caller.app.limits.max_commit_operations;
    within("operations in a batch", operations.len(), limit, "--max-commit-operations")?;
    let mut batch = Batch::new(caller.app.catalog.clone());
    let mut pending = Vec::new();
    for operation in operations {
        pending.push(Box::pin(add(caller, &mut batch, operation)).await?);
    }
    let mut versions = run_to_completion(batch.commit()).await?.into_iter();
    let results = pending.into_iter().map(|pending| match pending {
        PendingResult::Known(result) => result,
        PendingResult::Version(prefix) => {
            version_result(versions.next().map(|it| to_table_version(&prefix, it)))
        }
    });
    Ok(results.collect())
}

fn version_result(version: Option<TableVersion>) -> CommitTableResult {
    let reply = CreateTableVersionResponse { version: version.map(Box::new), ..Default::default() };
    CommitTableResult { create_table_version: Some(Box::new(reply)), ..Default::default() }
}

async fn add(
    caller: &Caller,
    batch: &mut Batch,
    operation: CommitTableOperation,
) -> Result<PendingResult> {
    let mut result = CommitTableResult::default();
    match (
        operation.declare_table,
        operation.deregister_table,
        operation.create_table_version,
        operation.delete_table_versions,
    ) {
        (Some(request), None, None, None) => {
            let location =
                request.location.as_deref().map(|given| vend::storage_uri(caller, given));
            let id = parse_id(caller, request.id.as_deref())?;
            let properties = request.properties.clone().unwrap_or_default();
            let handle = batch.declare(&caller.scope, id, location.as_deref(), &properties).await?;
            // Vending can fail, so it comes before the commit.
            result.declare_table =
                Some(Box::new(declare_response(caller, &handle, request.vend_credentials).await?));
        }
        (None, Some(request), None, None) => {
            let id = parse_id(caller, request.id.as_deref())?;
            let removed = batch.deregister(&caller.scope, &id).await?;
            result.deregister_table = Some(Box::new(deregister_response(caller, &id, removed)));
        }
        (None, None, Some(request), None) => {
            let handle = resolve_handle(caller, request.id.as_deref(), Role::Writer).await?;
            let prefix = manifest_prefix(caller, &handle);
            batch.create_version(&handle, &parse_staged_version(&prefix, &request)?).await?;
            return Ok(PendingResult::Version(prefix));
        }
        (None, None, None, Some(request)) => {
            let branch = Revision::on_branch(request.branch.as_deref())?;
            let handle = resolve_handle(caller, request.id.as_deref(), Role::Admin).await?;
            let deleted = batch.delete_versions(&handle, &branch, &ranges(&request)?).await?;
            result.delete_table_versions = Some(Box::new(BatchDeleteTableVersionsResponse {
                deleted_count: Some(to_i64(deleted)),
                ..Default::default()
            }));
        }
        _ => {
            return Err(Error::invalid(
                "each operation takes exactly one of declare_table, deregister_table, \
                 create_table_version and delete_table_versions",
            ));
        }
    }
    Ok(PendingResult::Known(result))
}

fn parse_id(caller: &Caller, segments: Option<&[String]>) -> Result<Id> {
    let segments =
        segments.ok_or_else(|| Error::invalid("each operation of a batch needs an id"))?;
    Id::new(segments.to_vec(), SelectorText::default(), &caller.app.limits)
}

async fn resolve_handle(
    caller: &Caller,
    segments: Option<&[String]>,
    role: Role,
) -> Result<TableHandle> {
    let id = parse_id(caller, segments)?;
    let target = catalog::resolve_target(&caller.app.catalog, &caller.scope, id, role).await?;
    target.single_handle().cloned()
}
