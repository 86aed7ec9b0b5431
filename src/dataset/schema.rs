//! Compares schemas, looks up their columns, and converts them to and from JSON and Arrow IPC.

use std::io::Cursor;

use arrow::datatypes::Schema as ArrowSchema;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use lance_core::datatypes::{Field, LANCE_FIELD_ID_KEY, Schema};
use lance_namespace::models::{JsonArrowField, JsonArrowSchema};
use lance_namespace::schema::{arrow_schema_to_json, convert_json_arrow_schema};

use crate::error::{Error, Result};

/// The first way in which `found` differs from `expected` in names, types, nullability or ids.
pub fn difference(found: &Schema, expected: &Schema) -> Option<String> {
    let show = |field: &Field| {
        let nulls = if field.nullable { "" } else { " not null" };
        format!("{:?} {}{nulls} with field id {}", field.name, field.logical_type, field.id)
    };
    let is_same = |a: &Field, b: &Field| {
        (a.id, a.nullable, &a.name, &a.logical_type) == (b.id, b.nullable, &b.name, &b.logical_type)
    };
    let mut found = found.fields_pre_order();
    let mut expected = expected.fields_pre_order();
    loop {
        match (found.next(), expected.next()) {
            (None, None) => return None,
            (Some(found), None) => return Some(format!("it has the extra column {}", show(found))),
            (None, Some(expected)) => return Some(format!("it lacks {}", show(expected))),
            (Some(found), Some(expected)) if !is_same(found, expected) => {
                return Some(format!("it has {} in place of {}", show(found), show(expected)));
            }
            _ => {}
        }
    }
}

/// The top-level columns that `found` has besides those of `expected`. `None` if it differs in any
/// other way.
pub fn extra_columns(found: &Schema, expected: &Schema) -> Option<Vec<String>> {
    let mut extra: Vec<_> = found.fields.iter().map(|field| field.name.clone()).collect();
    extra.retain(|name| expected.fields.iter().all(|field| field.name != *name));
    difference(&without_columns(found, &extra), expected).is_none().then_some(extra)
}

pub fn without_columns(schema: &Schema, names: &[String]) -> Schema {
    let mut rest = schema.clone();
    rest.fields.retain(|field| !names.contains(&field.name));
    rest
}

/// The JSON form in which each field's metadata holds its id.
pub fn to_json_with_ids(schema: &Schema) -> Result<JsonArrowSchema> {
    fn add_ids(described: &mut [JsonArrowField], fields: &[Field]) {
        for (described, field) in described.iter_mut().zip(fields) {
            let metadata = described.metadata.get_or_insert_default();
            metadata.insert(LANCE_FIELD_ID_KEY.into(), field.id.to_string());
            add_ids(described.r#type.fields.as_deref_mut().unwrap_or_default(), &field.children);
        }
    }
    let mut json = arrow_schema_to_json(&ArrowSchema::from(schema))?;
    add_ids(&mut json.fields, &schema.fields);
    Ok(json)
}

pub fn from_json(text: &str) -> Result<ArrowSchema> {
    let refuse =
        |cause: String| Error::invalid(format!("schema is not a JsonArrowSchema: {cause}"));
    let json = serde_json::from_str(text).map_err(|cause| refuse(cause.to_string()))?;
    convert_json_arrow_schema(&json).map_err(|cause| refuse(Error::from(cause).to_string()))
}

/// Base64 of an Arrow IPC stream without rows, which unlike JSON keeps every detail of a type.
pub fn to_ipc(schema: &Schema) -> Result<String> {
    fn add_ids(field: &mut Field) {
        field.metadata.insert(LANCE_FIELD_ID_KEY.into(), field.id.to_string());
        field.children.iter_mut().for_each(add_ids);
    }
    let mut schema = schema.clone();
    schema.fields.iter_mut().for_each(add_ids);
    arrow_to_ipc(&ArrowSchema::from(&schema))
}

pub fn arrow_to_ipc(schema: &ArrowSchema) -> Result<String> {
    Ok(STANDARD.encode(StreamWriter::try_new(Vec::new(), schema)?.into_inner()?))
}

pub fn from_ipc(text: &str) -> Result<ArrowSchema> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("arrow_schema is not base64 of an Arrow IPC schema: {cause}"))
    };
    let text: String = text.split_ascii_whitespace().collect();
    let bytes = STANDARD.decode(text).map_err(|cause| refuse(&cause))?;
    // Arrow's reader allocates the length that the stream claims, so check that length first.
    let framed = bytes.strip_prefix(&[0xff; 4]).unwrap_or(&bytes);
    let claimed = framed.first_chunk().map(|length| u32::from_le_bytes(*length) as usize);
    if claimed.is_none_or(|length| length > framed.len()) {
        return Err(refuse(&"it is cut short"));
    }
    // Arrow panics on types that it does not know.
    let read = std::panic::catch_unwind(|| {
        StreamReader::try_new(Cursor::new(&bytes), None).map(|reader| reader.schema())
    });
    let schema = read.map_err(|_| refuse(&"it holds an invalid type"))?;
    Ok(schema.map_err(|cause| refuse(&cause))?.as_ref().clone())
}

/// The column at a field path. Like Lance, this falls back to ignoring case.
pub fn require_column<'a>(schema: &'a Schema, path: &str) -> Result<&'a Field> {
    schema.field_case_insensitive(path).ok_or_else(|| {
        let names: Vec<_> = schema.fields.iter().map(|field| &field.name).collect();
        Error::ColumnNotFound(format!(
            "the table has no column {path:?}; its columns are {names:?}"
        ))
    })
}

/// For serde: a type in the form in which Arrow prints and parses it.
pub mod type_as_text {
    use arrow::datatypes::DataType;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[expect(clippy::ref_option, reason = "serde passes the field by reference")]
    pub fn serialize<S: Serializer>(given: &Option<DataType>, to: S) -> Result<S::Ok, S::Error> {
        given.as_ref().map(ToString::to_string).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<DataType>, D::Error> {
        let text = Option::<String>::deserialize(from)?;
        text.map(|text| text.parse()).transpose().map_err(serde::de::Error::custom)
    }
}

/// The field at exactly this path. Unlike [`require_column`] it never ignores case, so that a
/// schema change cannot hit another column.
pub fn field_at<'a>(schema: &'a Schema, path: &str) -> Result<&'a Field> {
    schema.field(path).ok_or_else(|| {
        Error::ColumnNotFound(format!(
            "the table has no column {path:?}; DescribeTable shows its schema"
        ))
    })
}
