//! Group commit: writes to the same rows that arrive during one commit all go into the next.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Store;
use super::writes::Write;
use crate::dataset::size_of_batch;
use crate::error::{Error, Result};
use crate::partition::FilterText;

const BYTES_PER_COMMIT: usize = 32 << 20;

/// The address of the namespace's layout, which waiting writes keep alive; the rows selected; and
/// the kind of write. Callers in one lane may all touch the same rows.
type Lane = (usize, FilterText, Write);

struct Waiting {
    store: Store,
    rows: RecordBatch,
    reply: oneshot::Sender<Result<Vec<String>>>,
}

/// A lane is here while a task serves it. What waits is bounded by `--max-requests`.
#[derive(Default)]
pub(super) struct Lanes(Mutex<HashMap<Lane, Vec<Waiting>>>);

impl Lanes {
    pub async fn submit(
        self: &Arc<Self>,
        store: Store,
        write: Write,
        rows: RecordBatch,
    ) -> Result<Vec<String>> {
        let selected =
            store.target.selection().map(|it| it.rows().to_text(&store.layout)).transpose()?;
        let lane = (Arc::as_ptr(&store.layout).addr(), selected.unwrap_or_default(), write);
        let (reply, answer) = oneshot::channel();
        let layout = store.layout.clone();
        let start = |lane: &Lane| {
            let (lanes, lane) = (self.clone(), lane.clone());
            tokio::spawn(async move {
                lanes.serve(lane).await;
                drop(layout);
            });
            Vec::new()
        };
        self.0.lock().entry(lane).or_insert_with_key(start).push(Waiting { store, rows, reply });
        answer.await.unwrap_or_else(|_| Err(Error::internal("a write was dropped")))
    }

    async fn serve(&self, lane: Lane) {
        while let Some(group) = self.next_group(&lane) {
            // In a task of its own, so that a panic fails one group and not the lane.
            drop(tokio::spawn(Box::pin(commit(group, lane.2))).await);
        }
    }

    fn next_group(&self, lane: &Lane) -> Option<Vec<Waiting>> {
        let mut lanes = self.0.lock();
        let waiting = lanes.get_mut(lane)?;
        waiting.retain(|write| !write.reply.is_closed());
        if waiting.is_empty() {
            lanes.remove(lane);
            return None;
        }
        let mut bytes = 0;
        let fits = |write: &&Waiting| {
            bytes += size_of_batch(&write.rows);
            bytes <= BYTES_PER_COMMIT
        };
        let count = waiting.iter().take_while(fits).count().max(1);
        Some(waiting.drain(..count).collect())
    }
}

async fn commit(group: Vec<Waiting>, write: Write) {
    let Some(first) = group.first() else { return };
    let attempt = async |store: &Store, write, batches: &[RecordBatch]| {
        let store = Store { target: store.target.refreshed().await?, ..store.clone() };
        Box::pin(store.commit(write, batches)).await
    };
    let batches: Vec<_> = group.iter().map(|write| write.rows.clone()).collect();
    match attempt(&first.store, write, &batches).await {
        Ok(ids) => {
            for (write, ids) in group.into_iter().zip(ids) {
                let _ = write.reply.send(Ok(ids));
            }
        }
        Err(error) if group.len() == 1 || error.is_outcome_unknown() => {
            for write in group {
                let _ = write.reply.send(Err(error.clone()));
            }
        }
        // One bad request fails alone. Some partitions may have taken their records already.
        Err(_) => {
            let write = if write == Write::Append { Write::AddOnce } else { write };
            for Waiting { store, rows, reply } in group {
                drop(reply.send(attempt(&store, write, &[rows]).await.map(|ids| ids.concat())));
            }
        }
    }
}
