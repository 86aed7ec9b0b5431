//! Changes to several tables, all or nothing. Each takes the role that it takes alone.

use axum::Json;
use lance_namespace::models::{
    BatchCommitTablesRequest, BatchCommitTablesResponse, BatchCreateTableVersionsRequest,
    BatchCreateTableVersionsResponse, BatchDeleteTableVersionsResponse, CommitTableOperation,
    CommitTableResult, CreateTableVersionEntry, CreateTableVersionRequest,
    CreateTableVersionResponse, TableVersion,
};
use utoipa_axum::routes;

use super::Routes;
use super::tables::{declared, deregistered};
use super::versions::{folder_of, ranges, shown, staged};
use crate::auth::Role;
use crate::catalog::{self, TableHandle};
use crate::data::Batch;
use crate::dataset::Revision;
use crate::error::{Error, Result};
use crate::http::extract::{Ask, Caller};
use crate::http::openapi::doc;
use crate::http::reply::{signed, to_the_end};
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
    ask: Ask<BatchCreateTableVersionsRequest>,
) -> Result<Json<BatchCreateTableVersionsResponse>> {
    let operations = ask.body.entries.into_iter().map(as_operation).collect();
    let results = commit(&ask.caller, operations).await?.into_iter();
    let versions = results.filter_map(|result| Some(*result.create_table_version?.version?));
    Ok(Json(BatchCreateTableVersionsResponse::new(versions.collect())))
}

/// Declares and deregisters tables and creates and deletes versions, all or none.
#[utoipa::path(post, path = "/v1/table/batch-commit", operation_id = "BatchCommitTables", tag = "Versions",
    params(doc::Delimiter), request_body = doc::BatchCommitTablesRequest,
    responses((status = OK, body = doc::BatchCommitTablesResponse)))]
async fn commit_tables(
    ask: Ask<BatchCommitTablesRequest>,
) -> Result<Json<BatchCommitTablesResponse>> {
    let results = commit(&ask.caller, ask.body.operations).await?;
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
enum Added {
    Known(CommitTableResult),
    /// A new version, in the table whose manifest paths start with this.
    Version(String),
}

async fn commit(
    caller: &Caller,
    operations: Vec<CommitTableOperation>,
) -> Result<Vec<CommitTableResult>> {
    let limit = caller.app.limits.max_commit_operations;
    within("operations in a batch", operations.len(), limit, "--max-commit-operations")?;
    let (mut batch, mut added) = (Batch::new(caller.app.catalog.clone()), Vec::new());
    for operation in operations {
        added.push(Box::pin(add(caller, &mut batch, operation)).await?);
    }
    let mut versions = to_the_end(batch.commit()).await?.into_iter();
    let results = added.into_iter().map(|added| match added {
        Added::Known(result) => result,
        Added::Version(folder) => created(versions.next().map(|it| shown(&folder, it))),
    });
    Ok(results.collect())
}

fn created(version: Option<TableVersion>) -> CommitTableResult {
    let reply = CreateTableVersionResponse { version: version.map(Box::new), ..Default::default() };
    CommitTableResult { create_table_version: Some(Box::new(reply)), ..Default::default() }
}

async fn add(caller: &Caller, batch: &mut Batch, operation: CommitTableOperation) -> Result<Added> {
    let mut result = CommitTableResult::default();
    match (
        operation.declare_table,
        operation.deregister_table,
        operation.create_table_version,
        operation.delete_table_versions,
    ) {
        (Some(asked), None, None, None) => {
            let location = asked.location.as_deref().map(|given| caller.real_location(given));
            let (id, properties) =
                (id_of(caller, asked.id.as_deref())?, asked.properties.clone().unwrap_or_default());
            let handle = batch.declare(&caller.scope, id, location.as_deref(), &properties).await?;
            // Vending can fail, so it comes before the commit.
            result.declare_table =
                Some(Box::new(declared(caller, &handle, asked.vend_credentials).await?));
        }
        (None, Some(asked), None, None) => {
            let id = id_of(caller, asked.id.as_deref())?;
            let removed = batch.deregister(&caller.scope, &id).await?;
            result.deregister_table = Some(Box::new(deregistered(caller, &id, removed)));
        }
        (None, None, Some(asked), None) => {
            let handle = part_of(caller, asked.id.as_deref(), Role::Writer).await?;
            let folder = folder_of(caller, &handle);
            batch.create_version(&handle, &staged(&folder, &asked)?).await?;
            return Ok(Added::Version(folder));
        }
        (None, None, None, Some(asked)) => {
            let branch = Revision::on_branch(asked.branch.as_deref())?;
            let handle = part_of(caller, asked.id.as_deref(), Role::Admin).await?;
            let deleted = batch.delete_versions(&handle, &branch, &ranges(&asked)?).await?;
            result.delete_table_versions = Some(Box::new(BatchDeleteTableVersionsResponse {
                deleted_count: Some(signed(deleted)),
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
    Ok(Added::Known(result))
}

fn id_of(caller: &Caller, segments: Option<&[String]>) -> Result<Id> {
    let segments =
        segments.ok_or_else(|| Error::invalid("each operation of a batch needs an id"))?;
    Id::new(segments.to_vec(), SelectorText::default(), &caller.app.limits)
}

async fn part_of(caller: &Caller, segments: Option<&[String]>, role: Role) -> Result<TableHandle> {
    let id = id_of(caller, segments)?;
    let target = catalog::resolve_target(&caller.app.catalog, &caller.scope, id, role).await?;
    target.whole().cloned()
}
