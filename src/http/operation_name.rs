//! Naming the operation that a request is, for the audit trail and the metrics.

use std::collections::HashMap;
use std::sync::LazyLock;

use axum::extract::{MatchedPath, Request};
use axum::http::Method;

use super::audit::Trail;

/// Any operation whose name begins otherwise is audited as a write.
const READS: [&str; 14] = [
    "Analyze", "Count", "Describe", "Explain", "Get", "Health", "List", "Metrics", "OpenApi",
    "Query", "Ready", "Retrieve", "Search", "WhoAmI",
];

/// By route, as the OpenAPI document has them.
static NAMES: LazyLock<HashMap<String, Vec<(Method, String)>>> = LazyLock::new(|| {
    let names = |item: utoipa::openapi::PathItem| {
        let methods =
            [(Method::GET, item.get), (Method::POST, item.post), (Method::DELETE, item.delete)];
        methods.into_iter().filter_map(|(method, it)| Some((method, it?.operation_id?))).collect()
    };
    super::document().paths.paths.into_iter().map(|(path, item)| (path, names(item))).collect()
});

impl Trail {
    pub fn name(&self, operation: &'static str) {
        let is_read =
            operation.ends_with("Exists") || READS.iter().any(|it| operation.starts_with(it));
        self.note(|facts| (facts.operation, facts.is_write) = (operation, !is_read));
    }
}

pub(super) fn name(request: Request) -> Request {
    let route = request.extensions().get::<MatchedPath>().and_then(|path| NAMES.get(path.as_str()));
    let named = route.into_iter().flatten().find(|(method, _)| method == request.method());
    if let Some(((_, name), trail)) = named.zip(request.extensions().get::<Trail>()) {
        trail.name(name);
    }
    request
}
