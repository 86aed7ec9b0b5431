//! The hash behind `bucket` and `multi_bucket`.
//!
//! The hashed bytes are part of the stored format. If they changed, look-ups would search the wrong
//! bucket for existing rows.

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, LargeBinaryArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, TimeUnit, UInt64Type};

use crate::error::Result;

pub(super) fn supports(data_type: &DataType) -> bool {
    use DataType::{
        Binary, Date32, Date64, FixedSizeBinary, LargeBinary, LargeUtf8, Null, Timestamp, Utf8,
    };
    data_type.is_integer()
        || matches!(data_type, Utf8 | LargeUtf8 | Binary | LargeBinary | FixedSizeBinary(_))
        || matches!(data_type, Date32 | Date64 | Timestamp(..) | Null)
}

/// Murmur3 x86-32 with seed 0 over the concatenated bytes of each row's non-null values. The hash
/// is null if all the values are.
pub(super) fn murmur3(columns: &[ArrayRef]) -> Result<Int32Array> {
    let columns = columns.iter().map(bytes).collect::<Result<Vec<_>>>()?;
    let mut joined = Vec::new();
    let hash = |row| {
        let mut present = columns.iter().filter(|column| column.is_valid(row)).peekable();
        present.peek()?;
        joined.clear();
        joined.extend(present.flat_map(|column| column.value(row)));
        murmur3::murmur3_32(&mut joined.as_slice(), 0).ok().map(u32::cast_signed)
    };
    Ok((0..columns.first().map_or(0, Array::len)).map(hash).collect())
}

/// The bytes to hash. Strings are UTF-8 and binary is unchanged. Integers, dates (in days) and
/// timestamps (in microseconds) are 8 little-endian bytes, so that widening a type moves no row.
fn bytes(column: &ArrayRef) -> Result<LargeBinaryArray> {
    let numbers = |rescale: fn(i64) -> i64| {
        let numbers = cast(column, &DataType::Int64)?;
        let numbers = numbers.as_primitive::<Int64Type>().iter();
        Ok(numbers.map(|number| number.map(|number| rescale(number).to_le_bytes())).collect())
    };
    match column.data_type() {
        DataType::UInt64 => {
            let numbers = column.as_primitive::<UInt64Type>().iter();
            Ok(numbers.map(|number| number.map(u64::to_le_bytes)).collect())
        }
        DataType::Date64 => numbers(|millis| millis.div_euclid(86_400_000)),
        DataType::Timestamp(TimeUnit::Second, _) => numbers(|time| time.wrapping_mul(1_000_000)),
        DataType::Timestamp(TimeUnit::Millisecond, _) => numbers(|time| time.wrapping_mul(1_000)),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => numbers(|time| time.div_euclid(1_000)),
        DataType::Timestamp(TimeUnit::Microsecond, _) | DataType::Date32 => {
            numbers(|number| number)
        }
        other if other.is_integer() => numbers(|number| number),
        DataType::Utf8 => Ok(column.as_string::<i32>().iter().collect()),
        _ => Ok(cast(column, &DataType::LargeBinary)?.as_binary().clone()),
    }
}

#[cfg(test)]
mod tests {
    use datafusion::scalar::ScalarValue as Value;

    use super::*;

    fn hash(values: &[Value]) -> Option<i32> {
        let columns: Vec<_> = values.iter().map(|value| value.to_array().unwrap()).collect();
        murmur3(&columns).unwrap().iter().next().unwrap()
    }

    #[test]
    fn equal_values_hash_alike_in_every_type() {
        for text in
            ["a".into(), Value::LargeUtf8(Some("a".into())), Value::Binary(Some(b"a".into()))]
        {
            assert_eq!(hash(&[text]), Some(1_009_084_850));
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
            assert_eq!(hash(&[one]), Some(1_392_991_556));
        }
    }

    #[test]
    fn several_values_are_joined_without_their_nulls() {
        assert_eq!(hash(&["a".into(), Value::Int8(None), "b".into()]), hash(&["ab".into()]));
        assert_eq!(hash(&[Value::Utf8(None), Value::Null]), None);
    }
}
