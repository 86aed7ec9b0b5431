//! One version of a partition spec, checked against the namespace's schema.

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::DataType;
use lance_core::datatypes::Schema;
use lance_namespace::models::{JsonArrowDataType, PartitionField, PartitionSpec};
use lance_namespace::schema::arrow_schema_to_json;

use super::transform::{Transform, plain_type};
use crate::error::{Error, Result};

#[derive(Debug, Clone)]
pub struct Spec {
    pub id: u32,
    pub fields: Vec<Field>,
}

/// One level of partitioning.
#[derive(Debug, Clone)]
pub struct Field {
    /// The spec's `field_id`, which selectors use as their key.
    pub name: String,
    /// The manifest column that holds this field's values.
    pub column: String,
    pub key: Key,
}

/// A transform of a column: what a partition field computes, and what a selector fixes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub source: String,
    pub transform: Transform,
    pub result_type: DataType,
}

impl Key {
    fn new(source: &lance_core::datatypes::Field, transform: Transform) -> Result<Self> {
        let data_type = source.data_type();
        let result_type = transform.result_type(&data_type).ok_or_else(|| {
            Error::invalid(format!(
                "column {:?} is {data_type}, which {} does not take; partition by text, binary, \
                 integers, dates or timestamps",
                source.name,
                transform.to_json().r#type
            ))
        })?;
        Ok(Self { source: source.name.clone(), transform, result_type })
    }

    /// The key that is a column's own value.
    pub(super) fn of_column(column: &lance_core::datatypes::Field) -> Self {
        Self {
            source: column.name.clone(),
            transform: Transform::Identity,
            result_type: plain_type(&column.data_type()).clone(),
        }
    }

    pub(super) fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let column = batch.column(batch.schema_ref().index_of(&self.source)?);
        self.transform.apply(column)
    }
}

impl Field {
    pub(super) fn new(
        name: &str,
        source: &lance_core::datatypes::Field,
        transform: Transform,
    ) -> Result<Self> {
        let allowed = |ch: char| ch.is_ascii_alphanumeric() || "_-".contains(ch);
        if name.is_empty() || !name.chars().all(allowed) {
            return Err(Error::invalid(format!(
                "{name:?} cannot name a partition field; choose a name of letters, digits, `_` and `-`"
            )));
        }
        Ok(Self {
            name: name.to_owned(),
            column: format!("partition_field_{name}"),
            key: Key::new(source, transform)?,
        })
    }

    fn from_json(json: &PartitionField, schema: &Schema) -> Result<Self> {
        let refuse =
            |fault: &str| Error::invalid(format!("partition field {:?} {fault}", json.field_id));
        let transform = match (&json.transform, &json.expression) {
            (Some(transform), None) => Transform::from_json(transform)?,
            (None, Some(_)) => {
                return Err(Error::Unsupported(
                    "partition expressions are not supported; use the transform identity or bucket"
                        .into(),
                ));
            }
            _ => return Err(refuse("needs exactly one of transform and expression")),
        };
        let source = schema.fields.iter().find(|column| json.source_ids == [column.id]);
        let source = source.ok_or_else(|| {
            refuse("needs source_ids with the lance:field_id of one top-level column")
        })?;
        let field = Self::new(&json.field_id, source, transform)?;
        let result_type = json_type(&field.key.result_type)?.r#type;
        if !json.result_type.r#type.replace("boolean", "bool").eq_ignore_ascii_case(&result_type) {
            return Err(refuse(&format!("needs the result_type {result_type}")));
        }
        Ok(field)
    }
}

impl Spec {
    pub(super) fn new(id: u32, fields: Vec<Field>, schema: &Schema) -> Result<Self> {
        for (position, field) in fields.iter().enumerate() {
            if fields
                .iter()
                .take(position)
                .any(|earlier| earlier.name == field.name || earlier.key == field.key)
            {
                return Err(Error::invalid(format!(
                    "partition field {:?} repeats an earlier one; leave it out",
                    field.name
                )));
            }
            // A selector's key may be either, so the two must mean the same.
            let column = schema.fields.iter().find(|column| column.name == field.name);
            if column.is_some_and(|column| Key::of_column(column) != field.key) {
                return Err(Error::invalid(format!(
                    "partition field {:?} has the name of a column and other values; choose another name",
                    field.name
                )));
            }
        }
        Ok(Self { id, fields })
    }

    pub(super) fn from_json(id: u32, text: &str, schema: &Schema) -> Result<Self> {
        let refuse = |fault: &dyn std::fmt::Display| {
            Error::invalid(format!("partition_spec_v{id} is not a partition spec: {fault}"))
        };
        let json: PartitionSpec = serde_json::from_str(text).map_err(|cause| refuse(&cause))?;
        if i64::from(json.id) != i64::from(id) {
            return Err(refuse(&format!("its id must be {id}")));
        }
        let fields = json.fields.iter().map(|field| Field::from_json(field, schema));
        Self::new(id, fields.collect::<Result<_>>()?, schema)
    }

    pub fn to_json(&self, schema: &Schema) -> Result<String> {
        let describe = |field: &Field| {
            let source = schema.fields.iter().filter(|column| column.name == field.key.source);
            Ok(PartitionField {
                field_id: field.name.clone(),
                source_ids: source.map(|column| column.id).collect(),
                transform: Some(Box::new(field.key.transform.to_json())),
                expression: None,
                result_type: Box::new(json_type(&field.key.result_type)?),
            })
        };
        let fields = self.fields.iter().map(describe).collect::<Result<_>>()?;
        serde_json::to_string(&PartitionSpec::new(self.id.cast_signed(), fields))
            .map_err(Error::internal)
    }

    /// The id of the namespace row that this spec's partitions lie under.
    pub fn namespace(&self) -> String {
        format!("v{}", self.id)
    }
}

fn json_type(data_type: &DataType) -> Result<JsonArrowDataType> {
    let only = arrow::datatypes::Field::new("", data_type.clone(), true);
    let field = arrow_schema_to_json(&arrow::datatypes::Schema::new(vec![only]))?.fields.pop();
    field.map(|field| *field.r#type).ok_or_else(|| Error::internal("a schema lost its field"))
}
