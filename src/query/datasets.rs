//! The datasets that one query reads, called its inputs, and running work on each of them.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use futures::{Stream, StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use crate::dataset::{MaskedDataset, NewIndex};
use crate::error::Result;
use crate::runtime::in_current_request;

/// A search result: the position of its dataset among the inputs, its row id, and its distance or
/// score.
pub type Hit = (usize, u64, f32);

/// The order of hits by distance. Their place breaks a tie, so that every way to search agrees.
pub fn lowest_first(a: &Hit, b: &Hit) -> Ordering {
    a.2.total_cmp(&b.2).then((a.0, a.1).cmp(&(b.0, b.1)))
}

/// The same by score.
pub fn highest_first(a: &Hit, b: &Hit) -> Ordering {
    b.2.total_cmp(&a.2).then((a.0, a.1).cmp(&(b.0, b.1)))
}

pub fn first_by<T>(mut items: Vec<T>, limit: usize, order: impl Fn(&T, &T) -> Ordering) -> Vec<T> {
    if items.len() > limit {
        items.select_nth_unstable_by(limit, &order);
        items.truncate(limit);
    }
    items.sort_unstable_by(order);
    items
}

pub struct DatasetSet {
    pub schema: SchemaRef,
    pub members: Arc<[MaskedDataset]>,
    /// The indexes that the namespace defines. They set the distance metric and the tokenizer, even
    /// for a dataset that has not built them yet.
    pub indexes: Vec<NewIndex>,
    /// The memory limit for sorting and for combining full-text matches.
    pub memory_bytes: usize,
}

/// Spawns `work` for each input and its position, `concurrency` at a time, and yields the results
/// in order. Dropping the stream cancels the work. A failure names its input, if that is damaged.
pub fn map_inputs<T, W, F>(
    inputs: &Arc<[MaskedDataset]>,
    concurrency: usize,
    work: W,
) -> impl Stream<Item = Result<T>> + Send + use<T, W, F>
where
    T: Send + 'static,
    W: Fn(usize, MaskedDataset) -> F + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let inputs: Vec<_> = inputs.iter().cloned().enumerate().collect();
    let tasks = stream::iter(inputs).map(move |(position, input)| {
        let work = work(position, input.clone());
        AbortOnDropHandle::new(tokio::spawn(in_current_request(
            async move { input.guard(work).await },
        )))
    });
    tasks.buffered(concurrency).map(|outcome| outcome?)
}
