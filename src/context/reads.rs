//! Finding records: by id, in order, by vector, and by text and vector together.

use std::collections::HashMap;

use datafusion::logical_expr::{Expr, ident, lit};
use futures::TryStreamExt;
use lance::dataset::scanner::ColumnOrdering;
use lance_index::scalar::FullTextSearchQuery;
use lance_linalg::distance::DistanceType;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::lifecycle::Shown;
use super::{CREATED_AT, Contexts, EMBEDDING, EXTERNAL_ID, ID, Record, Store, TEXT, filters, json};
use crate::catalog::Target;
use crate::data::{self, OpenTarget};
use crate::dataset::{self, size_of_batch};
use crate::error::{Error, Result};
use crate::limits::within;
use crate::page::{bad_token, key_in, token_for};
use crate::partition::METRIC;
use crate::query::{self, DISTANCE, Nearest, Projection, Query, SCORE};
use crate::sql::Filter;

const ROW_ID: &str = "_rowid";
const MAX_RESULTS: u32 = 1000;
/// The constant of reciprocal rank fusion.
const FUSION_K: f64 = 60.0;
/// How deep each channel's ranking is read, at least.
const CANDIDATES: u64 = 50;
/// With these, the template's index finds over 95% of the true neighbours.
const PROBES: usize = 24;
const REFINEMENT: u32 = 3;

/// Declares the request of a read: its own fields, and those that all reads have.
macro_rules! read_request {
    ($name:ident { $($own:tt)* }) => {
        #[derive(Debug, Default, Deserialize, ToSchema)]
        #[schema(as = context::$name)]
        pub struct $name {
            $($own)*
            /// Tests of columns and of keys in `metadata`, such as `{"role": "user", "tags": {"contains": "billing"}}`.
            #[schema(value_type = Option<Object>)]
            pub filters: Option<Record>,
            pub include_expired: Option<bool>,
            /// Also shows retired and superseded records, and tombstones.
            pub include_retired: Option<bool>,
            /// With false, records come without their vectors.
            pub include_embedding: Option<bool>,
        }

        impl $name {
            fn view(&self) -> NamespaceView<'_> {
                let (expired, retired) = (self.include_expired == Some(true), self.include_retired == Some(true));
                let has_embedding = self.include_embedding != Some(false);
                NamespaceView { filters: self.filters.as_ref(), shown: Shown { expired, retired }, has_embedding }
            }
        }
    };
}

read_request!(Get { pub id: Option<String>, pub external_id: Option<String>, });
read_request!(List {
    /// From 1 to 1,000; by default 100.
    pub limit: Option<u32>,
    pub page_token: Option<String>,
});
read_request!(Search {
    pub query: Vec<f32>,
    /// From 1 to 1,000; by default 10.
    pub limit: Option<u32>,
});
read_request!(Retrieve {
    /// Searched by its words, and also by its embedding if there is no `vector` and the server makes those.
    pub text: Option<String>,
    pub vector: Option<Vec<f32>>,
    /// From 1 to 1,000; by default 10.
    pub limit: Option<u32>,
});

#[derive(Serialize, ToSchema)]
pub struct Listed {
    #[schema(value_type = Vec<Object>)]
    pub records: Vec<Record>,
    pub page_token: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Hit {
    #[schema(value_type = Object)]
    pub record: Record,
    pub distance: f64,
}

#[derive(Serialize, ToSchema)]
pub struct Ranked {
    #[schema(value_type = Object)]
    pub record: Record,
    pub score: f64,
    /// `text`, `vector` or both.
    pub matched_channels: Vec<&'static str>,
}

struct NamespaceView<'a> {
    filters: Option<&'a Record>,
    shown: Shown,
    has_embedding: bool,
}

/// The partitions at one moment, and the query for the records in them that a read may give.
struct Opened {
    reading: OpenTarget,
    query: Query,
}

fn limit(given: Option<u32>, default: u32) -> Result<u64> {
    let limit = Some(given.unwrap_or(default)).filter(|it| (1..=MAX_RESULTS).contains(it));
    limit
        .map(u64::from)
        .ok_or_else(|| Error::invalid(format!("limit must be from 1 to {MAX_RESULTS}")))
}

