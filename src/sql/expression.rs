//! Column expressions, and the computed columns that store one in their field's metadata.
//!
//! The metadata keys are LanceDB's, so that LanceDB recognizes these columns as computed.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use lance_core::datatypes::Field;
use lance_datafusion::planner::Planner;

use super::filter::Filter;
use crate::error::{Error, Result};
use crate::limits::Limits;

/// The metadata key that marks a computed column. It is also the prefix of the keys below.
pub const COMPUTED_KEY: &str = "computed_column";
const KIND_KEY: &str = "computed_column.kind";
const EXPRESSION_KEY: &str = "computed_column.expression";
const INPUTS_KEY: &str = "computed_column.inputs";

/// One expression, within the limits of a filter.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Expression(Filter);

impl Expression {
    pub fn parse(column: &str, text: &str, limits: &Limits) -> Result<Self> {
        Filter::require(&format!("column {column:?}"), text, limits).map(Self)
    }

    /// The expression of a computed column, or `None` for any other column. A direct writer can
    /// forge the metadata, so it is checked like a request's SQL.
    pub fn of(field: &Field, limits: &Limits) -> Result<Option<Self>> {
        if !is_computed(field) {
            return Ok(None);
        }
        let kind = field.metadata.get(KIND_KEY).map(String::as_str);
        match (kind, field.metadata.get(EXPRESSION_KEY)) {
            (Some("sql"), Some(text)) => Self::parse(&field.name, text, limits).map(Some),
            _ => Err(Error::Unsupported(format!(
                "column {:?} is computed by a function, and this server runs only SQL",
                field.name
            ))),
        }
    }

    pub fn text(&self) -> &str {
        self.0.as_str()
    }

    /// Resolves the expression's columns and types.
    pub fn bind(&self, column: &str, schema: &SchemaRef) -> Result<Expr> {
        let planner = Planner::new(schema.clone());
        let bound = planner.parse_expr(self.text()).and_then(|expr| planner.optimize_expr(expr));
        bound.map_err(|cause| misfit(column, cause))
    }

    /// The field metadata of a column that this expression computes. It lists every column that the
    /// stored text names, even one that simplifying the expression would remove.
    pub fn declaration(&self, schema: &SchemaRef) -> Result<HashMap<String, String>> {
        let parsed = Planner::new(schema.clone()).parse_expr(self.text())?;
        let inputs = serde_json::json!(Planner::column_names_in_expr(&parsed));
        Ok(HashMap::from([
            (COMPUTED_KEY.into(), "true".into()),
            (KIND_KEY.into(), "sql".into()),
            (EXPRESSION_KEY.into(), self.text().into()),
            (INPUTS_KEY.into(), inputs.to_string()),
        ]))
    }
}

/// The error for an expression that cannot be bound to, or evaluated on, the table.
pub fn misfit(column: &str, cause: impl Into<Error>) -> Error {
    Error::invalid(format!("the expression of {column:?} does not fit the table: {}", cause.into()))
}

pub fn is_computed(field: &Field) -> bool {
    field.metadata.get(COMPUTED_KEY).is_some_and(|on| on == "true")
}

/// The paths of the fields that a computed column reads.
pub fn inputs(field: &Field) -> Vec<String> {
    let listed = field.metadata.get(INPUTS_KEY).filter(|_| is_computed(field));
    listed.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}
