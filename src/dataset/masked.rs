//! The rows of one dataset that a request may see, and picking among them.
//!
//! A caller's filter runs only on rows that have passed the mask: on a neighbour's row, a cast that
//! fails would print that row's value.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{FieldRef, Schema, SchemaRef, UInt64Type};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_plan::PhysicalExpr;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::scanner::{RowAddrMask, RowAddrTreeMap, Scanner};
use lance_core::datatypes::BlobHandling;
use lance_core::{ROW_ADDR, ROW_ID};
use lance_datafusion::exec::{LanceExecutionOptions, execute_plan};
use lance_datafusion::planner::Planner;

use crate::error::{Error, Result};
use crate::sql::Filter;

/// The rows of a dataset that belong to the caller's selector and grant.
pub trait RowMask: Send + Sync {
    /// The columns that [`RowMask::evaluate`] reads.
    fn columns(&self) -> Vec<&str>;
    /// A test that every such row passes, for the scan to skip others early.
    fn pushdown(&self) -> Option<Expr>;
    fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray>;
}

#[derive(Clone)]
pub struct MaskedDataset {
    pub dataset: Arc<Dataset>,
    /// Which rows may be seen, if not all.
    pub mask: Option<Arc<dyn RowMask>>,
}

impl MaskedDataset {
    pub fn whole(dataset: Arc<Dataset>) -> Self {
        Self { dataset, mask: None }
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::new(self.dataset.schema().into())
    }

    pub async fn count(&self, filter: Option<&Expr>) -> Result<u64> {
        match (&self.mask, filter) {
            (None, None) => Ok(self.dataset.count_rows(None).await? as u64),
            (None, Some(filter)) => {
                let mut scan = self.dataset.scan();
                scan.filter_expr(filter.clone()).project::<&str>(&[])?.with_row_id();
                Box::pin(scan.count_rows()).await.map_err(Error::from)
            }
            (Some(_), _) => {
                let batches = self.pick(self.dataset.scan(), filter, |_| false).await?;
                batches.try_fold(0, async |total, batch| Ok(total + batch.num_rows() as u64)).await
            }
        }
    }

    /// Whether the files hold such a row, be it one that was deleted.
    pub async fn stores_any(&self) -> Result<bool> {
        let mut scan = self.dataset.scan();
        scan.include_deleted_rows().use_scalar_index(false);
        let mut batches = self.pick(scan, None, |_| false).await?;
        Ok(batches.try_next().await?.is_some())
    }

    pub async fn is_empty(&self) -> Result<bool> {
        Ok(self.pick(self.dataset.scan(), None, |_| false).await?.try_next().await?.is_none())
    }

