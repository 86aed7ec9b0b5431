//! Reads records: `get` by id, `list` in order, `search` by vector, and `retrieve` by text and
//! vector together.
//!
//! All four apply the same filters, and hide the records that `lifecycle` says are hidden.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Float32Type;
use datafusion::logical_expr::{Expr, ident, lit};
use futures::{StreamExt, TryStreamExt, stream};
use lance::dataset::scanner::ColumnOrdering;
use lance_index::scalar::FullTextSearchQuery;
use lance_linalg::distance::DistanceType;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::lifecycle::Include;
use super::record::{CREATED_AT, EMBEDDING, EXTERNAL_ID, ID, Record, RecordText, TEXT};
use super::table::RecordTable;
use super::{filters, json};
use crate::catalog::{Target, read_with_restarts};
use crate::data;
use crate::dataset::{self, CachedRows, size_of_rows, u64_column};
use crate::error::{Error, Result};
use crate::limits::within;
use crate::page::{bad_token, decode_token, encode_token};
use crate::partition::METRIC;
use crate::query::{self, DISTANCE, DatasetSet, Nearest, Projection, Query, SCORE};
use crate::sql::Filter;

const ROW_ID: &str = "_rowid";
const MAX_RESULTS: u32 = 1000;
/// The constant of reciprocal rank fusion.
const RRF_K: f64 = 60.0;
/// The minimum number of results taken from each of the text and vector searches before fusion.
const MIN_CANDIDATES: u64 = 50;
/// With this and `REFINE_FACTOR`, the template's vector index has a recall above 95%.
const MIN_NPROBES: usize = 24;
const REFINE_FACTOR: u32 = 3;

/// Declares the request of a read: its own fields, and those that all reads have.
macro_rules! read_request {
    ($name:ident -> $reply:ty { $($own:tt)* }) => {
        #[derive(Debug, Default, Deserialize, ToSchema)]
        #[schema(as = context::$name)]
        pub struct $name {
            $($own)*
            /// Conditions that must all hold, by column or metadata key.
            /// Each is a value, or an object with in, gt, gte, lt, lte or contains.
            /// Example: `{"session_id": "s1", "tags": {"contains": "billing"}}`.
            #[schema(value_type = Option<Object>)]
            pub filters: Option<Record>,
            pub include_expired: Option<bool>,
            /// Also shows retired and superseded records, and tombstones.
            pub include_retired: Option<bool>,
            /// Whether records come with their embedding vectors.
            pub include_embedding: Option<bool>,
        }

        impl $name {
            pub async fn run(self, target: Target) -> Result<$reply> {
                read_with_restarts(&target, |target| self.read(target)).await
            }

            fn options(&self) -> ReadOptions<'_> {
                let expired = self.include_expired == Some(true);
                let retired = self.include_retired == Some(true);
                let include_embedding = self.include_embedding != Some(false);
                let include = Include { expired, retired };
                ReadOptions { filters: self.filters.as_ref(), include, include_embedding }
            }
        }
    };
}

read_request!(Get -> Option<RecordText> { pub id: Option<String>, pub external_id: Option<String>, });
read_request!(List -> Listed {
    /// The maximum number of records to return.
    #[schema(minimum = 1, maximum = 1000, default = 100)]
    pub limit: Option<u32>,
    /// The `page_token` from the previous page.
    pub page_token: Option<String>,
});
read_request!(Search -> Vec<Hit> {
    pub query: Vec<f32>,
    /// The maximum number of records to return.
    #[schema(minimum = 1, maximum = 1000, default = 10)]
    pub limit: Option<u32>,
});
read_request!(Retrieve -> Vec<Ranked> {
    /// What to look for, in plain words. If the server has an embedding model and no vector is
    /// given, the text is also searched by its embedding.
    pub text: Option<String>,
    pub vector: Option<Vec<f32>>,
    /// The maximum number of records to return.
    #[schema(minimum = 1, maximum = 1000, default = 10)]
    pub limit: Option<u32>,
});

