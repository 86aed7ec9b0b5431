//! Converts partition values to and from the text that selectors use. The conversion never rounds.

use arrow::array::StringArray;
use arrow::compute::cast_with_options;
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::scalar::ScalarValue;
use serde_json::Value;

use crate::dataset::STRICT_CAST;
use crate::error::{Error, Result};
pub use crate::spelling::text;

/// Reads text as a value of a type. Binary values are written in hex.
pub fn parse(key: &str, text: Option<&str>, data_type: &DataType) -> Result<ScalarValue> {
    let Some(text) = text else {
        return Ok(ScalarValue::try_new_null(data_type)?);
    };
    let parsed = match data_type {
        DataType::Utf8 => Some(ScalarValue::from(text)),
        DataType::Binary | DataType::LargeBinary | DataType::FixedSizeBinary(_) => {
            hex::decode(text)
                .ok()
                .and_then(|bytes| ScalarValue::Binary(Some(bytes)).cast_to(data_type).ok())
        }
        _ if is_too_precise(text, data_type) => None,
        _ => {
            let cast = cast_with_options(&StringArray::from(vec![text]), data_type, &STRICT_CAST);
            cast.ok().and_then(|array| ScalarValue::try_from_array(&array, 0).ok())
        }
    };
    parsed.filter(|value| !value.is_null()).ok_or_else(|| {
        Error::invalid(format!("{text:?} is not a value of {key:?}, whose type is {data_type}"))
    })
}

/// The text of a new partition's value. Fails unless it parses back to the same value, since no
/// selector could then name the partition.
pub fn exact_text(value: &ScalarValue) -> Result<String> {
    let text = text(value)
        .ok()
        .filter(|text| parse("", text.as_deref(), &value.data_type()).is_ok_and(|it| it == *value));
    text.map(Option::unwrap_or_default).ok_or_else(|| {
        Error::invalid(format!(
            "a row's key, {value}, is out of range for {}; check its unit",
            value.data_type()
        ))
    })
}

/// Whether a cast would round the text, and so select a value that was not asked for.
fn is_too_precise(text: &str, data_type: &DataType) -> bool {
    let kept = match data_type {
        DataType::Date32 => return text.contains(':'),
        DataType::Decimal128(_, scale) => usize::try_from(*scale).unwrap_or(0),
        DataType::Timestamp(TimeUnit::Second, _) => 0,
        DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Date64 => 3,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 6,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 9,
        _ => return false,
    };
    let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
    fraction.chars().take_while(char::is_ascii_digit).skip(kept).any(|digit| digit != '0')
}

/// Converts integers and booleans to JSON values, and any other type to its selector text.
pub fn to_json(value: &ScalarValue) -> Result<Value> {
    let Some(text) = text(value)? else {
        return Ok(Value::Null);
    };
    if value.data_type().is_integer() || value.data_type() == DataType::Boolean {
        return serde_json::from_str(&text).map_err(Error::internal);
    }
    Ok(Value::String(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_of_value_survives_its_text() {
        for value in [
            ScalarValue::LargeUtf8(Some(" a/b ".into())),
            ScalarValue::Boolean(Some(false)),
            ScalarValue::UInt64(Some(u64::MAX)),
            ScalarValue::Int8(None),
            ScalarValue::Date32(Some(-1)),
            ScalarValue::Date64(Some(86_400_000)),
            ScalarValue::TimestampNanosecond(Some(1), Some("Asia/Tokyo".into())),
            ScalarValue::Decimal128(Some(-1050), 9, 2),
            ScalarValue::FixedSizeBinary(2, Some(vec![0, 255])),
        ] {
            let text = text(&value).unwrap();
            assert_eq!(parse("k", text.as_deref(), &value.data_type()), Ok(value));
        }
    }

    #[test]
    fn no_value_is_rounded_to_fit() {
        let seconds = DataType::Timestamp(TimeUnit::Second, None);
        assert!(parse("k", Some("1.230"), &DataType::Decimal128(9, 2)).is_ok());
        assert!(parse("k", Some("1.234"), &DataType::Decimal128(9, 2)).is_err());
        assert!(parse("k", Some("2026-01-31T00:00:00.9Z"), &seconds).is_err());
        assert!(exact_text(&ScalarValue::TimestampSecond(Some(1_770_000_000_000), None)).is_err());
    }

    #[test]
    fn text_that_does_not_fit_the_type_is_refused() {
        for text in ["", "1.5", "128", "one"] {
            assert!(parse("k", Some(text), &DataType::Int8).is_err(), "{text}");
        }
    }
}
