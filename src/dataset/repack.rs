//! Repacking: rebuilds a batch so that its buffers hold only the values of its own rows.
//!
//! Filtering an Arrow array copies the chosen rows, but keeps a whole dictionary and all the buffers
//! of a view. So rows are repacked wherever they cross a boundary between tenants: behind a mask, on
//! their way into a partition's file, and on their way into a reply.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanBufferBuilder, OffsetSizeTrait, RecordBatch, make_array,
    new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use arrow_select::dictionary::garbage_collect_any_dictionary;

use crate::error::Result;

/// Whether an array of this type can hold values that none of its rows has.
pub fn shares_values(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(..) | DataType::Utf8View | DataType::BinaryView => true,
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => shares_values(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| shares_values(field.data_type())),
        _ => false,
    }
}

/// The same rows in the same types.
pub fn repack(batch: &RecordBatch) -> Result<RecordBatch> {
    if !batch.columns().iter().any(|column| shares_values(column.data_type())) {
        return Ok(batch.clone());
    }
    let columns = batch.columns().iter().map(|column| repack_array(column, None));
    Ok(RecordBatch::try_new(batch.schema(), columns.collect::<Result<_>>()?)?)
}

/// `visible` is null where a slot belongs to a null parent or to no parent. Such a slot holds an
/// arbitrary key, which must keep no value alive.
fn repack_array(array: &ArrayRef, visible: Option<&NullBuffer>) -> Result<ArrayRef> {
    if !shares_values(array.data_type()) {
        return Ok(array.clone());
    }
    let visible = NullBuffer::union(array.nulls(), visible);
    let data = array.to_data();
    let items = data.child_data().first().map_or(0, arrow::array::ArrayData::len);
    let visible_children = match array.data_type() {
        DataType::Dictionary(..) => return repack_dictionary(array, visible),
        DataType::Utf8View => return Ok(Arc::new(array.as_string_view().gc())),
        DataType::BinaryView => return Ok(Arc::new(array.as_binary_view().gc())),
        DataType::List(_) => {
            Some(visible_items(array.as_list::<i32>().offsets(), visible.as_ref(), items))
        }
        DataType::LargeList(_) => {
            Some(visible_items(array.as_list::<i64>().offsets(), visible.as_ref(), items))
        }
        DataType::Map(..) => Some(visible_items(array.as_map().offsets(), visible.as_ref(), items)),
        DataType::FixedSizeList(_, size) => {
            visible.map(|visible| visible.expand(size.unsigned_abs() as usize))
        }
        _ => visible,
    };
    let mut children = Vec::new();
    for child in data.child_data() {
        let child = repack_array(&make_array(child.clone()), visible_children.as_ref())?;
        children.push(child.to_data());
    }
    Ok(make_array(data.into_builder().child_data(children).build()?))
}

fn repack_dictionary(array: &ArrayRef, visible: Option<NullBuffer>) -> Result<ArrayRef> {
    let hidden = make_array(array.to_data().into_builder().nulls(visible).build()?);
    let collected = garbage_collect_any_dictionary(hidden.as_any_dictionary())?;
    let mut values = repack_array(collected.as_any_dictionary().values(), None)?;
    if values.is_empty() && !array.is_empty() {
        // Hidden slots now have the key 0, and they get their validity back below.
        values = new_null_array(values.data_type(), 1);
    }
    let restored = collected.to_data().into_builder().nulls(array.nulls().cloned());
    Ok(make_array(restored.child_data(vec![values.to_data()]).build()?))
}

/// Which of a list array's `items` belong to a visible list.
fn visible_items<O: OffsetSizeTrait>(
    offsets: &OffsetBuffer<O>,
    lists: Option<&NullBuffer>,
    items: usize,
) -> NullBuffer {
    let mut visible = BooleanBufferBuilder::new(items);
    visible.append_n(offsets.first().map_or(0, |start| start.as_usize()), false);
    for (list, length) in offsets.lengths().enumerate() {
        visible.append_n(length, lists.is_none_or(|lists| lists.is_valid(list)));
    }
    visible.resize(items);
    visible.finish().into()
}

#[cfg(test)]
mod tests {
    use arrow::array::{DictionaryArray, ListArray, StringViewArray, StructArray};
    use arrow::datatypes::{Field, Int8Type};
    use arrow::ipc::writer::StreamWriter;

    use super::*;

    const OWN: &str = "a value of the tenant itself";
    const FOREIGN: &str = "a value of its neighbour";

    fn labels() -> ArrayRef {
        Arc::new([FOREIGN, OWN].into_iter().collect::<DictionaryArray<Int8Type>>())
    }

    fn holds(batch: &RecordBatch, text: &str) -> bool {
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
        writer.write(batch).unwrap();
        writer.into_inner().unwrap().windows(text.len()).any(|bytes| bytes == text.as_bytes())
    }

    #[test]
    fn no_buffer_keeps_a_value_of_a_row_that_is_gone_or_null() {
        let field = Arc::new(Field::new("label", labels().data_type().clone(), false));
        let first_is_null = || Some(NullBuffer::from(vec![false, true]));
        let lists = |nulls| {
            ListArray::new(field.clone(), OffsetBuffer::from_lengths([1, 1]), labels(), nulls)
        };
        let columns: [ArrayRef; 5] = [
            labels().slice(1, 1),
            Arc::new(StringViewArray::from(vec![FOREIGN, OWN]).slice(1, 1)),
            Arc::new(lists(None).slice(1, 1)),
            Arc::new(lists(first_is_null())),
            Arc::new(StructArray::new([field.clone()].into(), vec![labels()], first_is_null())),
        ];
        for column in columns {
            let batch = RecordBatch::try_from_iter([("column", column)]).unwrap();
            let repacked = repack(&batch).unwrap();
            assert!(holds(&batch, FOREIGN), "{batch:?}");
            assert!(holds(&repacked, OWN) && !holds(&repacked, FOREIGN), "{batch:?}");
            assert_eq!(repacked, batch);
        }
    }
}
