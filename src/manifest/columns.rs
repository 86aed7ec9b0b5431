//! Converts between manifest rows ([`Entry`]) and Arrow record batches, keeping every column.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::ScalarValue;

use super::entry::{Column, Entry};
use super::header::{CORE_COLUMNS, LOCATION, METADATA, OBJECT_ID, OBJECT_TYPE};
use crate::error::{Error, Result};

pub(super) fn to_batch(schema: &SchemaRef, entries: &[Entry]) -> Result<RecordBatch> {
    let columns = schema.fields().iter().map(|field| to_array(field, entries));
    let columns = columns.collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(schema.clone(), columns)?)
}

fn to_array(field: &Field, entries: &[Entry]) -> Result<ArrayRef> {
    let text = |get: fn(&Entry) -> Option<&str>| -> ArrayRef {
        Arc::new(entries.iter().map(get).collect::<StringArray>())
    };
    let array = match field.name().as_str() {
        OBJECT_ID => text(|entry| Some(entry.id())),
        OBJECT_TYPE => text(|entry| Some(entry.object_type())),
        LOCATION => text(Entry::location),
        METADATA => text(Entry::metadata),
        name if entries.iter().all(|entry| entry.column(name).is_none()) => {
            new_null_array(field.data_type(), entries.len())
        }
        name => {
            let null = ScalarValue::try_from(field.data_type())?;
            let values = entries.iter().map(|e| e.column(name).unwrap_or(&null));
            ScalarValue::iter_to_array(values.cloned())?
        }
    };
    Ok(cast(&array, field.data_type())?)
}

/// `parts` holds the same rows from each file of a fragment. A column in none of them is null.
pub(super) fn to_entries(parts: &[RecordBatch], rows: usize) -> Result<Vec<Entry>> {
    if parts.iter().any(|part| part.num_rows() != rows) {
        return Err(Error::internal("its files differ in length"));
    }
    let text = |name: &str| -> Result<StringArray> {
        match parts.iter().find_map(|part| part.column_by_name(name)) {
            Some(array) => Ok(cast(array, &DataType::Utf8)?.as_string().clone()),
            None => Ok(StringArray::new_null(rows)),
        }
    };
    let ids = text(OBJECT_ID)?;
    let types = text(OBJECT_TYPE)?;
    let locations = text(LOCATION)?;
    let metadata = text(METADATA)?;
    let mut others: Vec<(Arc<str>, &ArrayRef)> = parts
        .iter()
        .flat_map(|part| std::iter::zip(part.schema_ref().fields(), part.columns()))
        .filter(|(field, array)| {
            !CORE_COLUMNS.contains(&field.name().as_str()) && array.logical_null_count() < rows
        })
        .map(|(field, array)| (field.name().as_str().into(), array))
        .collect();
    others.sort_by(|a, b| a.0.cmp(&b.0));

    let core = ids.iter().zip(&types).zip(locations.iter().zip(&metadata));
    core.enumerate()
        .map(|(row, (required, (location, metadata)))| {
            let (Some(id), Some(object_type)) = required else {
                return Err(Error::internal("a row has no id or type"));
            };
            let columns = columns_at(&others, row)?;
            Ok(Entry::stored(id, object_type, location, metadata, columns))
        })
        .collect()
}

fn columns_at(arrays: &[(Arc<str>, &ArrayRef)], row: usize) -> Result<Vec<Column>> {
    let mut columns = Vec::new();
    for (name, array) in arrays.iter().filter(|(_, array)| array.is_valid(row)) {
        // Compacted, or a nested value would keep its whole batch in memory.
        let value = ScalarValue::try_from_array(array, row)?.compacted();
        if !value.is_null() {
            columns.push((name.clone(), value));
        }
    }
    Ok(columns)
}
