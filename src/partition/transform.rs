//! Transforms, which turn a column into partition values.
//!
//! What `bucket` hashes is part of the stored format: changing it would strand every bucketed row.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit, UInt64Type};
use lance_namespace::models::PartitionTransform;

use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transform {
    Identity,
    /// The number of buckets, at least 1.
    Bucket(i32),
}

impl Transform {
    pub(super) fn from_json(json: &PartitionTransform) -> Result<Self> {
        match (json.r#type.as_str(), json.num_buckets, json.width) {
            ("identity", None, None) => Ok(Self::Identity),
            ("bucket", Some(count @ 1..), None) => Ok(Self::Bucket(count)),
            ("identity", ..) => Err(Error::invalid("identity takes no num_buckets or width")),
            ("bucket", ..) => {
                Err(Error::invalid("bucket takes a number of buckets of at least 1, and no width"))
            }
            (name @ ("year" | "month" | "day" | "hour" | "multi_bucket" | "truncate"), ..) => {
                Err(Error::Unsupported(format!(
                    "the transform {name} is not supported; use identity or bucket"
                )))
            }
            (name, ..) => {
                Err(Error::invalid(format!("{name:?} is not a transform; use identity or bucket")))
            }
        }
    }

    pub(super) fn to_json(self) -> PartitionTransform {
        let (name, num_buckets) = match self {
            Self::Identity => ("identity", None),
            Self::Bucket(count) => ("bucket", Some(count)),
        };
        PartitionTransform { num_buckets, ..PartitionTransform::new(name.into()) }
    }

    /// The type of the partition values, or `None` if the transform does not take such a column.
    pub(super) fn result_type(self, source: &DataType) -> Option<DataType> {
        use DataType::{
            Binary, Boolean, Date32, Date64, Decimal128, FixedSizeBinary, LargeBinary, LargeUtf8,
            Timestamp, Utf8,
        };
        let source = plain_type(source);
        let hashable = source.is_integer()
            || matches!(
                source,
                Utf8 | LargeUtf8
                    | Binary
                    | LargeBinary
                    | FixedSizeBinary(_)
                    | Date32
                    | Date64
                    | Timestamp(..)
            );
        match self {
            Self::Identity => {
                (hashable || matches!(source, Boolean | Decimal128(..))).then(|| source.clone())
            }
            Self::Bucket(_) => hashable.then_some(DataType::Int32),
        }
    }

    pub(super) fn apply(self, column: &ArrayRef) -> Result<ArrayRef> {
        let column = cast(column, plain_type(column.data_type()))?;
        match self {
            Self::Identity => Ok(column),
            Self::Bucket(count) => {
                let bucket =
                    |hash: i32| i32::try_from(i64::from(hash).abs() % i64::from(count)).ok();
                Ok(Arc::new(murmur3(&column)?.unary_opt::<_, arrow::datatypes::Int32Type>(bucket)))
            }
        }
    }
}

/// The type of a column's values, whether or not it is dictionary-encoded.
pub(super) fn plain_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}

/// Murmur3 x86-32 with seed 0. Text is hashed as UTF-8 and binary as it is; integers, days and
/// microseconds as 8 little-endian bytes, so that widening a type moves no row.
fn murmur3(column: &ArrayRef) -> Result<Int32Array> {
    fn hash<B: AsRef<[u8]>>(values: impl Iterator<Item = Option<B>>) -> Int32Array {
        let one = |bytes: B| murmur3::murmur3_32(&mut bytes.as_ref(), 0).ok().map(u32::cast_signed);
        values.map(|value| value.and_then(one)).collect()
    }
    let numbers = |rescale: fn(i64) -> i64| {
        let numbers = cast(column, &DataType::Int64)?;
        let numbers = numbers.as_primitive::<Int64Type>().iter();
        Ok(hash(numbers.map(|number| number.map(|number| rescale(number).to_le_bytes()))))
    };
    match column.data_type() {
        DataType::UInt64 => {
            let numbers = column.as_primitive::<UInt64Type>().iter();
            Ok(hash(numbers.map(|number| number.map(u64::to_le_bytes))))
        }
        DataType::Date64 => numbers(|millis| millis.div_euclid(86_400_000)),
        DataType::Timestamp(TimeUnit::Second, _) => numbers(|time| time.wrapping_mul(1_000_000)),
        DataType::Timestamp(TimeUnit::Millisecond, _) => numbers(|time| time.wrapping_mul(1_000)),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => numbers(|time| time.div_euclid(1_000)),
        DataType::Timestamp(TimeUnit::Microsecond, _) | DataType::Date32 => {
            numbers(|number| number)
        }
        other if other.is_integer() => numbers(|number| number),
        DataType::Utf8 => Ok(hash(column.as_string::<i32>().iter())),
        _ => Ok(hash(cast(column, &DataType::LargeBinary)?.as_binary::<i64>().iter())),
    }
}

#[cfg(test)]
mod tests {
    use datafusion::scalar::ScalarValue as Value;

    use super::*;

    fn hash(value: &Value) -> Option<i32> {
        murmur3(&value.to_array().unwrap()).unwrap().iter().next().unwrap()
    }

    #[test]
    fn equal_values_hash_alike_in_every_type() {
        for text in
            [Value::from("a"), Value::LargeUtf8(Some("a".into())), Value::Binary(Some(b"a".into()))]
        {
            assert_eq!(hash(&text), Some(1_009_084_850), "{text:?}");
        }
        for one in [
            Value::Int8(Some(1)),
            Value::Int64(Some(1)),
            Value::UInt64(Some(1)),
            Value::Date32(Some(1)),
            Value::Date64(Some(86_400_000)),
            Value::TimestampMicrosecond(Some(1), None),
            Value::TimestampNanosecond(Some(1_999), Some("+09:00".into())),
        ] {
            assert_eq!(hash(&one), Some(1_392_991_556), "{one:?}");
        }
        assert_eq!(hash(&Value::Utf8(None)), None);
    }
}
