//! The words of one match or phrase query, and what each weighs in the whole corpus.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::utils::datafusion_strsim::levenshtein;
use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::query::{
    FtsSearchParams, MatchQuery, Operator, PhraseQuery, Tokens, collect_query_tokens,
};
use lance_index::scalar::inverted::{MemBM25Scorer, Scorer, prepare_bm25_query};

use super::corpus::{Corpus, Document};
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct Terms {
    pub tokens: Arc<Tokens>,
    pub params: FtsSearchParams,
    pub operator: Operator,
    pub boost: f32,
}

pub struct Weights {
    /// With each fuzzy word replaced by those that it matches.
    pub terms: Terms,
    pub scorer: MemBM25Scorer,
    /// How many positions of the query a row must match.
    positions: usize,
}

/// How Lance splits text where no index says otherwise, and the words of a fuzzy query.
pub fn verbatim() -> InvertedIndexParams {
    let params = InvertedIndexParams::default().max_token_length(None);
    params.lower_case(false).stem(false).remove_stop_words(false).ascii_folding(false)
}

impl Terms {
    pub fn any(query: &MatchQuery, splitting: &InvertedIndexParams) -> Result<Self> {
        let params = FtsSearchParams {
            fuzziness: query.fuzziness,
            max_expansions: query.max_expansions,
            prefix_length: query.prefix_length,
            ..FtsSearchParams::new()
        };
        let splitting = if query.fuzziness > Some(0) { &verbatim() } else { splitting };
        Ok(Self {
            tokens: split(&query.terms, splitting)?,
            params,
            operator: query.operator,
            boost: query.boost,
        })
    }

    pub fn phrase(query: &PhraseQuery, splitting: &InvertedIndexParams) -> Result<Self> {
        let params = FtsSearchParams { phrase_slop: Some(query.slop), ..FtsSearchParams::new() };
        Ok(Self {
            tokens: split(&query.terms, splitting)?,
            params,
            operator: Operator::And,
            boost: 1.0,
        })
    }

    fn words(&self) -> impl Iterator<Item = (u32, &str)> {
        (0..self.tokens.len()).map(|at| (self.tokens.position(at), self.tokens.get_token(at)))
    }

    fn is_exact(&self) -> bool {
        self.params.fuzziness == Some(0)
    }

    fn is_near(&self, word: &str, found: &str) -> bool {
        let edits =
            self.params.fuzziness.unwrap_or_else(|| MatchQuery::auto_fuzziness(word)) as usize;
        let prefix = self.params.prefix_length as usize;
        word.chars().count().abs_diff(found.chars().count()) <= edits
            && word.chars().take(prefix).eq(found.chars().take(prefix))
            && levenshtein(word, found) <= edits
    }

    /// Whether a word of a row can count for the query.
    pub fn wants(&self, found: &str) -> bool {
        if self.is_exact() {
            return self.tokens.contains(found);
        }
        self.words().any(|(_, word)| self.is_near(word, found))
    }

    pub async fn weigh(&self, corpora: &[Corpus]) -> Result<Weights> {
        let positions = self.words().map(|(position, _)| position).collect::<HashSet<_>>().len();
        let terms = if self.is_exact() { self.clone() } else { self.expanded(corpora).await? };
        let words: BTreeSet<String> = terms.words().map(|(_, word)| word.to_owned()).collect();
        let words = Vec::from_iter(words);
        let mut scorer =
            MemBM25Scorer::new(0, 0, words.iter().map(|word| (word.clone(), 0)).collect());
        for corpus in corpora {
            corpus.count(&words, &mut scorer).await?;
        }
        let positions = if self.operator == Operator::And { positions } else { 1 };
        Ok(Weights { terms, scorer, positions })
    }

    async fn expanded(&self, corpora: &[Corpus]) -> Result<Self> {
        let mut near: BTreeSet<(u32, String)> = BTreeSet::new();
        for corpus in corpora {
            if !corpus.segments.is_empty() {
                let prepared = prepare_bm25_query(
                    &corpus.segments,
                    (*self.tokens).clone(),
                    &self.params,
                    None,
                    None,
                );
                let found = Self { tokens: prepared.await?.tokens().clone(), ..self.clone() };
                near.extend(found.words().map(|(position, word)| (position, word.into())));
            }
            for found in corpus.documents.iter().flat_map(|document| document.words.keys()) {
                let sources = self.words().filter(|(_, word)| self.is_near(word, found));
                near.extend(sources.map(|(position, _)| (position, found.clone())));
            }
        }
        let (positions, words) = near.into_iter().take(self.params.max_expansions).unzip();
        let tokens = Tokens::with_positions(words, positions, self.tokens.token_type().clone());
        let params = FtsSearchParams { fuzziness: Some(0), ..self.params.clone() };
        Ok(Self { tokens: Arc::new(tokens), params, ..self.clone() })
    }
}

impl Weights {
    /// Whether any row can match: not if a required fuzzy word is near to none.
    pub fn can_match(&self) -> bool {
        let positions: HashSet<_> = self.terms.words().map(|(position, _)| position).collect();
        positions.len() >= self.positions.max(1)
    }

    /// The score of a row that no index covers, if it matches.
    pub fn score(&self, document: &Document) -> Option<f32> {
        let (mut score, mut matched) = (0.0, HashMap::new());
        for (position, word) in self.terms.words() {
            if let Some(places) = document.words.get(word) {
                let count = places.len().try_into().unwrap_or(u32::MAX);
                score +=
                    self.scorer.query_weight(word) * self.scorer.doc_weight(count, document.length);
                matched.insert(position, places);
            }
        }
        let in_order = self.terms.params.phrase_slop.is_none_or(|slop| is_phrase(&matched, slop));
        (matched.len() >= self.positions.max(1) && in_order).then_some(score)
    }
}

/// Whether each word follows the one before as it does in the query, or up to `slop` words later.
fn is_phrase(places: &HashMap<u32, &Vec<u32>>, slop: u32) -> bool {
    let mut words: Vec<_> = places.iter().collect();
    words.sort_unstable_by_key(|(position, _)| **position);
    let mut starts: Option<Vec<i64>> = None;
    for (position, places) in words {
        let own = places.iter().map(|place| i64::from(*place) - i64::from(*position));
        let follows = |start: &i64| {
            let is_close = |earlier: &i64| (0..=i64::from(slop)).contains(&(start - earlier));
            starts.as_ref().is_none_or(|earlier| earlier.iter().any(is_close))
        };
        starts = Some(own.filter(follows).collect());
    }
    starts.is_some_and(|starts| !starts.is_empty())
}

fn split(text: &str, splitting: &InvertedIndexParams) -> Result<Arc<Tokens>> {
    let mut tokenizer = splitting.build().map_err(Error::blame_request)?;
    Ok(Arc::new(collect_query_tokens(text, &mut tokenizer)))
}