impl Store {
    async fn open(&self, view: NamespaceView<'_>, also: Option<Expr>) -> Result<Opened> {
        let schema = &self.layout.arrow_schema;
        let asked = view.filters.map(|given| filters::parse(given, schema)).transpose()?.flatten();
        // A record's successor has the same owner, so only a test of the owner can rule out both.
        let owner = self.owner_columns();
        let is_of_owner =
            |test: &&Expr| test.column_refs().iter().all(|it| owner.contains(&it.name));
        let of_owner = asked
            .iter()
            .flat_map(datafusion::logical_expr::utils::split_conjunction)
            .filter(is_of_owner);
        let reading = data::open_for_reading(
            &self.target,
            None,
            of_owner.cloned().reduce(Expr::and).map(Filter::of).as_ref(),
        )
        .await?;
        let visible = self.visible(&reading.rows.members, view.shown).await?;
        let columns = schema
            .fields()
            .iter()
            .map(|field| field.name())
            .filter(|it| view.has_embedding || *it != EMBEDDING);
        let query = Query {
            projection: Projection::Aliases(
                columns.map(|name| (name.clone(), Filter::column(name))).collect(),
            ),
            filter: [asked, visible, also].into_iter().flatten().reduce(Expr::and).map(Filter::of),
            prefilter: true,
            ..Query::default()
        };
        Ok(Opened { reading, query })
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
            minimum_nprobes: Some(PROBES),
            refine_factor: Some(REFINEMENT),
            ..Nearest::default()
        })
    }
}

pub(super) async fn records(reading: &OpenTarget, query: &Query) -> Result<Vec<Record>> {
    let mut batches = Box::pin(query::plan(&reading.rows, query)).await?.run()?.batches;
    let (mut records, mut bytes) = (Vec::new(), 0);
    while let Some(batch) = batches.try_next().await? {
        // As JSON values, rows take several times their size in Arrow.
        bytes += size_of_batch(&batch) * 8;
        within(
            "bytes in the records asked for",
            bytes,
            reading.rows.memory_bytes,
            "--max-query-memory",
        )?;
        records.extend(json::records(&batch)?);
    }
    Ok(records)
}

impl Get {
    /// The newest record with this id.
    pub async fn run(self, target: Target) -> Result<Option<Record>> {
        let test = match (&self.id, &self.external_id) {
            (Some(id), None) => ident(ID).eq(lit(id)),
            (None, Some(id)) => ident(EXTERNAL_ID).eq(lit(id)),
            _ => return Err(Error::invalid("give exactly one of id and external_id")),
        };
        let Opened { reading, query } = Store::of(target)?.open(self.view(), Some(test)).await?;
        let order = vec![ColumnOrdering::desc_nulls_last(CREATED_AT.into())];
        Ok(records(&reading, &Query { order, limit: Some(1), ..query }).await?.pop())
    }
}

impl List {
    /// Oldest first. A token is the place of the last record shown, which no write moves.
    pub async fn run(self, target: Target) -> Result<Listed> {
        let (store, limit) = (Store::of(target)?, limit(self.limit, 100)?);
        let names: Vec<_> =
            std::iter::once(CREATED_AT.to_owned()).chain(store.with_owner(ID)).collect();
        let token = self.page_token.as_deref().filter(|token| !token.is_empty());
        let after =
            token.map(|token| after(&store, &names, token).ok_or_else(bad_token)).transpose()?;
        let Opened { reading, query } = store.open(self.view(), after).await?;
        let order =
            names.iter().map(|name| ColumnOrdering::asc_nulls_first(name.clone())).collect();
        let mut records =
            records(&reading, &Query { order, limit: Some(limit + 1), ..query }).await?;
        let has_more = records.len() as u64 > limit && records.pop().is_some();
        let place = |last: &Record| {
            names.iter().map(|name| last.get(name).cloned().unwrap_or_default()).collect::<Value>()
        };
        let page_token =
            records.last().filter(|_| has_more).map(|last| token_for(&place(last).to_string()));
        Ok(Listed { records, page_token })
    }
}

