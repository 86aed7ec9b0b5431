//! Partition transforms, such as `bucket` and `day`, which turn column values into partition
//! values.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::compute::{DatePart, cast, date_part};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int32Type};
use lance_namespace::models::PartitionTransform;

use super::expression::PartitionExpr;
use super::hash;
use crate::error::{Error, Result};

pub(super) const NAMES: [&str; 8] =
    ["identity", "year", "month", "day", "hour", "bucket", "multi_bucket", "truncate"];

/// Bucket counts and truncation widths are at least 1.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Transform {
    Identity,
    Year,
    Month,
    Day,
    Hour,
    Bucket(i32),
    MultiBucket(i32),
    Truncate(i32),
    Expression(Arc<PartitionExpr>),
}

impl Transform {
    pub(super) fn from_json(json: &PartitionTransform) -> Result<Self> {
        let name = json.r#type.as_str();
        let refuse = |takes: &str| Err(Error::invalid(format!("{name} takes {takes}")));
        match (name, json.num_buckets, json.width) {
            ("identity", None, None) => Ok(Self::Identity),
            ("year", None, None) => Ok(Self::Year),
            ("month", None, None) => Ok(Self::Month),
            ("day", None, None) => Ok(Self::Day),
            ("hour", None, None) => Ok(Self::Hour),
            ("bucket", Some(count @ 1..), None) => Ok(Self::Bucket(count)),
            ("multi_bucket", Some(count @ 1..), None) => Ok(Self::MultiBucket(count)),
            ("truncate", None, Some(width @ 1..)) => Ok(Self::Truncate(width)),
            ("bucket" | "multi_bucket", ..) => {
                refuse("a number of buckets of at least 1, and no width")
            }
            ("truncate", ..) => refuse("a width of at least 1, and no num_buckets"),
            _ if NAMES.contains(&name) => refuse("no num_buckets or width"),
            _ => Err(Error::invalid(format!(
                "{name:?} is not a transform; use one of {}",
                NAMES.join(", ")
            ))),
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Year => "year",
            Self::Month => "month",
            Self::Day => "day",
            Self::Hour => "hour",
            Self::Bucket(_) => "bucket",
            Self::MultiBucket(_) => "multi_bucket",
            Self::Truncate(_) => "truncate",
            Self::Expression(_) => "the expression",
        }
    }

    pub(super) fn to_json(&self) -> Option<PartitionTransform> {
        let mut json = PartitionTransform::new(self.name().into());
        match self {
            Self::Bucket(count) | Self::MultiBucket(count) => json.num_buckets = Some(*count),
            Self::Truncate(width) => json.width = Some(*width),
            Self::Expression(_) => return None,
            _ => {}
        }
        Some(json)
    }

    /// The type of the partition values, or `None` if the transform does not take such columns.
    pub(super) fn result_type(&self, inputs: &[&DataType]) -> Option<DataType> {
        use DataType::{Date32, Date64, Decimal128, Float32, Float64, LargeUtf8, Timestamp, Utf8};
        match (self, inputs) {
            (Self::Identity, [input]) => is_partition_type(input).then(|| (*input).clone()),
            (Self::Year | Self::Month | Self::Day, [Date32 | Date64 | Timestamp(..)])
            | (Self::Hour, [Timestamp(..)]) => Some(DataType::Int32),
            (Self::Bucket(_), [_]) | (Self::MultiBucket(_), [_, ..]) => {
                inputs.iter().all(|input| hash::supports(input)).then_some(DataType::Int32)
            }
            (Self::Truncate(_), [input]) => (input.is_integer()
                || matches!(input, Utf8 | LargeUtf8 | Float32 | Float64 | Decimal128(_, 0..=28)))
            .then(|| (*input).clone()),
            (Self::Expression(expr), [_, ..]) => {
                is_partition_type(&expr.result_type).then(|| expr.result_type.clone())
            }
            _ => None,
        }
    }

    /// Applies the transform to columns that are not dictionary-encoded. The result's type may be
    /// wider than the field's.
    pub(super) fn apply(&self, columns: &[ArrayRef]) -> Result<ArrayRef> {
        let column = columns.first().ok_or_else(|| Error::internal("a transform of no column"))?;
        match self {
            Self::Expression(expr) => expr.evaluate(columns),
            Self::Bucket(count) | Self::MultiBucket(count) => {
                let bucket =
                    |hash: i32| i32::try_from(i64::from(hash).abs() % i64::from(*count)).ok();
                Ok(Arc::new(hash::murmur3(columns)?.unary_opt::<_, Int32Type>(bucket)))
            }
            Self::Identity => Ok(column.clone()),
            _ if column.data_type().is_null() => Ok(column.clone()),
            Self::Year => in_utc(column, DatePart::Year),
            Self::Month => in_utc(column, DatePart::Month),
            Self::Day => in_utc(column, DatePart::Day),
            Self::Hour => in_utc(column, DatePart::Hour),
            Self::Truncate(width) => truncate(column, *width),
        }
    }
}

/// Whether a type's values can be written in a selector.
fn is_partition_type(data_type: &DataType) -> bool {
    use DataType::{Boolean, Decimal128, Float32, Float64, Time32, Time64};
    (hash::supports(data_type) && !data_type.is_null())
        || matches!(data_type, Boolean | Decimal128(..) | Float32 | Float64 | Time32(_) | Time64(_))
}

/// The type of a column's values, whether or not it is dictionary-encoded.
pub(super) fn value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}

fn in_utc(column: &ArrayRef, part: DatePart) -> Result<ArrayRef> {
    let column = match column.data_type() {
        DataType::Timestamp(unit, Some(_)) => {
            cast(column, &DataType::Timestamp(*unit, Some("+00:00".into())))?
        }
        _ => column.clone(),
    };
    Ok(date_part(&column, part)?)
}

/// The first characters of text, or `value - value % width`, which rounds toward zero.
fn truncate(column: &ArrayRef, width: i32) -> Result<ArrayRef> {
    let (precision, scale) = match column.data_type() {
        DataType::Utf8 | DataType::LargeUtf8 => {
            let texts = cast(column, &DataType::Utf8)?;
            let left = |text: &str| text.chars().take(width.unsigned_abs() as usize).collect();
            let texts = texts.as_string::<i32>().iter().map(|text| text.map::<String, _>(left));
            return Ok(Arc::new(texts.collect::<StringArray>()));
        }
        DataType::Float32 | DataType::Float64 => {
            let numbers = cast(column, &DataType::Float64)?;
            let round = |number: f64| number - number % f64::from(width);
            return Ok(Arc::new(
                numbers.as_primitive::<Float64Type>().unary::<_, Float64Type>(round),
            ));
        }
        DataType::Decimal128(precision, scale) => (*precision, *scale),
        _ => (38, 0),
    };
    let step = i128::from(width) * 10_i128.pow(scale.unsigned_abs().into());
    let numbers = cast(column, &DataType::Decimal128(precision, scale))?;
    let numbers = numbers.as_primitive::<Decimal128Type>();
    let rounded = numbers.unary::<_, Decimal128Type>(|number| number - number % step);
    Ok(Arc::new(rounded.with_precision_and_scale(precision, scale)?))
}
