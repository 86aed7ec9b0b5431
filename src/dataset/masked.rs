//! [`MaskedDataset`]: a dataset, restricted to the rows that a request may see.
//!
//! A caller's filter runs only on rows that have passed the mask. On another tenant's row, a failed
//! cast would put that row's value in the error.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{and, filter_record_batch};
use arrow::datatypes::{Schema, SchemaRef, UInt64Type};
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Operator};
use datafusion::physical_plan::PhysicalExpr;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::scanner::{MaterializationStyle, RowAddrMask, RowAddrTreeMap, Scanner};
use lance_core::{ROW_ADDR, ROW_ID};
use lance_datafusion::planner::Planner;
use lance_file::version::ConcreteFileVersion;
use roaring::RoaringTreemap;
use tokio::time::timeout;

use super::constants::Constants;
use super::lance_compat::{has_narrow_dictionary, read_stored, retry_on_dictionary_error};
use super::repack::repack;
use super::verify::{DIAGNOSIS_TIMEOUT, Depth, verify};
use crate::cache::MemoryCache;
use crate::error::{Error, PartitionLabel, Result};
use crate::runtime::catch_panic;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// The rows of a dataset that belong to the caller's selector and grant.
pub trait RowMask: Send + Sync {
    /// The columns that [`RowMask::evaluate`] reads.
    fn columns(&self) -> Vec<&str>;
    /// A predicate that every row of the mask passes, so that the scan can skip others early.
    fn pushdown(&self) -> Option<Expr>;
    fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray>;
}

#[derive(Clone)]
pub struct MaskedDataset {
    pub dataset: Arc<Dataset>,
    /// `None` if every row may be seen.
    pub mask: Option<Arc<dyn RowMask>>,
    pub constants: Constants,
    /// The rows that belong in the partition by its other keys, such as a bucket, if it has any.
    pub placement: Option<Arc<dyn RowMask>>,
    /// How errors name the dataset, if it is a partition.
    pub label: Option<Arc<PartitionLabel>>,
    pub cache: MemoryCache,
}

/// The rows that pass two masks.
struct Both(Arc<dyn RowMask>, Arc<dyn RowMask>);

impl RowMask for Both {
    fn columns(&self) -> Vec<&str> {
        [self.0.columns(), self.1.columns()].concat()
    }

    fn pushdown(&self) -> Option<Expr> {
        self.0.pushdown().into_iter().chain(self.1.pushdown()).reduce(Expr::and)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        Ok(and(&self.0.evaluate(batch)?, &self.1.evaluate(batch)?)?)
    }
}

impl MaskedDataset {
    pub fn unmasked(dataset: Arc<Dataset>) -> Self {
        Self {
            dataset,
            mask: None,
            constants: Constants::default(),
            placement: None,
            label: None,
            cache: MemoryCache::default(),
        }
    }

    /// Also hides the rows that a direct writer planted with the keys of another partition.
    #[must_use]
    pub fn without_misplaced_rows(&self) -> Self {
        let mask = match (self.mask.clone(), self.placement.clone()) {
            (Some(mask), Some(placement)) => Some(Arc::new(Both(mask, placement)) as _),
            (mask, placement) => mask.or(placement),
        };
        Self { mask, ..self.clone() }
    }

