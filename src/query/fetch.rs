//! Turning sorted hits into rows.

use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int32Array, RecordBatch, UInt64Array};
use arrow::compute::{cast, filter_record_batch, interleave};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::logical_expr::Expr;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::ProjectionRequest;
use lance_core::ROW_ID;
use lance_core::datatypes::escape_field_path_for_project;

use super::scan::{Projection, Query};
use crate::dataset::{MaskedDataset, column, numbers, require_column};
use crate::error::{Error, Result};
use crate::runtime::MAX_CONCURRENCY;
use crate::sql::Filter;

pub const DISTANCE: &str = "_distance";
pub const SCORE: &str = "_score";
const QUERY_INDEX: &str = "query_index";
const ROWS_AT_ONCE: usize = 1024;

pub struct Fetch {
    members: Arc<[MaskedDataset]>,
    pub schema: SchemaRef,
    /// Where each column of `schema` comes from.
    origins: Vec<Origin>,
    /// The names and SQL of the columns that are read.
    stored: Vec<(String, String)>,
    /// A filter that runs on the winners.
    filter: Option<Expr>,
    /// How many of the rows that pass it are skipped, and how many then given.
    window: (usize, Option<usize>),
}

enum Origin {
    Stored,
    Rank,
    RowId,
    QueryIndex,
}

impl Fetch {
    pub async fn new(
        members: Arc<[MaskedDataset]>,
        model: &Dataset,
        query: &Query,
        rank: Option<&str>,
        is_batch: bool,
        filter: Option<Expr>,
        window: (usize, Option<usize>),
    ) -> Result<Self> {
        let mut wanted = expressions(&query.projection, model)?;
        let implied = rank.into_iter().chain(query.with_row_id.then_some(ROW_ID));
        for name in implied {
            if wanted.iter().all(|(given, _)| given != name) {
                wanted.push((name.into(), name.into()));
            }
        }
        let origin = |sql: &str| match sql.trim().trim_matches('`') {
            ROW_ID => Origin::RowId,
            name if Some(name) == rank => Origin::Rank,
            _ => Origin::Stored,
        };
        wanted.retain(|(name, _)| !is_batch || name != QUERY_INDEX);
        let mut stored = wanted.clone();
        stored.retain(|(_, sql)| matches!(origin(sql), Origin::Stored));
        let shape = if stored.is_empty() {
            Arc::new(Schema::empty())
        } else {
            let no_rows = model.take_rows(&[], ProjectionRequest::Sql(stored.clone()));
            no_rows.await.map_err(Error::blame_request)?.schema()
        };
        let first =
            is_batch.then(|| (Field::new(QUERY_INDEX, DataType::Int32, true), Origin::QueryIndex));
        let mut columns = Vec::from_iter(first);
        for (name, sql) in &wanted {
            columns.push(match origin(sql) {
                Origin::Stored => (shape.field_with_name(name)?.clone(), Origin::Stored),
                Origin::Rank => (Field::new(name, DataType::Float32, true), Origin::Rank),
                other => (Field::new(name, DataType::UInt64, true), other),
            });
        }
        let (fields, origins): (Vec<_>, _) = columns.into_iter().unzip();
        let schema = Arc::new(Schema::new_with_metadata(fields, model.schema().metadata.clone()));
        Ok(Self { members, schema, origins, stored, filter, window })
    }

    /// `number` is that of the search, in a batch of them.
    pub fn rows(
        self: Arc<Self>,
        number: usize,
        hits: BoxStream<'static, Result<RecordBatch>>,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let (mut skip, limit) = (self.window.0, self.window.1.unwrap_or(usize::MAX));
        let mut ranked = limit.saturating_add(skip);
        let pieces = hits.map_ok(move |hits| {
            let length = hits.num_rows().min(ranked);
            ranked -= length;
            let piece = move |start| Ok(hits.slice(start, ROWS_AT_ONCE.min(length - start)));
            stream::iter((0..length).step_by(ROWS_AT_ONCE).map(piece))
        });
        let this = self.clone();
        let passed = pieces.try_flatten().and_then(move |hits| this.clone().passing(hits));
        let shown = passed.map_ok(move |hits| {
            let skipped = skip.min(hits.num_rows());
            skip -= skipped;
            hits.slice(skipped, hits.num_rows() - skipped)
        });
        let shown = shown.try_filter(|hits| std::future::ready(hits.num_rows() > 0));
        shown.and_then(move |hits| self.clone().fetch(number, hits)).boxed()
    }

    /// Runs `work` on the ids of the hits in each dataset, and gives the results by dataset.
    async fn by_shard<T, F>(
        &self,
        hits: &RecordBatch,
        work: impl Fn(MaskedDataset, Vec<u64>) -> F,
    ) -> Result<BTreeMap<u64, T>>
    where
        F: Future<Output = Result<T>>,
    {
        let mut ids: BTreeMap<u64, Vec<u64>> = BTreeMap::new();
        for (at, id) in places(hits)? {
            ids.entry(at).or_default().push(id);
        }
        let mut tasks = Vec::new();
        for (at, ids) in ids {
            let task = work(self.masked(at)?.clone(), ids);
            tasks.push(async move { task.await.map(|result| (at, result)) });
        }
        stream::iter(tasks).buffer_unordered(MAX_CONCURRENCY).try_collect().await
    }

