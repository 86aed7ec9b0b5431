//! The context routes as MCP tools. Each call is one request with its own key, and no session.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::extract::{Call, Caller, Fields, read_as};
use super::routes::context;
use crate::error::{Error, Result};
use crate::id::{Id, segments_of};

const TOOLS: &str = include_str!("../mcp_tools.json");
const FILTERS: &str = "Tests that must all hold, by field or metadata key: a value, or an object with \
    in, gt, gte, lt, lte or contains. Example: {\"session_id\": \"s1\", \"tags\": {\"contains\": \"billing\"}}.";

#[derive(Clone)]
struct Memory {
    caller: Caller,
    /// From the URL's `namespace` parameter.
    namespace: Option<String>,
}

pub(super) async fn serve(caller: Caller, request: Request) -> Response {
    let mut parameters =
        form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
    let namespace = parameters.find(|(name, _)| name == "namespace").map(|(_, id)| id.into_owned());
    // A key cannot be borrowed by a web page, and without keys `Caller` has checked the host.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_legacy_session_mode(false)
        .with_json_response(true)
        .with_max_request_body_bytes(caller.app.limits.max_json_bytes);
    caller.trail.note(|facts| facts.operation = "Mcp");
    let memory = Memory { caller, namespace };
    let service = StreamableHttpService::new(
        move || Ok(memory.clone()),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    Box::pin(service.handle(request)).await.map(Body::new)
}

impl Memory {
    fn call<T: DeserializeOwned>(
        &self,
        operation: &'static str,
        mut arguments: Fields,
    ) -> Result<Call<T>> {
        let Caller { app, scope, trail, .. } = &self.caller;
        trail.name(operation);
        let named: Option<String> =
            read_as("namespace", arguments.remove("namespace").unwrap_or_default())?;
        let mut granted: BTreeSet<_> =
            scope.key().grants.iter().map(|grant| &grant.namespace).collect();
        let segments = match (named.as_ref().or(self.namespace.as_ref()), granted.pop_first()) {
            (Some(id), _) => segments_of(id),
            (None, Some(only)) if granted.is_empty() && !only.is_empty() => only.clone(),
            _ => {
                return Err(Error::invalid(
                    "this key is not for one namespace alone; give namespace",
                ));
            }
        };
        let id = Id::new(
            segments,
            read_as("selector", arguments.remove("selector").unwrap_or_default())?,
            &app.limits,
        )?;
        trail.note(|facts| facts.id = Some(id.clone()));
        Ok(Call { caller: self.caller.clone(), id, body: read_as("the input", arguments.into())? })
    }

    async fn run(&self, tool: &str, mut arguments: Fields) -> Result<Option<Value>> {
        fn reply(Json(body): Json<impl Serialize>) -> Value {
            json!(body)
        }
        if ["recall", "list_records"].contains(&tool) {
            arguments.entry("include_embedding").or_insert(false.into());
        }
        let records = arguments.get("records").and_then(Value::as_array);
        let replaces = records.is_some_and(|all| all.iter().any(|it| !it["external_id"].is_null()));
        let mut reply = match tool {
            "remember" if replaces => {
                reply(context::upsert(self.call("UpsertRecords", arguments)?).await?)
            }
            "remember" => reply(context::add(self.call("AddRecords", arguments)?).await?),
            "recall" => reply(context::retrieve(self.call("RetrieveRecords", arguments)?).await?),
            "list_records" => reply(context::list(self.call("ListRecords", arguments)?).await?),
            "forget" => reply(context::forget(self.call("ForgetRecords", arguments)?).await?),
            _ => return Ok(None),
        };
        drop_nulls(&mut reply);
        Ok(Some(reply))
    }
}

/// Most columns of a record are null, and a model pays for each word. Its own metadata stays whole.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields
                .iter_mut()
                .filter(|(name, _)| *name != "metadata")
                .for_each(|(_, value)| drop_nulls(value));
        }
        _ => {}
    }
}

impl ServerHandler for Memory {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("pennon", env!("CARGO_PKG_VERSION")))
            .with_instructions("Long-term memory. Recall before you answer from the past, and remember what will matter later.")
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let damaged = |cause: serde_json::Error| ErrorData::internal_error(cause.to_string(), None);
        let mut tools: Vec<Value> = serde_json::from_str(TOOLS).map_err(damaged)?;
        for tool in &mut tools {
            let properties = &mut tool["inputSchema"]["properties"];
            properties["namespace"] =
                json!({"type": "string", "description": "Only if an error asks for it."});
            properties["selector"] = json!({"type": "object", "description": "Narrows the call to some partitions, such as {\"agent\": \"support\"}."});
            if let Some(filters) = properties.get_mut("filters") {
                filters["description"] = FILTERS.into();
            }
        }
        Ok(ListToolsResult::with_all_items(serde_json::from_value(tools.into()).map_err(damaged)?))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let result =
            match Box::pin(self.run(&request.name, request.arguments.unwrap_or_default())).await {
                Ok(Some(reply)) => CallToolResult::structured(reply),
                Ok(None) => {
                    return Err(ErrorData::invalid_params(
                        "there is no such tool; tools/list has them",
                        None,
                    ));
                }
                Err(error) => {
                    let (_, status) = error.code_and_status();
                    if status >= 500 {
                        tracing::error!(cause = %error, "a tool failed");
                    }
                    self.caller.trail.note(|facts| facts.status = Some(status));
                    CallToolResult::error(vec![ContentBlock::text(error.public_message())])
                }
            };
        Ok(CallToolResponse::Complete(result))
    }
}