#[derive(Serialize, ToSchema)]
pub struct Listed {
    #[schema(value_type = Vec<Object>)]
    pub records: Vec<RecordText>,
    pub page_token: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Hit {
    #[schema(value_type = Object)]
    pub record: RecordText,
    pub distance: f64,
}

#[derive(Serialize, ToSchema)]
pub struct Ranked {
    #[schema(value_type = Object)]
    pub record: RecordText,
    pub score: f64,
    /// `text`, `vector` or both.
    pub matched_channels: Vec<&'static str>,
}

struct ReadOptions<'a> {
    filters: Option<&'a Record>,
    include: Include,
    include_embedding: bool,
}

/// The partitions, each opened at one version, and their rows if those are few enough to cache.
struct Partitions {
    datasets: DatasetSet,
    cached: Option<Vec<CachedRows>>,
}

fn check_limit(given: Option<u32>, default: u32) -> Result<u64> {
    let limit = Some(given.unwrap_or(default)).filter(|it| (1..=MAX_RESULTS).contains(it));
    limit
        .map(u64::from)
        .ok_or_else(|| Error::invalid(format!("limit must be from 1 to {MAX_RESULTS}")))
}

impl RecordTable {
    /// The partitions to read, and the base query for their visible records.
    async fn prepare_read(
        &self,
        options: ReadOptions<'_>,
        extra_filter: Option<Expr>,
    ) -> Result<(Partitions, Query)> {
        let schema = &self.layout.arrow_schema;
        let filter =
            options.filters.map(|given| filters::parse(given, schema)).transpose()?.flatten();
        // Prune partitions only by conditions on the owner. Any other condition could skip the
        // partition that holds a record's successor, and the superseded record would show.
        let owner = self.owner_columns();
        let tests_only_owner =
            |predicate: &&Expr| predicate.column_refs().iter().all(|it| owner.contains(&it.name));
        let owner_filters = filter
            .iter()
            .flat_map(datafusion::logical_expr::utils::split_conjunction)
            .filter(tests_only_owner);
        let opened = data::open_for_reading(
            &self.target,
            None,
            owner_filters.cloned().reduce(Expr::and).map(Filter::of).as_ref(),
        )
        .await?;
        let datasets = opened.rows;
        let cached = CachedRows::load(&datasets.members).await?;
        let in_memory = cached.as_deref().unwrap_or_default();
        let visible = self.visibility_filter(&datasets.members, in_memory, options.include).await?;
        let columns = schema
            .fields()
            .iter()
            .map(|field| field.name())
            .filter(|it| options.include_embedding || *it != EMBEDDING);
        let query = Query {
            projection: Projection::Aliases(
                columns.map(|name| (name.clone(), Filter::column(name))).collect(),
            ),
            filter: [filter, visible, extra_filter]
                .into_iter()
                .flatten()
                .reduce(Expr::and)
                .map(Filter::of),
            prefilter: true,
            ..Query::default()
        };
        Ok((Partitions { datasets, cached }, query))
    }

    fn nearest(&self, vector: Vec<f32>) -> Result<Nearest> {
        if vector.len() != self.dimension || !vector.iter().all(|value| value.is_finite()) {
            return Err(Error::invalid(format!(
                "the vector must be {} finite numbers",
                self.dimension
            )));
        }
        let metric =
            self.layout.schema.metadata.get(METRIC).map(|name| dataset::distance_type(name));
        Ok(Nearest {
            column: Some(EMBEDDING.into()),
            vectors: vec![vector],
            distance_type: Some(metric.transpose()?.unwrap_or(DistanceType::L2)),
            minimum_nprobes: Some(MIN_NPROBES),
            refine_factor: Some(REFINE_FACTOR),
            ..Nearest::default()
        })
    }
}

