//! Lance refuses a vector search for 0 rows, which callers send to learn the result's schema.
//!
//! So Lance plans a query with a limit of 0 as one for a single row, and that row is never read.

use futures::{Stream, StreamExt};

/// The limit to give Lance.
pub fn nonzero_limit(limit: u64) -> u64 {
    limit.max(1)
}

/// Lance's `batches`, or none of them if the caller's `limit` is 0.
pub fn empty_if_zero_limit<S: Stream>(
    batches: S,
    limit: Option<u64>,
) -> impl Stream<Item = S::Item> {
    batches.take(if limit == Some(0) { 0 } else { usize::MAX })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Array, FixedSizeListArray, Float32Array};
    use arrow::datatypes::{Field, Float32Type};

    use super::super::fixtures::dataset_with_column;

    #[tokio::test]
    async fn lance_refuses_a_search_for_no_rows() {
        let vectors =
            FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>([Some([Some(1.0)])], 1);
        let field = Field::new("vector", vectors.data_type().clone(), true);
        let dataset = dataset_with_column(field, Arc::new(vectors)).await;

        let query = Float32Array::from(vec![1.0]);
        assert!(dataset.scan().nearest("vector", &query, 1).is_ok());
        assert!(dataset.scan().nearest("vector", &query, 0).is_err());
    }
}