    fn masked(&self, at: u64) -> Result<&MaskedDataset> {
        let masked = usize::try_from(at).ok().and_then(|at| self.members.get(at));
        masked.ok_or_else(|| Error::internal("a hit in no dataset"))
    }

    async fn passing(self: Arc<Self>, hits: RecordBatch) -> Result<RecordBatch> {
        let Some(filter) = &self.filter else {
            return Ok(hits);
        };
        let passed = self.by_shard(&hits, |masked, ids| async move {
            let mut batches = masked.pick(masked.among(ids), Some(filter), |_| false).await?;
            let mut passed = HashSet::new();
            while let Some(batch) = batches.try_next().await? {
                passed.extend(numbers(&batch, ROW_ID)?.iter().copied());
            }
            Ok(passed)
        });
        let passed = passed.await?;
        let verdicts = places(&hits)?.map(|(at, id)| passed.get(&at).map(|ids| ids.contains(&id)));
        Ok(filter_record_batch(&hits, &verdicts.collect::<BooleanArray>())?)
    }

    async fn fetch(self: Arc<Self>, number: usize, hits: RecordBatch) -> Result<RecordBatch> {
        let stored = &self.stored;
        let taken = self.by_shard(&hits, |masked, ids| async move {
            if stored.is_empty() {
                return Ok(None);
            }
            let rows = masked.dataset.take_rows(&ids, ProjectionRequest::Sql(stored.clone()));
            Box::pin(rows).await.map(Some).map_err(Error::blame_request)
        });
        let taken = taken.await?;
        let mut next: BTreeMap<u64, (usize, usize)> =
            taken.keys().copied().zip((0..).map(|at| (at, 0))).collect();
        let mut picks = Vec::new();
        for (at, _) in places(&hits)? {
            let pick = next.entry(at).or_default();
            picks.push(*pick);
            pick.1 += 1;
        }
        let values = |(field, origin): (&Arc<Field>, &Origin)| -> Result<ArrayRef> {
            Ok(match origin {
                Origin::Rank => column(&hits, "rank")?.clone(),
                Origin::QueryIndex => Arc::new(Int32Array::from_value(
                    number.try_into().unwrap_or(i32::MAX),
                    picks.len(),
                )),
                Origin::RowId => {
                    let ids = places(&hits)?.map(|(at, id)| Ok(id ^ salt(self.masked(at)?)));
                    Arc::new(UInt64Array::from(ids.collect::<Result<Vec<_>>>()?))
                }
                Origin::Stored => {
                    // Together, the dictionaries of many datasets could outgrow their keys.
                    let plain = match field.data_type() {
                        DataType::Dictionary(_, values) => values,
                        other => other,
                    };
                    let pieces = taken
                        .values()
                        .flatten()
                        .map(|rows| Ok(cast(column(rows, field.name())?, plain)?));
                    let pieces = pieces.collect::<Result<Vec<_>>>()?;
                    let pieces: Vec<_> = pieces.iter().map(AsRef::as_ref).collect();
                    cast(&interleave(&pieces, &picks)?, field.data_type())?
                }
            })
        };
        let columns = self.schema.fields().iter().zip(&self.origins).map(values);
        Ok(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_>>()?)?)
    }
}

fn places(hits: &RecordBatch) -> Result<impl Iterator<Item = (u64, u64)>> {
    Ok(numbers(hits, "partition")?.iter().copied().zip(numbers(hits, ROW_ID)?.iter().copied()))
}

/// The name and SQL of each column that a projection asks for.
fn expressions(projection: &Projection, model: &Dataset) -> Result<Vec<(String, String)>> {
    let all = || {
        model
            .schema()
            .fields
            .iter()
            .map(|it| (it.name.clone(), Filter::column(&it.name).as_str().into()))
    };
    let mut wanted = Vec::new();
    match projection {
        Projection::All => wanted.extend(all()),
        Projection::Aliases(aliases) => {
            wanted.extend(aliases.iter().map(|(name, sql)| (name.clone(), sql.as_str().into())));
        }
        Projection::Columns(names) => {
            for name in names {
                if name == "*" {
                    wanted.extend(all());
                    continue;
                }
                if !name.starts_with('_') {
                    require_column(model.schema(), name)?;
                }
                wanted.push((name.clone(), escape_field_path_for_project(name)));
            }
        }
    }
    Ok(wanted)
}

/// Row ids start at 0 in every dataset, and LanceDB joins the halves of a hybrid search by them.
fn salt(masked: &MaskedDataset) -> u64 {
    let mut hasher = DefaultHasher::new();
    masked.dataset.uri().hash(&mut hasher);
    hasher.finish()
}

/// A dataset's batch in the schema of the whole, with row ids that no other dataset has.
pub fn public_ids(
    batch: &RecordBatch,
    schema: &SchemaRef,
    masked: &MaskedDataset,
) -> Result<RecordBatch> {
    let values = |field: &Arc<Field>| {
        let values = column(batch, field.name())?;
        let ids = values.as_primitive_opt::<UInt64Type>().filter(|_| field.name() == ROW_ID);
        let salt = salt(masked);
        Ok(ids.map_or(values.clone(), |ids| Arc::new(ids.unary::<_, UInt64Type>(|id| id ^ salt))))
    };
    Ok(RecordBatch::try_new(
        schema.clone(),
        schema.fields().iter().map(values).collect::<Result<_>>()?,
    )?)
}
