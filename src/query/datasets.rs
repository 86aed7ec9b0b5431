//! The datasets that one query reads, and running work on each of them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use futures::{Stream, StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use crate::dataset::{MaskedDataset, NewIndex};
use crate::error::Result;
use crate::runtime::MAX_CONCURRENCY;

/// A dataset's position, the id of a row in it, and that row's distance or score.
pub type Hit = (usize, u64, f32);

pub struct DatasetSet {
    pub schema: SchemaRef,
    pub members: Arc<[MaskedDataset]>,
    /// The indexes that the datasets are meant to have, which say how to compare and tokenize.
    pub indexes: Vec<NewIndex>,
    /// The most that a sort may hold.
    pub memory_bytes: usize,
}

impl DatasetSet {
    /// Runs work on each dataset, several at a time and on any of the runtime's threads.
    pub fn each<T, W, F>(&self, work: W) -> impl Stream<Item = Result<T>> + Send + use<T, W, F>
    where
        T: Send + 'static,
        W: Fn(usize, MaskedDataset) -> F + Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        each(&self.members, MAX_CONCURRENCY, work)
    }
}

pub fn each<T, W, F>(
    members: &Arc<[MaskedDataset]>,
    at_once: usize,
    work: W,
) -> impl Stream<Item = Result<T>> + Send + use<T, W, F>
where
    T: Send + 'static,
    W: Fn(usize, MaskedDataset) -> F + Send + 'static,
    F: Future<Output = Result<T>> + Send + 'static,
{
    let members: Vec<_> = members.iter().cloned().enumerate().collect();
    let tasks = stream::iter(members)
        .map(move |(at, masked)| AbortOnDropHandle::new(tokio::spawn(work(at, masked))));
    tasks.buffered(at_once).map(|outcome| outcome?)
}
