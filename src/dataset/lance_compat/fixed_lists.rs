//! Lance takes a schema with a fixed-size list of anything, but stores only those of fixed-width
//! values. It panics on writing text, has no encoding for a dictionary, and cannot read structs back
//! beside another column.

use arrow::datatypes::DataType;
use lance_arrow::DataTypeExt;
use lance_core::datatypes::Schema;

use crate::error::{Error, Result};

/// Refuses a schema whose rows could not be written and read back.
pub fn require_storable_lists(schema: &Schema) -> Result<()> {
    let is_unstorable = |field: &&lance_core::datatypes::Field| {
        let data_type = field.data_type();
        matches!(data_type, DataType::FixedSizeList(..)) && !has_fixed_width(&data_type)
    };
    let Some(field) = schema.fields_pre_order().find(is_unstorable) else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "Lance cannot store column {:?}: a fixed-size list holds only values of a fixed width; \
         make it a list",
        schema.field_path(field.id)?
    )))
}

fn has_fixed_width(data_type: &DataType) -> bool {
    match data_type {
        DataType::FixedSizeList(item, _) => has_fixed_width(item.data_type()),
        other => other.is_null() || other.is_fixed_stride(),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{
        ArrayRef, DictionaryArray, FixedSizeListArray, Int32Array, RecordBatch,
        RecordBatchIterator, StringArray, StructArray,
    };
    use arrow::datatypes::{Field, Int8Type};
    use lance::Dataset;

    use super::*;
    use crate::runtime::catch_panic;

    #[tokio::test]
    async fn lance_still_fails_on_just_the_lists_that_are_refused() {
        let numbers: ArrayRef = Arc::new(Int32Array::from(vec![1, 2]));
        let items: [(ArrayRef, bool); 4] = [
            (numbers.clone(), true),
            (Arc::new(StringArray::from(vec!["a", "b"])), false),
            (Arc::new(["a", "b"].into_iter().collect::<DictionaryArray<Int8Type>>()), false),
            (Arc::new(StructArray::try_from(vec![("n", numbers.clone())]).unwrap()), false),
        ];
        for (items, is_stored) in items {
            let item = Arc::new(Field::new_list_field(items.data_type().clone(), true));
            let pairs: ArrayRef = Arc::new(FixedSizeListArray::new(item, 2, items, None));
            let columns = [("id", numbers.slice(0, 1)), ("pair", pairs)];
            let batch = RecordBatch::try_from_iter(columns).unwrap();
            let schema = Schema::try_from(batch.schema_ref().as_ref()).unwrap();
            let rows = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
            let read_back = catch_panic(async {
                Ok(Dataset::write(rows, "memory://", None).await?.scan().try_into_batch().await?)
            });
            assert_eq!(read_back.await.is_ok(), is_stored, "{schema}");
            assert_eq!(require_storable_lists(&schema).is_ok(), is_stored, "{schema}");
        }
    }
}