impl Partitions {
    async fn rows(&self, query: &Query) -> Result<Vec<RecordBatch>> {
        let mut from_cache = None;
        if let Some(cached) = &self.cached {
            from_cache = query::run_cached(&self.datasets, cached, query).await?;
        }
        let mut batches = match from_cache {
            Some(batches) => stream::iter(batches).map(Ok).boxed(),
            None => Box::pin(query::plan(&self.datasets, query)).await?.run()?.batches,
        };
        let mut rows = Vec::new();
        let mut bytes = 0;
        while let Some(batch) = batches.try_next().await? {
            // As JSON, rows take several times their size in Arrow.
            bytes += size_of_rows(&batch) * 8;
            let limit = self.datasets.memory_bytes;
            within("bytes in the records asked for", bytes, limit, "--max-query-memory")?;
            rows.push(batch);
        }
        Ok(rows)
    }
}

/// Each row of some batches, as its batch and its position there.
fn each_row(batches: &[RecordBatch]) -> impl Iterator<Item = (&RecordBatch, usize)> {
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)))
}

impl Get {
    /// The newest record with this id.
    async fn read(&self, target: Target) -> Result<Option<RecordText>> {
        let predicate = match (&self.id, &self.external_id) {
            (Some(id), None) => ident(ID).eq(lit(id)),
            (None, Some(id)) => ident(EXTERNAL_ID).eq(lit(id)),
            _ => return Err(Error::invalid("give exactly one of id and external_id")),
        };
        let (partitions, query) =
            RecordTable::new(target)?.prepare_read(self.options(), Some(predicate)).await?;
        let order = vec![ColumnOrdering::desc_nulls_last(CREATED_AT.into())];
        let found = partitions.rows(&Query { order, limit: Some(1), ..query }).await?;
        each_row(&found).next().map(|(batch, row)| json::record(batch, row, &[])).transpose()
    }
}

impl List {
    /// Lists oldest first. A page token holds the last record's sort key, so writes do not shift
    /// pages.
    async fn read(&self, target: Target) -> Result<Listed> {
        let table = RecordTable::new(target)?;
        let limit = check_limit(self.limit, 100)?;
        let names: Vec<_> =
            std::iter::once(CREATED_AT.to_owned()).chain(table.with_owner(ID)).collect();
        let token = self.page_token.as_deref().filter(|token| !token.is_empty());
        let after = token
            .map(|token| after_token(&table, &names, token).ok_or_else(bad_token))
            .transpose()?;
        let (partitions, query) = table.prepare_read(self.options(), after).await?;
        let order =
            names.iter().map(|name| ColumnOrdering::asc_nulls_first(name.clone())).collect();
        let found = partitions.rows(&Query { order, limit: Some(limit + 1), ..query }).await?;
        let mut rows: Vec<_> = each_row(&found).collect();
        let has_more = rows.len() as u64 > limit && rows.pop().is_some();
        let last = rows.last().filter(|_| has_more);
        let sort_key = last.map(|(batch, row)| json::values(batch, *row, &names)).transpose()?;
        let records = rows.into_iter().map(|(batch, row)| json::record(batch, row, &[]));
        Ok(Listed {
            records: records.collect::<Result<_>>()?,
            page_token: sort_key.as_deref().map(encode_token),
        })
    }
}

/// The predicate for the records that sort after a page token, or `None` if the token is invalid.
fn after_token(table: &RecordTable, names: &[String], token: &str) -> Option<Expr> {
    let sort_key: Vec<Value> = serde_json::from_str(&decode_token(token)?).ok()?;
    (sort_key.len() == names.len()).then_some(())?;
    names.iter().zip(&sort_key).rev().try_fold(lit(false), |later, (name, value)| {
        let column = ident(name);
        if value.is_null() {
            return Some(column.is_not_null().or(later));
        }
        let value =
            filters::literal(table.layout.arrow_schema.field_with_name(name).ok()?, value).ok()?;
        Some(column.clone().gt(value.clone()).or(column.eq(value).and(later)))
    })
}

