//! Small datasets in memory for the canary tests.

use std::sync::Arc;

use arrow::array::{ArrayRef, DictionaryArray, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::datatypes::{DataType, Field, Int8Type, Schema};
use lance::Dataset;

pub async fn dataset_with_column(field: Field, values: ArrayRef) -> Dataset {
    let schema = Arc::new(Schema::new(vec![field]));
    let batch = RecordBatch::try_new(schema.clone(), vec![values]);
    Box::pin(Dataset::write(RecordBatchIterator::new([batch], schema), "memory://", None))
        .await
        .unwrap()
}

pub async fn one_row_dataset() -> Dataset {
    let field = Field::new("id", DataType::Int64, true);
    dataset_with_column(field, Arc::new(Int64Array::from(vec![1]))).await
}

/// A column of 100 distinct words with keys of 8 bits, which hold 128.
pub fn hundred_words(prefix: &str) -> RecordBatch {
    let words: Vec<_> = (0..100).map(|n| format!("{prefix}{n}")).collect();
    let column: DictionaryArray<Int8Type> = words.iter().map(String::as_str).collect();
    RecordBatch::try_from_iter([("word", Arc::new(column) as ArrayRef)]).unwrap()
}
