//! Lance's scanner has no option to return a JSON column as it is stored.
//!
//! Its stream always converts JSONB to text, so the rows no longer fit the dataset's schema. The
//! conversion is not part of the scan's plan, so running the plan directly avoids it.

use arrow::datatypes::{FieldRef, Schema};
use datafusion::execution::SendableRecordBatchStream;
use lance::dataset::scanner::Scanner;
use lance_core::datatypes::BlobHandling;
use lance_datafusion::exec::{LanceExecutionOptions, execute_plan};

use crate::error::Result;
use crate::sql::Filter;

/// Reads `columns` in the types of the dataset's schema: JSON as JSONB, and a blob as its bytes.
pub async fn read_stored(mut scan: Scanner, columns: &Schema) -> Result<SendableRecordBatchStream> {
    let quoted = |field: &FieldRef| {
        let name = field.name().clone();
        let column = Filter::column(&name).as_str().to_owned();
        (name, column)
    };
    let names: Vec<_> = columns.fields().iter().map(quoted).collect();
    scan.blob_handling(BlobHandling::AllBinary);
    scan.project_with_transform(&names)?;
    let plan = Box::pin(scan.create_plan()).await?;
    Ok(execute_plan(plan, LanceExecutionOptions::default())?)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::datatypes::DataType;
    use futures::TryStreamExt;
    use lance_arrow::json::{JsonArray, json_field};

    use super::super::fixtures::dataset_with_column;
    use super::*;

    #[tokio::test]
    async fn lance_scans_json_as_text() {
        let values = JsonArray::try_from_iter([Some(r#"{"a":1}"#)]).unwrap().into_inner();
        let dataset = dataset_with_column(json_field("doc", true), Arc::new(values)).await;

        let mut scanned = dataset.scan().try_into_stream().await.unwrap();
        let batch = scanned.try_next().await.unwrap().unwrap();
        assert_eq!(batch.column(0).data_type(), &DataType::Utf8);

        let mut stored = read_stored(dataset.scan(), &dataset.schema().into()).await.unwrap();
        let batch = stored.try_next().await.unwrap().unwrap();
        assert_eq!(batch.column(0).data_type(), &DataType::LargeBinary);
    }
}
