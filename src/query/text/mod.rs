//! Full-text search over many datasets, scored as if they were one.
//!
//! BM25 depends on the whole corpus, so each term query runs in two rounds: the datasets' counts
//! are added up, and every dataset then scores its rows by those totals.

mod corpus;
mod terms;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::logical_expr::Expr;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::scanner::RowAddrMask;
use lance_index::scalar::inverted::query::{FtsQuery, FtsQueryNode, fill_fts_query_column};
use lance_index::scalar::{FullTextSearchQuery, InvertedIndexParams};

use self::corpus::{Corpus, index_of};
use self::terms::Terms;
use super::datasets::{DatasetSet, Hit, each};
use crate::dataset::{MaskedDataset, NewIndex, list_indexes, require_column};
use crate::error::{Error, Result};
use crate::runtime::MAX_CONCURRENCY;

/// About what one hit takes while the parts of a query are combined.
const BYTES_PER_HIT: usize = 64;

type Scores = HashMap<(usize, u64), f32>;

pub struct Search {
    members: Arc<[MaskedDataset]>,
    query: FtsQuery,
    /// For each column that the query names: its path, and how its text is split.
    columns: HashMap<String, (String, InvertedIndexParams)>,
    filter: Option<Expr>,
    indexed_only: bool,
    most_hits: usize,
}

impl Search {
    pub async fn new(
        whole: &DatasetSet,
        model: &Dataset,
        asked: &FullTextSearchQuery,
        filter: Option<Expr>,
        indexed_only: bool,
    ) -> Result<Self> {
        let mut query = asked.query.clone();
        if query.is_missing_column() {
            let columns = indexed_columns(whole).await?;
            query = fill_fts_query_column(&query, &columns, false).map_err(Error::blame_request)?;
        }
        let mut columns = HashMap::new();
        for name in query.columns() {
            let path = model.schema().field_path(require_column(model.schema(), &name)?.id)?;
            let params = tokenizer_for(whole, &path).await?;
            columns.insert(name, (path, params));
        }
        let (members, most_hits) = (whole.members.clone(), whole.memory_bytes / BYTES_PER_HIT);
        Ok(Self { members, query, columns, filter, indexed_only, most_hits })
    }

    /// At least the best `most` hits, in no order.
    pub async fn run(&self, most: Option<usize>) -> Result<Vec<Hit>> {
        let filter = self.filter.clone();
        let allowed = each(&self.members, MAX_CONCURRENCY, move |_, masked| {
            let filter = filter.clone();
            async move { Ok(masked.allowed(filter.as_ref()).await?.map(RowAddrMask::from_allowed)) }
        });
        let allowed: Arc<[_]> = allowed.try_collect::<Vec<_>>().await?.into();
        let scores = self.scores(&self.query, &allowed, most).await?;
        Ok(scores.into_iter().map(|((at, id), score)| (at, id, score)).collect())
    }

