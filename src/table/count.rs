//! Counting the rows of one dataset.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use lance::Dataset;
use lance_datafusion::planner::Planner;

use super::filter::Filter;
use crate::error::{Error, Result};

/// The rows of a dataset that belong to the caller's selector and grant.
pub trait RowMask: Send + Sync {
    /// The columns that [`RowMask::evaluate`] reads.
    fn columns(&self) -> Vec<&str>;
    /// A test that every such row passes, for the scan to skip others early.
    fn pushdown(&self) -> Option<Expr>;
    fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray>;
}

pub async fn count(
    dataset: &Dataset,
    mask: Option<&dyn RowMask>,
    filter: Option<&Filter>,
) -> Result<u64> {
    let schema = Arc::new(dataset.schema().into());
    let filter = filter.map(|filter| filter.bind(&schema)).transpose()?;
    match (mask, filter) {
        (Some(mask), filter) => count_masked(dataset, mask, filter).await,
        (None, None) => Ok(dataset.count_rows(None).await? as u64),
        (None, Some(filter)) => {
            let mut scan = dataset.scan();
            scan.filter_expr(filter).project::<&str>(&[])?.with_row_id();
            Box::pin(scan.count_rows()).await.map_err(Error::from)
        }
    }
}

/// Runs the caller's filter only on rows that passed the mask: on a neighbour's row, a cast that
/// fails would print that row's value.
async fn count_masked(dataset: &Dataset, mask: &dyn RowMask, filter: Option<Expr>) -> Result<u64> {
    let mut needed = mask.columns();
    needed.extend(filter.iter().flat_map(Expr::column_refs).map(|column| column.name.as_str()));
    let fields =
        dataset.schema().fields.iter().filter(|field| needed.contains(&field.name.as_str()));
    let columns: Vec<_> = fields
        .map(|field| (&field.name, Filter::column(&field.name).as_str().to_owned()))
        .collect();

    let mut scan = dataset.scan();
    scan.project_with_transform(&columns)?;
    if let Some(test) = mask.pushdown() {
        scan.filter_expr(test);
    }
    let planner = Planner::new(scan.schema().await?);
    let filter = filter.map(|filter| planner.create_physical_expr(&filter)).transpose()?;
    let mut batches = Box::pin(scan.try_into_stream()).await?;
    let mut total = 0;
    while let Some(batch) = batches.try_next().await? {
        let own = filter_record_batch(&batch, &mask.evaluate(&batch)?)?;
        let matching = match &filter {
            None => own.num_rows(),
            Some(filter) => {
                let verdicts =
                    filter.evaluate(&own).and_then(|value| value.into_array(own.num_rows()));
                let verdicts = verdicts?;
                let verdicts = verdicts.as_boolean_opt();
                verdicts
                    .ok_or_else(|| Error::invalid("the filter must be true or false for each row"))?
                    .true_count()
            }
        };
        total += matching as u64;
    }
    Ok(total)
}
