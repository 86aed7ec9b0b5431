//! Routes for background jobs: listing and showing them, backfills and materialized views. A client
//! can also follow a job, and cancel it, through the spec's transaction routes.

use std::num::NonZero;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use lance_namespace::models::create_materialized_view_request::Kind;
use lance_namespace::models::{
    AlterTableBackfillColumnsRequest, AlterTableBackfillColumnsResponse, AlterTransactionAction,
    AlterTransactionRequest, AlterTransactionResponse, CreateMaterializedViewRequest,
    CreateMaterializedViewResponse, DescribeTransactionRequest, DescribeTransactionResponse,
    RefreshMaterializedViewRequest, RefreshMaterializedViewResponse,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::columns::pickle_unsupported;
use crate::dataset;
use crate::error::{Error, Result};
use crate::http::app::Routes;
use crate::http::caller::Caller;
use crate::http::extract::{Call, CallWithoutId};
use crate::http::fields::parse_enum;
use crate::http::openapi::doc;
use crate::http::reply::{run_to_completion, to_i64};
use crate::maintenance::{Action, BackfillTask, IfPresent, JobInfo, NewView, RefreshTask, Status};
use crate::page::Paging;

type Reply<T> = Result<(StatusCode, Json<T>)>;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list))
        .routes(routes!(get))
        .routes(routes!(backfill))
        .routes(routes!(create_view))
        .routes(routes!(refresh_view))
        .routes(routes!(describe))
        .routes(routes!(alter))
}

/// How many jobs a page has, unless the caller asks for another number.
const PAGE_SIZE: i32 = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ListJobsRequest {
    /// Leaves out the jobs that have ended.
    only_open: Option<bool>,
    limit: Option<i32>,
    page_token: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct JobList {
    pub jobs: Vec<JobInfo>,
    pub page_token: Option<String>,
}

/// Lists the caller's jobs and those of the namespaces that it has in full, open ones first.
///
/// A grant on the root also shows the server's own jobs.
#[utoipa::path(get, path = "/v1/jobs", operation_id = "ListJobs", tag = "Jobs",
    params(ListJobsRequest), responses((status = OK, body = JobList)))]
async fn list(
    CallWithoutId { caller, body, .. }: CallWithoutId<ListJobsRequest>,
) -> Result<Json<JobList>> {
    let paging = Paging::new(body.page_token.as_deref(), body.limit.or(Some(PAGE_SIZE)))?;
    let page = caller.app.jobs.list(&caller.scope, body.only_open == Some(true), &paging).await?;
    Ok(Json(JobList { jobs: page.items, page_token: page.token }))
}

/// Shows a job with its progress, and its result or its error.
#[utoipa::path(get, path = "/v1/jobs/{job_id}", operation_id = "GetJob", tag = "Jobs",
    params(("job_id" = String, Path)), responses((status = OK, body = JobInfo)))]
async fn get(caller: Caller, id: Result<Path<String>, PathRejection>) -> Result<Json<JobInfo>> {
    let Path(id) = id.map_err(Error::invalid)?;
    caller.app.jobs.get(&caller.scope, &id).await.map(Json)
}

/// Queues a job that fills in a computed column, for all rows or those that match `where`.
#[utoipa::path(post, path = "/v1/table/{id}/backfill_column", operation_id = "AlterTableBackfillColumns", tag = "Jobs",
    request_body = doc::AlterTableBackfillColumnsRequest, responses((status = ACCEPTED, body = doc::AlterTableBackfillColumnsResponse)))]
async fn backfill(
    Call { caller, id, body }: Call<AlterTableBackfillColumnsRequest>,
) -> Reply<AlterTableBackfillColumnsResponse> {
    let supported = ["branch", "column", "where", "num_frags", "commit_granularity"];
    reject_unsupported_fields(&body, &supported)?;
    let task = BackfillTask {
        max_fragments: positive("num_frags", body.num_frags.flatten())?,
        fragments_per_commit: positive("commit_granularity", body.commit_granularity.flatten())?,
        branch: body.branch,
        column: body.column,
        filter: body.r#where.flatten(),
    };
    let job = caller.app.jobs.backfill(&caller.scope, id, task).await?;
    let reply = AlterTableBackfillColumnsResponse::new(job);
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// Creates a table that holds the answer to a SQL query as of its last refresh.
#[utoipa::path(post, path = "/v1/materialized_view/{id}/create", operation_id = "CreateMaterializedView", tag = "Jobs",
    request_body = doc::CreateMaterializedViewRequest, responses((status = CREATED, body = doc::CreateMaterializedViewResponse)))]
async fn create_view(
    Call { caller, id, body }: Call<CreateMaterializedViewRequest>,
) -> Reply<CreateMaterializedViewResponse> {
    let view = new_view(body)?;
    let create = async move { caller.app.jobs.create_view(&caller.scope, id, view).await };
    let (version, job) = run_to_completion(create).await?;
    let reply = CreateMaterializedViewResponse {
        job_id: job.map(Some),
        ..CreateMaterializedViewResponse::new(to_i64(version))
    };
    Ok((StatusCode::CREATED, Json(reply)))
}

/// Queues a job that replaces a view's rows.
#[utoipa::path(post, path = "/v1/materialized_view/{id}/refresh", operation_id = "RefreshMaterializedView", tag = "Jobs",
    request_body = doc::RefreshMaterializedViewRequest, responses((status = ACCEPTED, body = doc::RefreshMaterializedViewResponse)))]
