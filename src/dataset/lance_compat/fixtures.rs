//! Small datasets in memory for the canary tests.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::datatypes::{DataType, Field, Schema};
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
