//! One query over many datasets, as one DataFusion plan.
//!
//! A scan chains the datasets' rows. A search or a sort first merges their best *hits*, each a row
//! id and its rank, and then fetches the columns of the winners alone.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Expr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::scanner::RowAddrTreeMap;
use lance_core::ROW_ID;
use lance_core::datatypes::escape_field_path_for_project;
use parking_lot::Mutex;

use super::datasets::{DatasetSet, Hit, each};
use super::fetch::{DISTANCE, Fetch, SCORE, public_ids};
use super::nearest::Search;
use super::scan::{DEFAULT_NEIGHBOURS, Projection, Query};
use super::text;
use crate::dataset::{MaskedDataset, Rows, column, empty_dataset};
use crate::error::{Error, Result};
use crate::sql::Filter;

/// Each scan reads ahead, so fewer of those run together.
const SCANS_AT_ONCE: usize = 2;

pub struct Plan {
    /// One for each search of a batch.
    roots: Vec<Arc<dyn ExecutionPlan>>,
    fetch: Option<Arc<Fetch>>,
    pub schema: SchemaRef,
    context: Arc<TaskContext>,
}

pub async fn plan(datasets: &DatasetSet, query: &Query) -> Result<Plan> {
    let model = match datasets.members.first() {
        Some(masked) => masked.dataset.clone(),
        None => Arc::new(empty_dataset(&datasets.schema).await?),
    };
    let filter = query.filter.as_ref().map(|filter| filter.bind(&datasets.schema)).transpose()?;
    let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(datasets.memory_bytes, 1.0);
    let runtime = runtime.with_disk_manager_builder(no_disk).build_arc()?;
    let context = Arc::new(TaskContext::default().with_runtime(runtime));
    let limit = query.limit.or(query.nearest.as_ref().map(|_| DEFAULT_NEIGHBOURS));
    let most = limit.map(|limit| size(limit.saturating_add(query.offset)));
    let window = (size(query.offset), limit.map(size));

    let is_search = query.nearest.is_some() || query.text.is_some();
    if !is_search && query.order.is_empty() {
        let rows = scan_all(datasets, &model, query, filter, most).await?;
        let schema = rows.schema.clone();
        let root = Arc::new(GlobalLimitExec::new(leaf(rows)?, window.0, window.1));
        return Ok(Plan { roots: vec![root], fetch: None, schema, context });
    }
    if is_search && !query.order.is_empty() {
        return Err(Error::Unsupported(
            "a search across partitions is ordered by its rank; leave order_by out".into(),
        ));
    }
    let (before, after) =
        if query.prefilter || !is_search { (filter, None) } else { (None, filter) };
    let by = |descending| vec![SortOptions { descending, nulls_first: false }];
    let (mut roots, mut rank) = (Vec::new(), None);
    if query.nearest.is_some() {
        rank = Some(DISTANCE);
        for search in Search::each(datasets, &model, query, most.unwrap_or(usize::MAX)).await? {
            let (search, before) = (Arc::new(search), before.clone());
            let hits = datasets.each(move |at, masked| {
                let (search, before) = (search.clone(), before.clone());
                async move { hits(&search.run(at, &masked, before.as_ref()).await?) }
            });
            roots.push(sorted(
                Rows { schema: hit_schema(), batches: hits.boxed() },
                by(false),
                most,
            )?);
        }
    } else if let Some(asked) = &query.text {
        rank = Some(SCORE);
        let search = text::Search::new(datasets, &model, asked, before, query.fast_search).await?;
        let found = stream::once(async move { hits(&search.run(most).await?) });
        roots.push(sorted(Rows { schema: hit_schema(), batches: found.boxed() }, by(true), most)?);
    } else {
        let order = query
            .order
            .iter()
            .map(|it| SortOptions { descending: !it.ascending, nulls_first: it.nulls_first });
        roots.push(sorted(
            sort_keys(datasets, &model, query, before, most).await?,
            order.collect(),
            most,
        )?);
    }
    let fetch =
        Fetch::new(datasets.members.clone(), &model, query, rank, roots.len() > 1, after, window);
    let fetch = Arc::new(fetch.await?);
    Ok(Plan { roots, schema: fetch.schema.clone(), fetch: Some(fetch), context })
}

async fn scan_all(
    datasets: &DatasetSet,
    model: &Dataset,
    query: &Query,
    filter: Option<Expr>,
    most: Option<usize>,
) -> Result<Rows> {
    let query = Query { limit: most.map(|most| most as u64), offset: 0, ..query.clone() };
    let schema = query.schema(model).await?;
    let (query, filter, shape) = (Arc::new(query), Arc::new(filter), schema.clone());
    let scans = each(&datasets.members, SCANS_AT_ONCE, move |_, masked| {
        let (query, filter, shape) = (query.clone(), filter.clone(), shape.clone());
        async move {
            let batches = scan_one(&masked, &query, (*filter).as_ref()).await?;
            Ok(batches.map(move |batch| public_ids(&batch?, &shape, &masked)))
        }
    });
    Ok(Rows { schema, batches: scans.try_flatten().boxed() })
}