    /// Runs a read of this dataset. If damage fails it, the error names the partition.
    pub async fn guard<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        match catch_panic(read).await {
            Err(error) => Err(Box::pin(self.blame(error)).await),
            outcome => outcome,
        }
    }

    /// Like [`MaskedDataset::guard`], for rows that are read later.
    pub fn guard_stream(&self, batches: Batches) -> Batches {
        let state = (self.clone(), batches);
        let guarded = stream::try_unfold(state, |(this, mut batches)| async move {
            let batch = this.guard(batches.try_next()).await?;
            Ok(batch.map(|batch| (batch, (this, batches))))
        });
        guarded.boxed()
    }

    /// The damage that is behind `error`, or else `error` itself.
    pub async fn blame(&self, error: Error) -> Error {
        let Some(label) = self.label.as_ref().filter(|_| error.may_be_damage()) else {
            return error;
        };
        if error.is_damage() {
            return label.damaged(&error);
        }
        match timeout(DIAGNOSIS_TIMEOUT, verify(&self.dataset, Depth::Rows)).await {
            Ok(Err(fault)) if fault.is_damage() => label.damaged(&fault),
            _ => error,
        }
    }

    pub fn schema(&self) -> SchemaRef {
        Arc::new(self.dataset.schema().into())
    }

    pub async fn count(&self, filter: Option<&Expr>) -> Result<u64> {
        match (&self.mask, filter) {
            (None, None) => Ok(self.dataset.count_rows(None).await? as u64),
            (None, Some(filter)) => {
                let mut scan = self.dataset.scan();
                scan.filter_expr(self.constants.substitute(filter)?)
                    .project::<&str>(&[])?
                    .with_row_id();
                Box::pin(scan.count_rows()).await.map_err(Error::from)
            }
            (Some(_), _) => {
                let batches = self.scan_rows(self.dataset.scan(), filter, |_| false).await?;
                batches.try_fold(0, async |total, batch| Ok(total + batch.num_rows() as u64)).await
            }
        }
    }

    /// Whether the data files hold a row that passes the mask, counting deleted rows.
    pub async fn has_stored_rows(&self) -> Result<bool> {
        let mut scan = self.dataset.scan();
        scan.include_deleted_rows().use_scalar_index(false);
        let mut batches = self.scan_rows(scan, None, |_| false).await?;
        Ok(batches.try_next().await?.is_some())
    }

    pub async fn is_empty(&self) -> Result<bool> {
        Ok(self.scan_rows(self.dataset.scan(), None, |_| false).await?.try_next().await?.is_none())
    }

    /// Streams the rows of `scan` that pass the mask and `filter`, in non-empty batches. Each batch
    /// has the row ids, the row addresses, and at least the `wanted` columns in their stored types.
    pub async fn scan_rows(
        &self,
        mut scan: Scanner,
        filter: Option<&Expr>,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Batches> {
        let (pushdown, residual) = match &self.mask {
            None => (filter.cloned(), None),
            Some(mask) => {
                let infallible =
                    filter.into_iter().flat_map(split_conjunction).filter(|it| cannot_fail(it));
                (mask.pushdown().into_iter().chain(infallible.cloned()).reduce(Expr::and), filter)
            }
        };
        let mut filter_columns = self.mask.as_ref().map(|mask| mask.columns()).unwrap_or_default();
        filter_columns.extend(
            residual.iter().flat_map(|it| it.column_refs()).map(|column| column.name.as_str()),
        );
        let stored = self.schema();
        let read = stored
            .fields()
            .iter()
            .filter(|it| wanted(it.name()) || filter_columns.contains(&it.name().as_str()));
        let read = Schema::new(read.cloned().collect::<Vec<_>>());

        scan.with_row_id()
            .with_row_address()
            .io_buffer_size(READ_AHEAD_BYTES)
            .batch_size_bytes(BATCH_BYTES);
        if let Some(test) = pushdown {
            scan.filter_expr(self.constants.substitute(&test)?);
        }
        let spare = has_narrow_dictionary(self.dataset.schema()).then(|| scan.clone());
        let batches = read_stored(scan, &read).await?;
        let residual =
            residual.map(|filter| Planner::new(batches.schema()).create_physical_expr(filter));
        let mask = self.mask.clone();
        let constants = self.constants.clone();
        let residual = residual.transpose()?;
        let mut batches = batches.map_err(Error::from).boxed();
        if let Some(mut scan) = spare {
            // With no columns left to take after the filter, no batch spans two fragments.
            scan.materialization_style(MaterializationStyle::AllEarly);
            let again =
                async move { Ok(read_stored(scan, &read).await?.map_err(Error::from).boxed()) };
            batches = retry_on_dictionary_error(batches, Box::pin(again));
        }
        let filtered = batches.map(move |batch| {
            let mut batch = constants.overwrite(batch?)?;
            if let Some(mask) = &mask {
                batch = repack(&filter_record_batch(&batch, &mask.evaluate(&batch)?)?)?;
            }
            if let Some(filter) = &residual {
                batch = filter_record_batch(&batch, &verdicts(filter, &batch)?)?;
            }
            Ok(batch)
        });
        Ok(filtered.try_filter(|batch| std::future::ready(batch.num_rows() > 0)).boxed())
    }

    /// The ids of the rows that pass the mask and the filter, or `None` if there is neither.
    pub async fn allowed(&self, filter: Option<&Expr>) -> Result<Option<RowAddrTreeMap>> {
        if self.mask.is_none() && filter.is_none() {
            return Ok(None);
        }
        self.ids(self.dataset.scan(), filter).await.map(Some)
    }

    /// The ids of the rows of `scan` that pass the mask and `filter`.
    pub async fn ids(&self, scan: Scanner, filter: Option<&Expr>) -> Result<RowAddrTreeMap> {
        let mut batches = self.scan_rows(scan, filter, |_| false).await?;
        let mut ids = RowAddrTreeMap::new();
        while let Some(batch) = batches.try_next().await? {
            ids.extend(u64_column(&batch, ROW_ID)?);
        }
        Ok(ids)
    }

    /// Like [`MaskedDataset::scan_rows`], for the rows with these ids.
    pub async fn take_rows(
        &self,
        ids: &RoaringTreemap,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<Batches> {
        if self.dataset.manifest().data_storage_format.version != ConcreteFileVersion::V1 {
            return self.scan_rows(self.scan_ids(ids), None, wanted).await;
        }
        // Lance has no prefilter for the legacy file format.
        let ids = ids.clone();
        let keep = move |batch: Result<RecordBatch>| -> Result<RecordBatch> {
            let batch = batch?;
            let chosen = u64_column(&batch, ROW_ID)?.iter().map(|id| Some(ids.contains(*id)));
            Ok(filter_record_batch(&batch, &chosen.collect::<BooleanArray>())?)
        };
        Ok(self.scan_rows(self.dataset.scan(), None, wanted).await?.map(keep).boxed())
    }

    /// A scan of only the rows with these ids. It does not apply the mask.
    pub fn scan_ids(&self, ids: impl IntoIterator<Item = u64>) -> Scanner {
        let mut scan = self.dataset.scan();
        scan.with_row_id_prefilter(RowAddrMask::from_allowed(ids.into_iter().collect()));
        scan
    }
}

/// Whether `test` only compares a column with literals. Such a test cannot fail, so it is safe to
/// run on rows that the mask hides.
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

/// Evaluates a predicate for each row.
pub fn verdicts(test: &Arc<dyn PhysicalExpr>, rows: &RecordBatch) -> Result<BooleanArray> {
    let verdicts = evaluate(test, rows)?.as_boolean_opt().cloned();
    verdicts.ok_or_else(|| Error::invalid("the filter must be true or false for each row"))
}

pub fn column<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a ArrayRef> {
    batch.column_by_name(name).ok_or_else(|| Error::internal(format!("a scan left out {name:?}")))
}

/// A column of row ids or addresses.
pub fn u64_column<'a>(batch: &'a RecordBatch, name: &str) -> Result<&'a [u64]> {
    let numbers = column(batch, name)?.as_primitive_opt::<UInt64Type>();
    numbers.map(|it| &it.values()[..]).ok_or_else(|| Error::internal(format!("{name} is no id")))
}

pub fn addresses(batch: &RecordBatch) -> Result<&[u64]> {
    u64_column(batch, ROW_ADDR)
}

/// How far one scan may read ahead of a slow client. Lance's default is 2 GiB.
pub const READ_AHEAD_BYTES: u64 = 128 << 20;

pub const BATCH_BYTES: u64 = 8 << 20;
