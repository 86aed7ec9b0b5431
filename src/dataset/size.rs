//! How much memory rows take, now and after they are converted.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::compute::kernels::length::length;
use arrow::compute::{cast_with_options, max};
use arrow::datatypes::{DataType, Field, SchemaRef, UInt32Type};

use super::rows::STRICT;

/// The bytes that a batch's own rows take, for its buffers may be shared with other batches. Each
/// column adds a little, so that many tiny batches also fill a budget.
pub fn size_of_batch(batch: &RecordBatch) -> usize {
    let size = |column: &ArrayRef| {
        column.to_data().get_slice_memory_size().unwrap_or_else(|_| column.get_array_memory_size())
    };
    batch.columns().iter().map(|column| size(column) + 256).sum()
}

/// At most how many bytes a batch takes once it has all of `schema` and nothing is encoded. A few
/// bytes of nulls or of dictionary keys can stand for gigabytes.
pub fn conformed_size(batch: &RecordBatch, schema: &SchemaRef) -> usize {
    let column = |field: &Arc<Field>| match batch.column_by_name(field.name()) {
        Some(values) => size(values, field.data_type()),
        None => width(field.data_type()).saturating_mul(batch.num_rows()),
    };
    schema.fields().iter().map(column).fold(0, usize::saturating_add)
}

fn width(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeList(item, size) => {
            width(item.data_type()).saturating_mul(size.unsigned_abs() as usize)
        }
        DataType::FixedSizeBinary(size) => size.unsigned_abs() as usize,
        DataType::Struct(fields) => {
            fields.iter().map(|field| width(field.data_type())).fold(1, usize::saturating_add)
        }
        other => other.primitive_width().unwrap_or(8),
    }
}

/// The fixed part of `values` as `wanted`, its lists' items included, and its decoded text.
fn size(values: &dyn Array, wanted: &DataType) -> usize {
    let fixed = width(wanted).saturating_mul(values.len());
    let data = values.to_data();
    let children = data.child_data().iter().cloned().map(make_array);
    let inner = match (values.data_type(), wanted) {
        (DataType::Dictionary(..), _) => {
            let longest = children.map(|values| longest_value(&values)).max().unwrap_or(0);
            longest.saturating_mul(values.len())
        }
        (DataType::Utf8View, _) => values.as_string_view().total_buffer_bytes_used(),
        (DataType::BinaryView, _) => values.as_binary_view().total_buffer_bytes_used(),
        (_, DataType::List(item) | DataType::LargeList(item)) => {
            children.map(|items| size(&items, item.data_type())).sum()
        }
        (_, DataType::Struct(fields)) => {
            let sizes = children.zip(fields).map(|(child, field)| size(&child, field.data_type()));
            return sizes.fold(0, usize::saturating_add).max(fixed);
        }
        _ => 0,
    };
    fixed.saturating_add(inner)
}

fn longest_value(values: &ArrayRef) -> usize {
    let lengths =
        length(values).and_then(|lengths| cast_with_options(&lengths, &DataType::UInt32, &STRICT));
    lengths.ok().and_then(|lengths| max(lengths.as_primitive::<UInt32Type>())).unwrap_or(0) as usize
}