/// Hits that have the columns to sort by in place of a rank.
async fn sort_keys(
    datasets: &DatasetSet,
    model: &Dataset,
    query: &Query,
    filter: Option<Expr>,
    most: Option<usize>,
) -> Result<Rows> {
    let key = |(at, order): (usize, &lance::dataset::scanner::ColumnOrdering)| {
        (format!("key{at}"), Filter::trusted(escape_field_path_for_project(&order.column_name)))
    };
    let keys: Vec<_> = query.order.iter().enumerate().map(key).collect();
    let names: Vec<_> = keys.iter().map(|(name, _)| name.clone()).collect();
    let query = Query {
        projection: Projection::Aliases(keys),
        limit: most.map(|most| most as u64),
        offset: 0,
        with_row_id: true,
        ..query.clone()
    };
    let read = query.schema(model).await?;
    let fields =
        names.iter().map(|name| Ok(read.field_with_name(name)?.clone().with_nullable(true)));
    let schema = schema_of_hits(fields.collect::<Result<_>>()?);
    let shared = Arc::new((query, filter, names, schema.clone()));
    let scans = each(&datasets.members, SCANS_AT_ONCE, move |at, masked| {
        let shared = shared.clone();
        async move {
            let batches = scan_one(&masked, &shared.0, shared.1.as_ref()).await?;
            Ok(batches.map(move |batch| {
                let (batch, (.., names, schema)) = (batch?, &*shared);
                let keys = names.iter().map(|name| column(&batch, name).cloned());
                let mut columns = keys.collect::<Result<Vec<_>>>()?;
                columns.push(Arc::new(UInt64Array::from_value(at as u64, batch.num_rows())));
                columns.push(column(&batch, ROW_ID)?.clone());
                Ok(RecordBatch::try_new(schema.clone(), columns)?)
            }))
        }
    });
    Ok(Rows { schema, batches: scans.try_flatten().boxed() })
}

/// Runs a query whose filter is `filter`. Under a mask, Lance is given the rows that passed both.
async fn scan_one(
    masked: &MaskedDataset,
    query: &Query,
    filter: Option<&Expr>,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    if masked.mask.is_none() {
        return Ok(query.run(&masked.dataset).await?.batches);
    }
    let allowed: Option<RowAddrTreeMap> = masked.allowed(filter).await?;
    Ok(Query { filter: None, ..query.clone() }.run_among(&masked.dataset, allowed).await?.batches)
}

impl Plan {
    pub fn run(&self) -> Result<Rows> {
        let mut results = Vec::new();
        for (number, root) in self.roots.iter().enumerate() {
            let batches =
                execute_stream(root.clone(), self.context.clone())?.map_err(over_budget).boxed();
            results.push(match &self.fetch {
                Some(fetch) => fetch.clone().rows(number, batches),
                None => batches,
            });
        }
        Ok(Rows { schema: self.schema.clone(), batches: stream::iter(results).flatten().boxed() })
    }

    /// The plans inside each dataset are left out, since they would show other tenants' sizes.
    pub fn show(&self, verbose: bool) -> String {
        let fetch =
            self.fetch.iter().map(|_| "Fetch: the columns of the rows that win\n".to_owned());
        let show = |root: &Arc<dyn ExecutionPlan>| {
            DisplayableExecutionPlan::with_metrics(root.as_ref()).indent(verbose).to_string()
        };
        fetch.chain(self.roots.iter().map(show)).collect()
    }
}

fn over_budget(error: DataFusionError) -> Error {
    match error.find_root() {
        DataFusionError::ResourcesExhausted(_) => Error::invalid(
            "the query needs more memory than --max-query-memory allows; give it a smaller k",
        ),
        _ => error.into(),
    }
}

fn size(count: u64) -> usize {
    usize::try_from(count).unwrap_or(usize::MAX)
}

/// Hits end with the dataset's position and the row's id, which also settle ties.
fn schema_of_hits(mut keys: Vec<Field>) -> SchemaRef {
    keys.extend(["partition", ROW_ID].map(|name| Field::new(name, DataType::UInt64, true)));
    Arc::new(Schema::new(keys))
}

fn hit_schema() -> SchemaRef {
    schema_of_hits(vec![Field::new("rank", DataType::Float32, true)])
}

fn hits(found: &[Hit]) -> Result<RecordBatch> {
    let columns: Vec<ArrayRef> = vec![
        Arc::new(Float32Array::from_iter_values(found.iter().map(|hit| hit.2))),
        Arc::new(UInt64Array::from_iter_values(found.iter().map(|hit| hit.0 as u64))),
        Arc::new(UInt64Array::from_iter_values(found.iter().map(|hit| hit.1))),
    ];
    Ok(RecordBatch::try_new(hit_schema(), columns)?)
}

fn sorted(
    hits: Rows,
    order: Vec<SortOptions>,
    most: Option<usize>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let options = order.into_iter().chain(std::iter::repeat(SortOptions::default()));
    let keys =
        hits.schema.fields().iter().enumerate().zip(options).map(|((at, field), options)| {
            PhysicalSortExpr::new(Arc::new(Column::new(field.name(), at)), options)
        });
    let keys = LexOrdering::new(keys).ok_or_else(|| Error::internal("a sort by nothing"))?;
    // DataFusion allocates by the size of a top-k, and takes none of 0.
    let most = most.filter(|most| (1..=1 << 16).contains(most));
    Ok(Arc::new(SortExec::new(keys, leaf(hits)?).with_fetch(most)))
}

fn leaf(rows: Rows) -> Result<Arc<dyn ExecutionPlan>> {
    let schema = rows.schema.clone();
    let once = Arc::new(Once { schema: rows.schema, batches: Mutex::new(Some(rows.batches)) });
    Ok(Arc::new(StreamingTableExec::try_new(schema, vec![once], None, [], false, None)?))
}

struct Once {
    schema: SchemaRef,
    batches: Mutex<Option<BoxStream<'static, Result<RecordBatch>>>>,
}

impl PartitionStream for Once {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let batches = stream::iter(self.batches.lock().take()).flatten();
        let batches = batches.map_err(|error| DataFusionError::External(Box::new(error)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches))
    }
}

impl std::fmt::Debug for Once {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Partitions")
    }
}