async fn refresh_view(
    Call { caller, id, body }: Call<RefreshMaterializedViewRequest>,
) -> Reply<RefreshMaterializedViewResponse> {
    if body.output_limit.flatten().is_some() {
        return Err(Error::invalid(
            "output_limit is for views of kind chunker; put LIMIT in the query",
        ));
    }
    reject_unsupported_fields(&body, &["src_version", "max_rows_per_fragment"])?;
    let rows = body.max_rows_per_fragment.flatten();
    let task = RefreshTask {
        source_version: positive("src_version", body.src_version.flatten())?,
        rows_per_fragment: positive("max_rows_per_fragment", rows)?,
    };
    let job = caller.app.jobs.refresh_view(&caller.scope, id, task).await?;
    let reply = RefreshMaterializedViewResponse::new(job);
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

/// Describes a job or a commit.
///
/// For a job, the id is the job's id. For a commit, it is the table's id followed by a transaction
/// UUID or a version number.
#[utoipa::path(post, path = "/v1/transaction/{id}/describe", operation_id = "DescribeTransaction", tag = "Jobs",
    request_body = doc::DescribeTransactionRequest, responses((status = OK, body = doc::DescribeTransactionResponse)))]
async fn describe(
    Call { caller, id, .. }: Call<DescribeTransactionRequest>,
) -> Result<Json<DescribeTransactionResponse>> {
    let found = caller.app.jobs.describe(&caller.scope, &id).await?;
    Ok(Json(DescribeTransactionResponse {
        properties: Some(found.properties),
        ..DescribeTransactionResponse::new(found.status.to_string())
    }))
}

/// Cancels a job, or sets and unsets its properties.
#[utoipa::path(post, path = "/v1/transaction/{id}/alter", operation_id = "AlterTransaction", tag = "Jobs",
    request_body = doc::AlterTransactionRequest, responses((status = OK, body = doc::AlterTransactionResponse)))]
async fn alter(
    Call { caller, id, body }: Call<AlterTransactionRequest>,
) -> Result<Json<AlterTransactionResponse>> {
    let actions = body.actions.into_iter().map(action);
    let actions = actions.collect::<Result<_>>()?;
    let altered = caller.app.jobs.alter(&caller.scope, &id, actions).await?;
    Ok(Json(AlterTransactionResponse {
        properties: Some(altered.properties),
        ..AlterTransactionResponse::new(altered.status.to_string())
    }))
}

/// Refuses any field that is not in `supported`. The others configure a cluster of Python workers,
/// which Pennon does not have.
fn reject_unsupported_fields(request: &impl Serialize, supported: &[&str]) -> Result<()> {
    let fields = serde_json::to_value(request).map_err(Error::internal)?;
    let mut given = fields.as_object().into_iter().flatten();
    let other = given.find(|(name, value)| {
        let name = name.as_str();
        !value.is_null() && !supported.contains(&name) && !["identity", "context"].contains(&name)
    });
    other.map_or(Ok(()), |(name, _)| {
        Err(Error::Unsupported(format!(
            "{name} is not supported, since the server runs a job by itself on the latest version; \
             leave it out"
        )))
    })
}

fn positive<T: TryFrom<NonZero<i32>>>(field: &str, given: Option<i32>) -> Result<Option<T>> {
    let convert = |number| {
        let number = NonZero::new(number).and_then(|number| T::try_from(number).ok());
        number.ok_or_else(|| Error::invalid(format!("{field} must be at least 1, or left out")))
    };
    given.map(convert).transpose()
}

fn new_view(request: CreateMaterializedViewRequest) -> Result<NewView> {
    if request.kind != Kind::Query {
        return Err(pickle_unsupported("a kind other than query"));
    }
    if request.udtf_spec.flatten().is_some() {
        return Err(pickle_unsupported("udtf_spec"));
    }
    if request.auto_refresh.flatten() == Some(true) {
        return Err(Error::Unsupported(
            "auto_refresh is not supported; call RefreshMaterializedView when the view is due"
                .into(),
        ));
    }
    let schema = Some(request.output_schema.trim()).filter(|text| !text.is_empty());
    let schema = schema.map(dataset::from_ipc).transpose().map_err(|_| {
        Error::invalid(
            "output_schema must be base64 of an Arrow IPC schema, or empty for the query's own",
        )
    })?;
    Ok(NewView {
        query: request.source_query,
        schema,
        refresh: request.with_no_data == Some(false),
    })
}

fn action(given: AlterTransactionAction) -> Result<Action> {
    let required = |field: &str, text: Option<String>| {
        let text = text.filter(|text| !text.is_empty() || field == "value");
        text.ok_or_else(|| Error::invalid(format!("an action lacks its {field}")))
    };
    match (given.set_status_action, given.set_property_action, given.unset_property_action) {
        (Some(set), None, None) => {
            let statuses = [
                ("Queued", Status::Queued),
                ("Running", Status::Running),
                ("Succeeded", Status::Succeeded),
                ("Failed", Status::Failed),
                ("Canceled", Status::Canceled),
            ];
            let status = required("status", set.status)?;
            parse_enum("status", Some(&status), &statuses).map(Action::SetStatus)
        }
        (None, Some(set), None) => {
            let modes = [
                ("Overwrite", IfPresent::Overwrite),
                ("Fail", IfPresent::Fail),
                ("Skip", IfPresent::Skip),
            ];
            Ok(Action::Set {
                mode: parse_enum("mode", set.mode.as_deref(), &modes)?,
                key: required("key", set.key)?,
                value: required("value", set.value)?,
            })
        }
        (None, None, Some(unset)) => Ok(Action::Unset {
            must_exist: parse_enum(
                "mode",
                unset.mode.as_deref(),
                &[("Skip", false), ("Fail", true)],
            )?,
            key: required("key", unset.key)?,
        }),
        _ => Err(Error::invalid(
            "an action needs exactly one of setStatusAction, setPropertyAction and unsetPropertyAction",
        )),
    }
}
