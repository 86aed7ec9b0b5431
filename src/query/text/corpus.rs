//! One dataset's share of a full-text search: its index, and the rows that must be read instead.
//!
//! Under a mask no index is used, since its counts would tell of the neighbours' rows.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use async_trait::async_trait;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::scanner::RowAddrMask;
use lance::index::DatasetIndexInternalExt;
use lance::index::prefilter::{DatasetPreFilter, FilterLoader};
use lance::index::scalar::load_segments;
use lance_core::ROW_ID;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::{DocumentGranularity, InvertedIndex, MemBM25Scorer};
use lance_table::format::IndexMetadata;

use super::terms::{Terms, Weights};
use crate::dataset::{MaskedDataset, TEXT_SETTINGS, column, numbers};
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Corpus {
    pub segments: Vec<Arc<InvertedIndex>>,
    described: Vec<IndexMetadata>,
    /// The rows outside the index that hold a word of the query.
    pub documents: Vec<Document>,
    /// Of all rows outside the index.
    rows: usize,
    words: u64,
}

pub struct Document {
    id: u64,
    pub length: u32,
    /// The positions of the words that the query wants.
    pub words: HashMap<String, Vec<u32>>,
}

pub async fn index_of(dataset: &Dataset, path: &str) -> Result<Vec<Arc<InvertedIndex>>> {
    Ok(open(dataset, path).await?.0)
}

async fn open(
    dataset: &Dataset,
    path: &str,
) -> Result<(Vec<Arc<InvertedIndex>>, Vec<IndexMetadata>)> {
    let described =
        load_segments(dataset, path, DocumentGranularity::Row).await?.unwrap_or_default();
    let mut segments = Vec::new();
    for segment in &described {
        let index = dataset.open_scalar_index(path, &segment.uuid, &NoOpMetricsCollector).await?;
        let index = index.as_any().downcast_ref::<InvertedIndex>().cloned();
        segments
            .push(Arc::new(index.ok_or_else(|| Error::internal("a text index of another kind"))?));
    }
    Ok((segments, described))
}

impl Corpus {
    pub async fn read(
        masked: &MaskedDataset,
        path: &str,
        splitting: &InvertedIndexParams,
        terms: &Terms,
        indexed_only: bool,
    ) -> Result<Self> {
        let (mut corpus, mut scan) = (Self::default(), masked.dataset.scan());
        let (segments, described) = open(&masked.dataset, path).await?;
        let serves = |index: &Arc<InvertedIndex>| {
            let has_positions =
                terms.params.phrase_slop.is_none() || index.params().has_positions();
            masked.mask.is_none() && has_positions && splits_alike(index.params(), splitting)
        };
        if let Some(first) = described.first().filter(|_| segments.iter().all(serves)) {
            let rest = masked.dataset.unindexed_fragments(&first.name).await?;
            (corpus.segments, corpus.described) = (segments, described);
            if rest.is_empty() || indexed_only {
                return Ok(corpus);
            }
            scan.with_fragments(rest);
        }
        let names = lance_core::datatypes::parse_field_path(path)?;
        let mut batches =
            masked.pick(scan, None, |name| names.first().is_some_and(|top| top == name)).await?;
        while let Some(batch) = batches.try_next().await? {
            let (names, splitting, terms) = (names.clone(), splitting.clone(), terms.clone());
            let add = move || {
                let texts = texts_at(&batch, &names)?;
                corpus.add(numbers(&batch, ROW_ID)?, &texts, &splitting, &terms).map(|()| corpus)
            };
            corpus = tokio::task::spawn_blocking(add).await??;
        }
        Ok(corpus)
    }

    fn add(
        &mut self,
        ids: &[u64],
        texts: &[String],
        splitting: &InvertedIndexParams,
        terms: &Terms,
    ) -> Result<()> {
        let mut tokenizer = splitting.build().map_err(Error::blame_request)?;
        for (id, text) in ids.iter().zip(texts) {
            let mut document = Document { id: *id, length: 0, words: HashMap::new() };
            let mut tokens = tokenizer.token_stream_for_doc(text);
            while let Some(token) = tokens.next() {
                document.length += 1;
                if terms.wants(&token.text) {
                    let place = token.position.try_into().unwrap_or(u32::MAX);
                    document.words.entry(token.text.clone()).or_default().push(place);
                }
            }
            self.rows += usize::from(document.length > 0);
            self.words += u64::from(document.length);
            if !document.words.is_empty() {
                self.documents.push(document);
            }
        }
        Ok(())
    }