/// The test for the records that sort after the place in a token.
fn after(store: &Store, names: &[String], token: &str) -> Option<Expr> {
    let place: Vec<Value> = serde_json::from_str(&key_in(token)?).ok()?;
    (place.len() == names.len()).then_some(())?;
    names.iter().zip(&place).rev().try_fold(lit(false), |later, (name, value)| {
        let column = ident(name);
        if value.is_null() {
            return Some(column.is_not_null().or(later));
        }
        let value =
            filters::literal(store.layout.arrow_schema.field_with_name(name).ok()?, value).ok()?;
        Some(column.clone().gt(value.clone()).or(column.eq(value).and(later)))
    })
}

impl Search {
    pub async fn run(self, target: Target) -> Result<Vec<Hit>> {
        let store = Store::of(target)?;
        let (nearest, limit) = (store.nearest(self.query.clone())?, Some(limit(self.limit, 10)?));
        let is_squared = nearest.distance_type == Some(DistanceType::L2);
        let Opened { reading, query } = store.open(self.view(), None).await?;
        let hit = |mut record: Record| {
            let distance = record.remove(DISTANCE).and_then(|it| it.as_f64()).unwrap_or(f64::MAX);
            Hit { record, distance: if is_squared { distance.max(0.0).sqrt() } else { distance } }
        };
        Ok(records(&reading, &Query { nearest: Some(nearest), limit, ..query })
            .await?
            .into_iter()
            .map(hit)
            .collect())
    }
}

impl Contexts {
    /// Gives the request a vector for its text, if it has none and the server makes them.
    pub async fn embed_query(&self, target: &Target, asked: &mut Retrieve) -> Result<()> {
        asked.text.take_if(|text| text.trim().is_empty());
        if let (Some(embedder), Some(text), None) = (&self.embedder, &asked.text, &asked.vector) {
            asked.vector =
                embedder.embed(&[text], Store::of(target.clone())?.dimension).await?.pop();
        }
        Ok(())
    }
}

impl Retrieve {
    pub async fn run(self, target: Target) -> Result<Vec<Ranked>> {
        let (store, limit) = (Store::of(target)?, limit(self.limit, 10)?);
        if self.text.is_none() && self.vector.is_none() {
            return Err(Error::invalid("give text, vector or both"));
        }
        let nearest = self.vector.clone().map(|vector| store.nearest(vector)).transpose()?;
        let text = self
            .text
            .clone()
            .map(|text| FullTextSearchQuery::new(text).with_column(TEXT.into()))
            .transpose()?;
        let Opened { reading, query } = store.open(self.view(), None).await?;
        let query = Query { limit: Some(CANDIDATES.max(limit * 2)), with_row_id: true, ..query };
        let channel = async |query: Query| match query {
            Query { text: None, nearest: None, .. } => Ok(Vec::new()),
            query => records(&reading, &query).await,
        };
        let (by_text, by_vector) = futures::future::try_join(
            channel(Query { text, ..query.clone() }),
            channel(Query { nearest, ..query }),
        )
        .await?;

        let (mut fused, mut places): (Vec<Ranked>, _) = (Vec::new(), HashMap::new());
        for (name, ranking) in [("text", by_text), ("vector", by_vector)] {
            for (mut record, rank) in ranking.into_iter().zip(1_u32..) {
                let place = *places
                    .entry(record.remove(ROW_ID).and_then(|id| id.as_u64()))
                    .or_insert(fused.len());
                if place == fused.len() {
                    record.retain(|column, _| column != SCORE && column != DISTANCE);
                    fused.push(Ranked { record, score: 0.0, matched_channels: Vec::new() });
                }
                if let Some(found) = fused.get_mut(place) {
                    found.score += 1.0 / (FUSION_K + f64::from(rank));
                    found.matched_channels.push(name);
                }
            }
        }
        fused.sort_by(|a, b| b.score.total_cmp(&a.score));
        fused.truncate(limit.try_into().unwrap_or(usize::MAX));
        Ok(fused)
    }
}
