//! Presents datasets to DataFusion as one table.
//!
//! No filter is pushed into the scan, so a query's expressions see only rows that passed their
//! mask.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::error::DataFusionError;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::dataset::MaskedDataset;
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Source {
    pub schema: SchemaRef,
    pub datasets: Arc<[MaskedDataset]>,
}

async fn scan_input(
    input: MaskedDataset,
    wanted: SchemaRef,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let batches =
        input.scan_rows(input.dataset.scan(), None, |name| wanted.fields().find(name).is_some());
    let batches = input.guard_stream(input.guard(batches).await?).map(move |batch| {
        let batch = batch?;
        let columns = wanted.fields().iter();
        let columns = columns.filter_map(|field| batch.column_by_name(field.name()).cloned());
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        RecordBatch::try_new_with_options(wanted.clone(), columns.collect(), &options)
            .map_err(|cause| Error::Unsupported(format!("a column cannot be read in SQL: {cause}")))
    });
    Ok(batches.boxed())
}

#[async_trait]
impl TableProvider for Source {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>, DataFusionError> {
        let schema = datafusion::common::project_schema(&self.schema, projection)?;
        let projected = Arc::new(Self { schema: schema.clone(), datasets: self.datasets.clone() });
        let plan = StreamingTableExec::try_new(schema, vec![projected], None, [], false, limit)?;
        Ok(Arc::new(plan))
    }
}

impl PartitionStream for Source {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let scans = self.datasets.iter().cloned();
        let scans: Vec<_> = scans.map(|input| scan_input(input, self.schema.clone())).collect();
        let batches = stream::iter(scans).buffered(1).try_flatten();
        let batches = batches.map_err(|error| DataFusionError::External(Box::new(error)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Source")
    }
}