impl Search {
    async fn read(&self, target: Target) -> Result<Vec<Hit>> {
        let table = RecordTable::new(target)?;
        let nearest = table.nearest(self.query.clone())?;
        let limit = Some(check_limit(self.limit, 10)?);
        let is_squared = nearest.distance_type == Some(DistanceType::L2);
        let (partitions, query) = table.prepare_read(self.options(), None).await?;
        let hit = |(batch, row)| {
            let distance = distance_at(batch, row).unwrap_or(f64::MAX);
            let distance = if is_squared { distance.max(0.0).sqrt() } else { distance };
            Ok(Hit { record: json::record(batch, row, &[DISTANCE])?, distance })
        };
        let found = partitions.rows(&Query { nearest: Some(nearest), limit, ..query }).await?;
        each_row(&found).map(hit).collect()
    }
}

/// Widens by way of the shortest decimal form, so that 0.1 does not become 0.10000000149011612.
fn distance_at(batch: &RecordBatch, row: usize) -> Option<f64> {
    let distances = batch.column_by_name(DISTANCE)?.as_primitive_opt::<Float32Type>()?;
    distances.values().get(row).filter(|it| it.is_finite())?.to_string().parse().ok()
}

impl Retrieve {
    async fn read(&self, target: Target) -> Result<Vec<Ranked>> {
        let table = RecordTable::new(target)?;
        let limit = check_limit(self.limit, 10)?;
        if self.text.is_none() && self.vector.is_none() {
            return Err(Error::invalid("give text, vector or both"));
        }
        let nearest = self.vector.clone().map(|vector| table.nearest(vector)).transpose()?;
        let text = self
            .text
            .clone()
            .map(|text| FullTextSearchQuery::new(text).with_column(TEXT.into()))
            .transpose()?;
        let (partitions, query) = table.prepare_read(self.options(), None).await?;
        let query =
            Query { limit: Some(MIN_CANDIDATES.max(limit * 2)), with_row_id: true, ..query };
        let channel = async |query: Query| match query {
            Query { text: None, nearest: None, .. } => Ok(Vec::new()),
            query => partitions.rows(&query).await,
        };
        let (by_text, by_vector) = futures::future::try_join(
            channel(Query { text, ..query.clone() }),
            channel(Query { nearest, ..query }),
        )
        .await?;

        fuse([("text", &by_text), ("vector", &by_vector)], limit)
    }
}

/// The best records of some rankings by reciprocal rank fusion. Only those are converted to JSON.
fn fuse(rankings: [(&'static str, &[RecordBatch]); 2], limit: u64) -> Result<Vec<Ranked>> {
    let mut fused = Vec::new();
    let mut positions = HashMap::new();
    for (name, ranking) in rankings {
        let mut ranks = 1_u32..;
        for batch in ranking {
            let ids = u64_column(batch, ROW_ID)?.iter().enumerate();
            for ((row, id), rank) in ids.zip(&mut ranks) {
                let position = *positions.entry(id).or_insert(fused.len());
                if position == fused.len() {
                    fused.push((0.0, Vec::new(), (batch, row)));
                }
                if let Some((score, channels, _)) = fused.get_mut(position) {
                    *score += 1.0 / (RRF_K + f64::from(rank));
                    channels.push(name);
                }
            }
        }
    }
    fused.sort_by(|a, b| f64::total_cmp(&b.0, &a.0));
    fused.truncate(limit.try_into().unwrap_or(usize::MAX));
    let ranked = |(score, matched_channels, (batch, row))| {
        let record = json::record(batch, row, &[SCORE, DISTANCE, ROW_ID])?;
        Ok(Ranked { record, score, matched_channels })
    };
    fused.into_iter().map(ranked).collect()
}