    fn scores<'a>(
        &'a self,
        query: &'a FtsQuery,
        allowed: &'a Arc<[Option<RowAddrMask>]>,
        most: Option<usize>,
    ) -> BoxFuture<'a, Result<Scores>> {
        let all_of = |query| self.scores(query, allowed, None);
        async move {
            let mut scores = Scores::new();
            match query {
                FtsQuery::Match(words) => {
                    return self
                        .leaf(words.column.as_ref(), |it| Terms::any(words, it), allowed, most)
                        .await;
                }
                FtsQuery::Phrase(words) => {
                    return self
                        .leaf(words.column.as_ref(), |it| Terms::phrase(words, it), allowed, most)
                        .await;
                }
                FtsQuery::MultiMatch(many) => {
                    for words in &many.match_queries {
                        let found = self.leaf(
                            words.column.as_ref(),
                            |it| Terms::any(words, it),
                            allowed,
                            most,
                        );
                        for (row, score) in found.await? {
                            scores
                                .entry(row)
                                .and_modify(|best| *best = best.max(score))
                                .or_insert(score);
                        }
                    }
                }
                FtsQuery::Boost(boost) => {
                    scores = all_of(&boost.positive).await?;
                    for (row, penalty) in all_of(&boost.negative).await? {
                        scores
                            .entry(row)
                            .and_modify(|score| *score -= boost.negative_boost * penalty);
                    }
                }
                FtsQuery::Boolean(clauses) if clauses.must.len() + clauses.should.len() > 0 => {
                    for (position, clause) in clauses.must.iter().enumerate() {
                        let mut found = all_of(clause).await?;
                        found.retain(|row, score| {
                            scores.get(row).inspect(|more| *score += **more).is_some()
                                || position == 0
                        });
                        scores = found;
                    }
                    for clause in &clauses.should {
                        for (row, score) in all_of(clause).await? {
                            if clauses.must.is_empty() || scores.contains_key(&row) {
                                *scores.entry(row).or_default() += score;
                            }
                        }
                    }
                    for clause in &clauses.must_not {
                        let found = all_of(clause).await?;
                        scores.retain(|row, _| !found.contains_key(row));
                    }
                }
                FtsQuery::Boolean(_) => {
                    return Err(Error::invalid("a boolean query needs a must or a should"));
                }
                FtsQuery::CombinedFields(_) => {
                    return Err(Error::Unsupported(
                        "combined_fields works on one partition; use multi_match".into(),
                    ));
                }
            }
            Ok(scores)
        }
        .boxed()
    }

    async fn leaf(
        &self,
        column: Option<&String>,
        terms: impl FnOnce(&InvertedIndexParams) -> Result<Terms>,
        allowed: &Arc<[Option<RowAddrMask>]>,
        most: Option<usize>,
    ) -> Result<Scores> {
        let column = column.and_then(|name| self.columns.get(name));
        let (path, params) = column.ok_or_else(|| Error::invalid("the query names no column"))?;
        let shared = Arc::new((path.clone(), params.clone(), terms(params)?));
        let (input, indexed_only) = (shared.clone(), self.indexed_only);
        let corpora = each(&self.members, MAX_CONCURRENCY, move |_, masked| {
            let input = input.clone();
            async move { Corpus::read(&masked, &input.0, &input.1, &input.2, indexed_only).await }
        });
        let corpora: Vec<Corpus> = corpora.try_collect().await?;
        let weights = Arc::new(shared.2.weigh(&corpora).await?);

        let (corpora, allowed) = (Arc::new(corpora), allowed.clone());
        let mut found = std::pin::pin!(each(&self.members, MAX_CONCURRENCY, move |at, masked| {
            let (corpora, allowed, weights) = (corpora.clone(), allowed.clone(), weights.clone());
            async move {
                let corpus = corpora.get(at).ok_or_else(|| Error::internal("a lost corpus"))?;
                let hits =
                    corpus.score(&masked, &weights, allowed.get(at).cloned().flatten(), most);
                Ok(hits.await?.into_iter().map(move |(id, score)| ((at, id), score)))
            }
        }));
        let mut scores = Scores::new();
        while let Some(hits) = found.try_next().await? {
            scores.extend(hits);
            crate::limits::within(
                "matches to combine",
                scores.len(),
                self.most_hits,
                "--max-query-memory",
            )?;
        }
        Ok(scores)
    }
}

/// The columns that a query which names none searches.
async fn indexed_columns(whole: &DatasetSet) -> Result<Vec<String>> {
    let defined = whole.indexes.iter().filter(|index| index.text_params().is_some());
    let mut columns: Vec<_> = defined.map(|index| index.column.clone()).collect();
    for masked in whole.members.iter() {
        if columns.is_empty() {
            let indexes = list_indexes(&masked.dataset).await?.into_iter();
            let of_text = indexes.filter(|index| index.index_type.as_deref() == Some("Inverted"));
            columns.extend(of_text.flat_map(|index| index.columns));
        }
    }
    if columns.is_empty() {
        return Err(Error::invalid(
            "there is no full-text index; create one, or name the columns to search",
        ));
    }
    Ok(columns)
}

async fn tokenizer_for(whole: &DatasetSet, path: &str) -> Result<InvertedIndexParams> {
    let mut defined = whole.indexes.iter().filter(|index| index.column == path);
    if let Some(params) = defined.find_map(NewIndex::text_params) {
        return Ok(params);
    }
    for masked in whole.members.iter() {
        if let Some(segment) = index_of(&masked.dataset, path).await?.first() {
            return Ok(segment.params().clone());
        }
    }
    Ok(terms::verbatim())
}