    /// The rows of `scan` that pass the mask and the filter, in batches that are not empty. They
    /// have their ids and addresses, and at least the columns that are `wanted`, as stored.
    pub async fn pick(
        &self,
        mut scan: Scanner,
        filter: Option<&Expr>,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (pushed, kept) = match &self.mask {
            None => (filter.cloned(), None),
            Some(mask) => {
                let harmless =
                    filter.into_iter().flat_map(split_conjunction).filter(|it| cannot_fail(it));
                (mask.pushdown().into_iter().chain(harmless.cloned()).reduce(Expr::and), filter)
            }
        };
        let mut tested = self.mask.as_ref().map(|mask| mask.columns()).unwrap_or_default();
        tested
            .extend(kept.iter().flat_map(|it| it.column_refs()).map(|column| column.name.as_str()));
        let stored = self.schema();
        let read = stored
            .fields()
            .iter()
            .filter(|it| wanted(it.name()) || tested.contains(&it.name().as_str()));
        let read = Schema::new(read.cloned().collect::<Vec<_>>());

        scan.with_row_id()
            .with_row_address()
            .io_buffer_size(READ_AHEAD_BYTES)
            .batch_size_bytes(BATCH_BYTES);
        if let Some(test) = pushed {
            scan.filter_expr(test);
        }
        let batches = read_stored(scan, &read).await?;
        let kept = kept.map(|filter| Planner::new(batches.schema()).create_physical_expr(filter));
        let (mask, kept) = (self.mask.clone(), kept.transpose()?);
        let picked = batches.map(move |batch| {
            let mut batch = batch?;
            if let Some(mask) = &mask {
                batch = filter_record_batch(&batch, &mask.evaluate(&batch)?)?;
            }
            if let Some(filter) = &kept {
                batch = filter_record_batch(&batch, &verdicts(filter, &batch)?)?;
            }
            Ok(batch)
        });
        Ok(picked.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).boxed())
    }

    /// The ids of the rows that pass the mask and the filter, or `None` if there is neither.
    pub async fn allowed(&self, filter: Option<&Expr>) -> Result<Option<RowAddrTreeMap>> {
        if self.mask.is_none() && filter.is_none() {
            return Ok(None);
        }
        self.ids(self.dataset.scan(), filter).await.map(Some)
    }

    pub async fn ids(&self, scan: Scanner, filter: Option<&Expr>) -> Result<RowAddrTreeMap> {
        let (mut batches, mut ids) =
            (self.pick(scan, filter, |_| false).await?, RowAddrTreeMap::new());
        while let Some(batch) = batches.try_next().await? {
            ids.extend(numbers(&batch, ROW_ID)?);
        }
        Ok(ids)
    }

    /// A scan of just these rows.
    pub fn among(&self, ids: impl IntoIterator<Item = u64>) -> Scanner {
        let mut scan = self.dataset.scan();
        scan.with_row_id_prefilter(RowAddrMask::from_allowed(ids.into_iter().collect()));
        scan
    }
}

/// A column's test against literals, which shows nothing of the rows that it runs on.
fn cannot_fail(test: &Expr) -> bool {
    use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
    let is_column = |expr: &Expr| matches!(expr, Expr::Column(_));
    let is_literal = |expr: &Expr| matches!(expr, Expr::Literal(..));
    match test {
        Expr::BinaryExpr(test) => {
            matches!(test.op, Eq | NotEq | Lt | LtEq | Gt | GtEq)
                && is_column(&test.left)
                && is_literal(&test.right)
        }
        Expr::InList(test) => is_column(&test.expr) && test.list.iter().all(is_literal),
        Expr::IsNull(operand) | Expr::IsNotNull(operand) => is_column(operand),
        _ => false,
    }
}

pub fn evaluate(expr: &Arc<dyn PhysicalExpr>, rows: &RecordBatch) -> Result<ArrayRef> {
    let values = expr.evaluate(rows).and_then(|values| values.into_array(rows.num_rows()));
    values.map_err(Error::blame_request)
}

pub fn verdicts(test: &Arc<dyn PhysicalExpr>, rows: &RecordBatch) -> Result<BooleanArray> {
    let verdicts = evaluate(test, rows)?.as_boolean_opt().cloned();
    verdicts.ok_or_else(|| Error::invalid("the filter must be true or false for each row"))
}

pub fn column<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef> {
    batch.column_by_name(name).ok_or_else(|| Error::internal(format!("a scan left out {name:?}")))
}

/// A column of row ids or addresses.
pub fn numbers<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a [u64]> {
    let numbers = column(batch, name)?.as_primitive_opt::<UInt64Type>();
    numbers.map(|it| &it.values()[..]).ok_or_else(|| Error::internal(format!("{name} is no id")))
}

pub fn addresses(batch: &RecordBatch) -> Result<&[u64]> {
    numbers(batch, ROW_ADDR)
}

/// What one scan may have read ahead of a slow client. Lance's own default is 2 GiB.
pub const READ_AHEAD_BYTES: u64 = 128 << 20;

pub const BATCH_BYTES: u64 = 8 << 20;

/// Reads these columns in the types that the dataset's schema gives them. Lance's own stream
/// would turn JSON into text and a blob into its address.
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