    /// Adds this dataset's rows, words, and rows with each of `words` to the totals.
    pub async fn count(&self, words: &[String], totals: &mut MemBM25Scorer) -> Result<()> {
        let holding = |word| self.documents.iter().filter(|it| it.words.contains_key(word)).count();
        let mut counts = vec![(self.words, self.rows, words.iter().map(holding).collect())];
        for segment in &self.segments {
            counts.push(segment.bm25_stats_for_terms(words, None).await?);
        }
        for (all_words, rows, holding) in counts {
            totals.total_tokens += all_words;
            totals.num_docs += rows;
            for (word, rows) in words.iter().zip(holding) {
                *totals.token_docs.entry(word.clone()).or_default() += rows;
            }
        }
        Ok(())
    }

    pub async fn score(
        &self,
        masked: &MaskedDataset,
        weights: &Weights,
        allowed: Option<RowAddrMask>,
        most: Option<usize>,
    ) -> Result<Vec<(u64, f32)>> {
        if !weights.can_match() || most == Some(0) {
            return Ok(Vec::new());
        }
        let own = self
            .documents
            .iter()
            .filter(|it| allowed.as_ref().is_none_or(|mask| mask.selected(it.id)));
        let mut hits: Vec<_> = own.filter_map(|it| Some((it.id, weights.score(it)?))).collect();
        let Terms { tokens, params, operator, boost } = &weights.terms;
        if !self.segments.is_empty() {
            let allowed = allowed.map(|mask| Box::new(Allowed(mask)) as Box<dyn FilterLoader>);
            let live =
                Arc::new(DatasetPreFilter::new(masked.dataset.clone(), &self.described, allowed));
            lance_index::prefilter::PreFilter::wait_for_ready(live.as_ref()).await?;
            let rows = weights.scorer.num_docs.max(1);
            let params = Arc::new(params.clone().with_limit(most.map(|most| most.min(rows))));
            for segment in &self.segments {
                let (metrics, scorer) = (Arc::new(NoOpMetricsCollector), Some(&weights.scorer));
                let search = segment.bm25_search(
                    tokens.clone(),
                    params.clone(),
                    *operator,
                    live.clone(),
                    metrics,
                    scorer,
                );
                let (ids, scores) = Box::pin(search).await?;
                hits.extend(ids.into_iter().zip(scores));
            }
        }
        if let Some(most) = most.filter(|most| *most < hits.len()) {
            hits.select_nth_unstable_by(most, |a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            hits.truncate(most);
        }
        Ok(hits.into_iter().map(|(id, score)| (id, score * boost)).collect())
    }
}

struct Allowed(RowAddrMask);

#[async_trait]
impl FilterLoader for Allowed {
    async fn load(self: Box<Self>) -> lance::Result<RowAddrMask> {
        Ok(self.0)
    }
}

/// A tenant may have built its own index with another tokenizer, whose counts would not add up.
fn splits_alike(a: &InvertedIndexParams, b: &InvertedIndexParams) -> bool {
    let (a, b) = (serde_json::json!(a), serde_json::json!(b));
    let ignored = ["with_position", "block_size", "lance_tokenizer"];
    let mut settings = TEXT_SETTINGS.iter().filter(|it| !ignored.contains(it));
    settings.all(|name| a.get(name) == b.get(name))
}

/// The text of each row at a field's path. The items of a list are joined.
fn texts_at(batch: &arrow::array::RecordBatch, path: &[String]) -> Result<Vec<String>> {
    let no_text =
        || Error::invalid("across partitions, full-text search takes text and lists of text");
    let (top, inner) = path.split_first().ok_or_else(no_text)?;
    let mut values: &ArrayRef = column(batch, top)?;
    for name in inner {
        values =
            values.as_struct_opt().and_then(|it| it.column_by_name(name)).ok_or_else(no_text)?;
    }
    let element = match values.data_type() {
        DataType::List(item) | DataType::LargeList(item) => item.data_type(),
        other => other,
    };
    if !matches!(element, DataType::Utf8 | DataType::LargeUtf8) {
        return Err(no_text());
    }
    let lists = cast(values, &DataType::new_large_list(DataType::LargeUtf8, true))?;
    let join =
        |items: ArrayRef| items.as_string::<i64>().iter().flatten().collect::<Vec<_>>().join(" ");
    Ok(lists.as_list::<i64>().iter().map(|items| items.map(join).unwrap_or_default()).collect())
}
