//! Parses a request's `filters`: conditions on columns and on keys of `metadata`, joined by AND.
//!
//! They are built directly into a DataFusion expression, so no value is ever parsed as SQL.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::DataFusionError;
use datafusion::functions::expr_fn::contains;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, Volatility, binary_expr, create_udf, ident, lit,
};
use datafusion::scalar::ScalarValue;
use serde_json::Value;

use super::json;
use super::record::{METADATA, Record};
use crate::error::{Error, Result};

/// Each condition adds a level to the expression tree, whose depth must stay bounded.
const MAX_CONDITIONS: usize = 64;
const MAX_IN_LIST: usize = 10_000;

enum Condition {
    Compare(Operator, Value),
    In(Vec<Value>),
    Contains(Value),
}

pub(super) fn parse(filters: &Record, schema: &Schema) -> Result<Option<Expr>> {
    let mut on_columns = Vec::new();
    let mut on_metadata = Vec::new();
    for (name, given) in filters {
        match (schema.field_with_name(name), given) {
            (_, Value::Object(inner)) if name == METADATA => {
                for (key, given) in inner {
                    on_metadata.extend(
                        conditions(key, given)?
                            .into_iter()
                            .map(|condition| (key.clone(), condition)),
                    );
                }
            }
            _ if name == METADATA => {
                return Err(Error::invalid("in filters, metadata takes an object of tests"));
            }
            (Ok(field), _) => {
                for condition in conditions(name, given)? {
                    on_columns.push(condition.to_expr(field)?);
                }
            }
            _ => {
                let key = name.strip_prefix("metadata.");
                let conditions = conditions(name, given)?;
                // An unknown name is read as a metadata key. If it is really a misspelt column, a
                // test for null would match every record.
                if key.is_none()
                    && conditions.iter().any(|condition| condition.matches(&Value::Null))
                {
                    return Err(Error::invalid(format!(
                        "in filters, {name:?} is no column; to test a key of metadata for null, write \"metadata.{name}\""
                    )));
                }
                let key = key.unwrap_or(name);
                on_metadata
                    .extend(conditions.into_iter().map(|condition| (key.to_owned(), condition)));
            }
        }
    }
    if on_columns.len() + on_metadata.len() > MAX_CONDITIONS {
        return Err(Error::invalid(format!(
            "filters takes up to {MAX_CONDITIONS} tests; use `in` for many values"
        )));
    }
    if !on_metadata.is_empty() {
        let passes = move |text: Option<&str>| {
            let metadata: Value =
                text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
            Some(
                on_metadata
                    .iter()
                    .all(|(key, condition)| condition.matches(lookup(&metadata, key))),
            )
        };
        let evaluate = move |columns: &[ArrayRef]| {
            let texts = columns
                .iter()
                .map(|column| cast(column, &DataType::LargeUtf8))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(texts.iter().flat_map(AsArray::as_string::<i64>).map(&passes).collect())
        };
        on_columns.push(udf_predicate(
            "metadata_matches",
            &[schema.field_with_name(METADATA)?],
            evaluate,
        ));
    }
    Ok(on_columns.into_iter().reduce(Expr::and))
}

/// Wraps `evaluate` as a DataFusion UDF, and returns a call of it on the columns `fields`.
pub(super) fn udf_predicate(
    name: &str,
    fields: &[&Field],
    evaluate: impl Fn(&[ArrayRef]) -> Result<BooleanArray> + Send + Sync + 'static,
) -> Expr {
    let run = move |values: &[ColumnarValue]| {
        let verdicts = evaluate(&ColumnarValue::values_to_arrays(values)?);
        Ok(ColumnarValue::Array(Arc::new(
            verdicts.map_err(|cause| DataFusionError::External(cause.into()))?,
        )))
    };
    let inputs = fields.iter().map(|field| field.data_type().clone()).collect();
    let function =
        create_udf(name, inputs, DataType::Boolean, Volatility::Immutable, Arc::new(run));
    function.call(fields.iter().map(|field| ident(field.name())).collect())
}

