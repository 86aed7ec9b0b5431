//! How a partition's value is spelled in its name, as `.acme` is in `tenant.acme`.
//!
//! Partitions are listed in the order of their names, so the catalog's index is ordered by this too.

use arrow::array::Array;
use arrow::util::display::array_value_to_string;
use datafusion::scalar::ScalarValue;

use crate::error::Result;

pub const NULL: &str = "..null";

/// The text that a selector gives for this value; `None` for null.
pub fn text(value: &ScalarValue) -> Result<Option<String>> {
    if let ScalarValue::Utf8(text) = value {
        return Ok(text.clone());
    }
    let array = value.to_array()?;
    Ok(array.is_valid(0).then(|| array_value_to_string(&array, 0)).transpose()?)
}

/// Uses only characters that every client allows in a table name, all of which sort after `%`.
pub fn spell_text(text: Option<&str>) -> String {
    let allowed = |ch: char| ch.is_ascii_alphanumeric() || "_.-".contains(ch);
    match text {
        None => NULL.into(),
        Some(text) if text.starts_with(|ch| ch != '.') && text.chars().all(allowed) => {
            [".", text].concat()
        }
        Some(text) => ["..", &hex::encode(text)].concat(),
    }
}

/// A value that has no text, which only another writer can have stored, sorts as the empty one.
pub fn spell(value: &ScalarValue) -> String {
    spell_text(text(value).unwrap_or(Some(String::new())).as_deref())
}
