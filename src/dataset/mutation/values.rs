//! Converts the rows that a merge is sent, and those that a scan returns, to the table's types.
//!
//! This adds what Lance's own merge accepts to [`conform`]: struct fields in any order or only
//! some of them, JSON at any depth, and plain bytes for a blob.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericListArray, OffsetSizeTrait, RecordBatch, StructArray,
    new_null_array,
};
use arrow::compute::{cast, is_null, nullif};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use lance_arrow::FieldExt;
use lance_arrow::json::convert_json_columns;
use lance_core::{ROW_ADDR_FIELD, ROW_ID_FIELD};

use crate::dataset::masked::column;
use crate::dataset::rows::{conform, stored_columns};
use crate::error::{Error, Result};

/// The fields of `table` that `given` has too, down to the fields of structs.
pub fn shared_fields(table: &Fields, given: &Fields) -> Fields {
    let shared = |field: &FieldRef| {
        let (_, given) = given.find(field.name())?;
        Some(match (field.data_type(), given.data_type()) {
            (DataType::Struct(all), DataType::Struct(some)) if !field.is_blob_v2() => {
                field.as_ref().clone().with_data_type(DataType::Struct(shared_fields(all, some)))
            }
            _ => field.as_ref().clone(),
        })
    };
    table.iter().filter_map(shared).collect()
}

/// Converts source rows to `schema`, which holds their [`shared_fields`].
pub fn from_source(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    convert(&convert_json_columns(batch).map_err(Error::invalid)?, schema)
}

/// The table's columns, followed by the row id and the row address.
pub fn scanned_fields(table: &Schema) -> Vec<FieldRef> {
    let system = [ROW_ID_FIELD.clone(), ROW_ADDR_FIELD.clone()].map(Arc::new);
    table.fields().iter().cloned().chain(system).collect()
}

/// Converts a scanned batch to those of the [`scanned_fields`] that it has.
pub fn from_scan(batch: &RecordBatch, table: &Schema) -> Result<RecordBatch> {
    let mut fields = scanned_fields(table);
    fields.retain(|field| batch.column_by_name(field.name()).is_some());
    let columns =
        fields.iter().map(|field| Ok((field.name(), column(batch, field.name())?.clone())));
    let read = RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>>>()?)?;
    convert(&read, &Arc::new(Schema::new(fields)))
}

/// The rows of a scan of every column, as they are written again.
pub fn stored_rows(scanned: &RecordBatch, table: &SchemaRef) -> Result<RecordBatch> {
    stored_columns(&from_scan(scanned, table)?, table)
}

/// Makes whole rows of `table` from source rows. What those lack comes from `old`, the target rows
/// that they replace, or else is null.
pub fn complete(
    table: &SchemaRef,
    source: &RecordBatch,
    old: Option<&RecordBatch>,
) -> Result<RecordBatch> {
    let mut columns = Vec::new();
    for field in table.fields() {
        let kept = old.and_then(|old| old.column_by_name(field.name()));
        let given = source.column_by_name(field.name());
        columns.push((field.name(), overlay(field, given, kept, source.num_rows())?));
    }
    conform(&RecordBatch::try_from_iter(columns)?, table, |_, values| Ok(values))
}

fn overlay(
    field: &Field,
    given: Option<&ArrayRef>,
    kept: Option<&ArrayRef>,
    rows: usize,
) -> Result<ArrayRef> {
    let Some(given) = given else {
        return Ok(kept.cloned().unwrap_or_else(|| new_null_array(field.data_type(), rows)));
    };
    let partial = given.as_struct_opt().filter(|_| given.data_type() != field.data_type());
    let (Some(partial), DataType::Struct(fields)) = (partial, field.data_type()) else {
        return Ok(given.clone());
    };
    let kept = kept.and_then(|kept| kept.as_struct_opt());
    let mut children = Vec::new();
    for child in fields {
        // The fields of a null struct hold arbitrary values, which must not come to light.
        let kept = match kept.and_then(|kept| Some((kept, kept.column_by_name(child.name())?))) {
            Some((parent, values)) => Some(nullif(values, &is_null(parent)?)?),
            None => None,
        };
        children.push(overlay(child, partial.column_by_name(child.name()), kept.as_ref(), rows)?);
    }
    let whole = StructArray::try_new(fields.clone(), children, partial.nulls().cloned());
    Ok(Arc::new(whole.map_err(Error::invalid)?))
}

fn convert(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let mut columns = Vec::new();
    for (given, values) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let values = match schema.column_with_name(given.name()) {
            Some((_, field)) => align(values, field)?,
            None => values.clone(),
        };
        columns.push((given.name(), values));
    }
    conform(&RecordBatch::try_from_iter(columns)?, schema, |_, values| Ok(values))
}

/// Gives `values` the nesting of `field`. What does not fit is left for [`conform`] to refuse.
fn align(values: &ArrayRef, field: &Field) -> Result<ArrayRef> {
    use DataType::{Binary, LargeBinary, LargeList, List, Struct};
    match (values.data_type(), field.data_type()) {
        (given, wanted) if given == wanted => Ok(values.clone()),
        (Binary | LargeBinary, Struct(fields)) if field.is_blob_v2() => {
            let data = cast(values, &LargeBinary)?;
            let blobs = struct_of(vec![("data", data)], values.as_ref())?;
            align_struct(&blobs, fields, true)
        }
        (Struct(_), Struct(fields)) => align_struct(values.as_struct(), fields, field.is_blob_v2()),
        (List(_), List(item) | LargeList(item)) => align_list(values.as_list::<i32>(), item),
        (LargeList(_), List(item) | LargeList(item)) => align_list(values.as_list::<i64>(), item),
        _ => Ok(values.clone()),
    }
}

/// Orders a struct's fields. Those of a blob are optional: one that is absent equals a null one.
fn align_struct(given: &StructArray, fields: &Fields, is_blob: bool) -> Result<ArrayRef> {
    let mut children = Vec::new();
    for field in fields {
        let values = match given.column_by_name(field.name()) {
            Some(values) => align(values, field)?,
            None if is_blob => new_null_array(field.data_type(), given.len()),
            None => continue,
        };
        children.push((field.name().as_str(), values));
    }
    for (field, values) in given.fields().iter().zip(given.columns()) {
        let is_absent = is_blob && values.null_count() == values.len();
        if fields.find(field.name()).is_none() && !is_absent {
            children.push((field.name().as_str(), values.clone()));
        }
    }
    Ok(Arc::new(struct_of(children, given)?))
}

/// A struct of these children, with the length and the nulls of `like`.
fn struct_of(children: Vec<(&str, ArrayRef)>, like: &dyn Array) -> Result<StructArray> {
    let field =
        |(name, values): &(&str, ArrayRef)| Field::new(*name, values.data_type().clone(), true);
    let fields: Fields = children.iter().map(field).collect();
    let columns = children.into_iter().map(|(_, values)| values).collect();
    Ok(StructArray::try_new_with_length(fields, columns, like.nulls().cloned(), like.len())?)
}

fn align_list<O: OffsetSizeTrait>(list: &GenericListArray<O>, item: &Field) -> Result<ArrayRef> {
    let items = align(list.values(), item)?;
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let offsets = list.offsets().clone();
    Ok(Arc::new(GenericListArray::try_new(field, offsets, items, list.nulls().cloned())?))
}