fn conditions(name: &str, given: &Value) -> Result<Vec<Condition>> {
    let refuse = || {
        Error::invalid(format!(
            "the filter on {name:?} must be a value, or an object with eq, gt, gte, lt, lte, contains, \
             or in with a list of up to {MAX_IN_LIST}"
        ))
    };
    let condition = |(operator, value): (&String, &Value)| {
        let operator = match (operator.trim_start_matches('$'), value) {
            ("in", Value::Array(values)) if values.len() <= MAX_IN_LIST => {
                return Ok(Condition::In(values.clone()));
            }
            ("eq", _) => Operator::Eq,
            (_, Value::Null) => return Err(refuse()),
            ("contains", _) => return Ok(Condition::Contains(value.clone())),
            ("gt", _) => Operator::Gt,
            ("gte", _) => Operator::GtEq,
            ("lt", _) => Operator::Lt,
            ("lte", _) => Operator::LtEq,
            _ => return Err(refuse()),
        };
        Ok(Condition::Compare(operator, value.clone()))
    };
    match given {
        Value::Object(operators) if operators.is_empty() => Err(refuse()),
        Value::Object(operators) => operators.iter().map(condition).collect(),
        value => Ok(vec![Condition::Compare(Operator::Eq, value.clone())]),
    }
}

/// A key of the metadata, or a dotted path into it.
fn lookup<'a>(metadata: &'a Value, key: &str) -> &'a Value {
    metadata.get(key).unwrap_or_else(|| key.split('.').fold(metadata, |parent, name| &parent[name]))
}

pub(super) fn literal(field: &Field, value: &Value) -> Result<Expr> {
    let values = json::column(field, &[value])
        .map_err(|problem| Error::invalid(format!("in filters, {problem}")))?;
    Ok(lit(ScalarValue::try_from_array(&values, 0)?))
}

impl Condition {
    fn to_expr(&self, field: &Field) -> Result<Expr> {
        let column = ident(field.name());
        if field.data_type().is_nested() && !matches!(self, Self::Compare(_, Value::Null)) {
            return Err(Error::invalid(format!(
                "{:?} is nested, and can only be tested for null",
                field.name()
            )));
        }
        Ok(match self {
            Self::Compare(_, Value::Null) => column.is_null(),
            Self::Compare(operator, value) => {
                binary_expr(column, *operator, literal(field, value)?)
            }
            Self::In(values) => {
                let listed =
                    values.iter().filter(|it| !it.is_null()).map(|value| literal(field, value));
                let listed = listed.collect::<Result<Vec<_>>>()?;
                let condition = if listed.is_empty() {
                    lit(false)
                } else {
                    column.clone().in_list(listed, false)
                };
                if values.contains(&Value::Null) {
                    condition.or(column.is_null())
                } else {
                    condition
                }
            }
            Self::Contains(value) => contains(column, literal(field, value)?),
        })
    }

    fn matches(&self, found: &Value) -> bool {
        let order = |a: &Value, b: &Value| match (a, b) {
            (Value::Number(a), Value::Number(b)) => match a.as_i128().zip(b.as_i128()) {
                Some((a, b)) => Some(a.cmp(&b)),
                None => a.as_f64().partial_cmp(&b.as_f64()),
            },
            (Value::String(a), Value::String(b)) => Some(a.cmp(b)),
            _ => (a == b).then_some(Ordering::Equal),
        };
        let equal = |a, b| order(a, b) == Some(Ordering::Equal);
        match (self, found) {
            (Self::Compare(operator, wanted), _) => {
                order(found, wanted).is_some_and(|order| match operator {
                    Operator::Gt => order.is_gt(),
                    Operator::GtEq => order.is_ge(),
                    Operator::Lt => order.is_lt(),
                    Operator::LtEq => order.is_le(),
                    _ => order.is_eq(),
                })
            }
            (Self::In(wanted), _) => wanted.iter().any(|wanted| equal(found, wanted)),
            (Self::Contains(wanted), Value::Array(items)) => {
                items.iter().any(|item| equal(item, wanted))
            }
            (Self::Contains(Value::String(part)), Value::String(text)) => text.contains(part),
            (Self::Contains(_), _) => false,
        }
    }
}
