//! `filters`: tests of columns and of keys in `metadata`, all of which must hold.
//!
//! They become an expression tree, so no value is ever read as SQL.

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

use super::{METADATA, Record, json};
use crate::error::{Error, Result};

/// The tests become a chain, whose depth must stay bounded.
const MAX_TESTS: usize = 64;
const LONGEST_LIST: usize = 10_000;

enum Test {
    Compare(Operator, Value),
    In(Vec<Value>),
    Contains(Value),
}

pub(super) fn parse(filters: &Record, schema: &Schema) -> Result<Option<Expr>> {
    let (mut on_columns, mut on_metadata) = (Vec::new(), Vec::new());
    for (name, given) in filters {
        match (schema.field_with_name(name), given) {
            (_, Value::Object(inner)) if name == METADATA => {
                for (key, given) in inner {
                    on_metadata
                        .extend(tests(key, given)?.into_iter().map(|test| (key.clone(), test)));
                }
            }
            _ if name == METADATA => {
                return Err(Error::invalid("in filters, metadata takes an object of tests"));
            }
            (Ok(field), _) => {
                for test in tests(name, given)? {
                    on_columns.push(test.of_column(field)?);
                }
            }
            _ => {
                let (key, tests) = (name.strip_prefix("metadata."), tests(name, given)?);
                // With a misspelt column, this would pass every record.
                if key.is_none() && tests.iter().any(|test| test.holds(&Value::Null)) {
                    return Err(Error::invalid(format!(
                        "in filters, {name:?} is no column; to test a key of metadata for null, write \"metadata.{name}\""
                    )));
                }
                let key = key.unwrap_or(name);
                on_metadata.extend(tests.into_iter().map(|test| (key.to_owned(), test)));
            }
        }
    }
    if on_columns.len() + on_metadata.len() > MAX_TESTS {
        return Err(Error::invalid(format!(
            "filters takes up to {MAX_TESTS} tests; use `in` for many values"
        )));
    }
    if !on_metadata.is_empty() {
        let passes = move |text: Option<&str>| {
            let metadata: Value =
                text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
            Some(on_metadata.iter().all(|(key, test)| test.holds(at(&metadata, key))))
        };
        let test = move |columns: &[ArrayRef]| {
            let texts = columns
                .iter()
                .map(|column| cast(column, &DataType::LargeUtf8))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(texts.iter().flat_map(AsArray::as_string::<i64>).map(&passes).collect())
        };
        on_columns.push(predicate("metadata_matches", &[schema.field_with_name(METADATA)?], test));
    }
    Ok(on_columns.into_iter().reduce(Expr::and))
}

/// An expression that gives columns to a function.
pub(super) fn predicate(
    name: &str,
    fields: &[&Field],
    test: impl Fn(&[ArrayRef]) -> Result<BooleanArray> + Send + Sync + 'static,
) -> Expr {
    let run = move |values: &[ColumnarValue]| {
        let verdicts = test(&ColumnarValue::values_to_arrays(values)?);
        Ok(ColumnarValue::Array(Arc::new(
            verdicts.map_err(|cause| DataFusionError::External(cause.into()))?,
        )))
    };
    let inputs = fields.iter().map(|field| field.data_type().clone()).collect();
    let function =
        create_udf(name, inputs, DataType::Boolean, Volatility::Immutable, Arc::new(run));
    function.call(fields.iter().map(|field| ident(field.name())).collect())
}

fn tests(name: &str, given: &Value) -> Result<Vec<Test>> {
    let refuse = || {
        Error::invalid(format!(
            "the filter on {name:?} must be a value, or an object with eq, gt, gte, lt, lte, contains, \
             or in with a list of up to {LONGEST_LIST}"
        ))
    };
    let test = |(operator, value): (&String, &Value)| {
        let operator = match (operator.trim_start_matches('$'), value) {
            ("in", Value::Array(values)) if values.len() <= LONGEST_LIST => {
                return Ok(Test::In(values.clone()));
            }
            ("eq", _) => Operator::Eq,
            (_, Value::Null) => return Err(refuse()),
            ("contains", _) => return Ok(Test::Contains(value.clone())),
            ("gt", _) => Operator::Gt,
            ("gte", _) => Operator::GtEq,
            ("lt", _) => Operator::Lt,
            ("lte", _) => Operator::LtEq,
            _ => return Err(refuse()),
        };
        Ok(Test::Compare(operator, value.clone()))
    };
    match given {
        Value::Object(operators) if operators.is_empty() => Err(refuse()),
        Value::Object(operators) => operators.iter().map(test).collect(),
        value => Ok(vec![Test::Compare(Operator::Eq, value.clone())]),
    }
}

/// A key of the metadata, or a dotted path into it.
fn at<'a>(metadata: &'a Value, key: &str) -> &'a Value {
    metadata.get(key).unwrap_or_else(|| key.split('.').fold(metadata, |parent, name| &parent[name]))
}

pub(super) fn literal(field: &Field, value: &Value) -> Result<Expr> {
    let values = json::column(field, &[value])
        .map_err(|fault| Error::invalid(format!("in filters, {fault}")))?;
    Ok(lit(ScalarValue::try_from_array(&values, 0)?))
}

impl Test {
    fn of_column(&self, field: &Field) -> Result<Expr> {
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
                let test = if listed.is_empty() {
                    lit(false)
                } else {
                    column.clone().in_list(listed, false)
                };
                if values.contains(&Value::Null) { test.or(column.is_null()) } else { test }
            }
            Self::Contains(value) => contains(column, literal(field, value)?),
        })
    }

    fn holds(&self, found: &Value) -> bool {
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
