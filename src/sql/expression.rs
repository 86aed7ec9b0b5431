//! A caller's SQL expression, and the computed columns that keep one in their field's metadata.
//!
//! The metadata keys are LanceDB's, so that it knows such a column for what it is.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use lance_core::datatypes::Field;
use lance_datafusion::planner::Planner;

use super::filter::Filter;
use crate::error::{Error, Result};
use crate::limits::Limits;

/// The key that marks a computed column, and the start of the keys that define it.
pub const COMPUTED: &str = "computed_column";
const KIND: &str = "computed_column.kind";
const EXPRESSION: &str = "computed_column.expression";
const INPUTS: &str = "computed_column.inputs";

/// One expression, within the limits of a filter.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Expression(Filter);

impl Expression {
    pub fn parse(column: &str, text: &str, limits: &Limits) -> Result<Self> {
        Filter::require(&format!("column {column:?}"), text, limits).map(Self)
    }

    /// The definition of a computed column. Whoever can write the table's files can forge it, so
    /// it is checked as a request's would be.
    pub fn of(field: &Field, limits: &Limits) -> Result<Option<Self>> {
        if !is_computed(field) {
            return Ok(None);
        }
        let kind = field.metadata.get(KIND).map(String::as_str);
        match (kind, field.metadata.get(EXPRESSION)) {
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

    /// The field metadata of a column that this expression computes. Its inputs are those of the
    /// text, which is what is kept, and not only those left once it is simplified.
    pub fn declaration(&self, schema: &SchemaRef) -> Result<HashMap<String, String>> {
        let parsed = Planner::new(schema.clone()).parse_expr(self.text())?;
        let inputs = serde_json::json!(Planner::column_names_in_expr(&parsed));
        Ok(HashMap::from([
            (COMPUTED.into(), "true".into()),
            (KIND.into(), "sql".into()),
            (EXPRESSION.into(), self.text().into()),
            (INPUTS.into(), inputs.to_string()),
        ]))
    }
}

pub fn misfit(column: &str, cause: impl Into<Error>) -> Error {
    Error::invalid(format!("the expression of {column:?} does not fit the table: {}", cause.into()))
}

pub fn is_computed(field: &Field) -> bool {
    field.metadata.get(COMPUTED).is_some_and(|on| on == "true")
}

/// The paths of the fields that a computed column reads.
pub fn inputs(field: &Field) -> Vec<String> {
    let listed = field.metadata.get(INPUTS).filter(|_| is_computed(field));
    listed.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}
