//! Group commit for records: writes that arrive while a commit is in progress share the next one.
//!
//! Writes share a queue only if they select the same rows, so any of their targets can commit for
//! all. A write with an idempotency key joins no queue, because it leaves a receipt of its own.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::table::RecordTable;
use super::writes::WriteKind;
use crate::dataset::size_of_batch;
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::partition::FilterText;
use crate::tally::StorageTally;

const MAX_COMMIT_BYTES: usize = 32 << 20;

/// Identifies a queue by the address of the namespace's `Layout`, the selected rows and the kind of
/// write. The queue's task holds the layout, so its address cannot be reused meanwhile.
type QueueKey = (usize, FilterText, WriteKind);

struct QueuedWrite {
    table: RecordTable,
    rows: RecordBatch,
    tally: StorageTally,
    reply: oneshot::Sender<Result<Vec<String>>>,
}

/// The queues. One exists exactly while a task drains it. `--max-requests` bounds their total
/// length.
#[derive(Default)]
pub(super) struct GroupCommit(Mutex<HashMap<QueueKey, Vec<QueuedWrite>>>);

impl GroupCommit {
    /// Queues a write, waits for its commit, and returns the ids of its records.
    pub async fn submit(
        self: &Arc<Self>,
        table: RecordTable,
        write: WriteKind,
        rows: RecordBatch,
    ) -> Result<Vec<String>> {
        let (reply, answer) = oneshot::channel();
        let queued = QueuedWrite { table, rows, tally: StorageTally::current(), reply };
        if queued.table.target.idempotency_key.is_some() {
            spawn_commit(vec![queued], write, false);
        } else {
            self.enqueue(queued, write)?;
        }
        answer.await.unwrap_or_else(|_| Err(Error::internal("a write was dropped")))
    }

    fn enqueue(self: &Arc<Self>, queued: QueuedWrite, write: WriteKind) -> Result<()> {
        let table = &queued.table;
        let selected =
            table.target.selection().map(|it| it.rows().to_text(&table.layout)).transpose()?;
        let key = (Arc::as_ptr(&table.layout).addr(), selected.unwrap_or_default(), write);
        let layout = table.layout.clone();
        let start = |key: &QueueKey| {
            let queues = self.clone();
            let key = key.clone();
            tokio::spawn(async move {
                queues.drain_queue(key).await;
                drop(layout);
            });
            Vec::new()
        };
        self.0.lock().entry(key).or_insert_with_key(start).push(queued);
        Ok(())
    }

    async fn drain_queue(&self, key: QueueKey) {
        let mut has_waited = false;
        while let Some(group) = self.next_group(&key) {
            drop(spawn_commit(group, key.2, has_waited).await);
            has_waited = true;
        }
    }

    fn next_group(&self, key: &QueueKey) -> Option<Vec<QueuedWrite>> {
        let mut queues = self.0.lock();
        let waiting = queues.get_mut(key)?;
        waiting.retain(|write| !write.reply.is_closed());
        if waiting.is_empty() {
            queues.remove(key);
            return None;
        }
        let mut bytes = 0;
        let fits = |write: &&QueuedWrite| {
            bytes += size_of_batch(&write.rows);
            bytes <= MAX_COMMIT_BYTES
        };
        let count = waiting.iter().take_while(fits).count().max(1);
        Some(waiting.drain(..count).collect())
    }
}

/// In a task of its own, so that a panic fails one group and its queue keeps draining.
fn spawn_commit(group: Vec<QueuedWrite>, write: WriteKind, has_waited: bool) -> JoinHandle<()> {
    let tally: StorageTally = group.iter().map(|write| &write.tally).collect();
    tokio::spawn(tally.scope(Box::pin(commit(group, write, has_waited))))
}

async fn commit(group: Vec<QueuedWrite>, write: WriteKind, has_waited: bool) {
    let Some(first) = group.first() else { return };
    // What one request has found out may be older than another, or than the group before.
    let is_fresh = !has_waited && group.len() == 1 && first.table.target.has_probed_head();
    let attempt = async |table: &RecordTable, write, batches: &[RecordBatch]| {
        let mut table = table.clone();
        if !is_fresh {
            table.target = table.target.refreshed().await?;
        }
        // Each write of the group has reserved for its own rows.
        table.target.request.memory = Reservation::default();
        Box::pin(table.commit(write, batches)).await
    };
    let batches: Vec<_> = group.iter().map(|write| write.rows.clone()).collect();
    match attempt(&first.table, write, &batches).await {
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
        // Retry each write alone, so that a bad one fails only itself. The failed commit may have
        // reached some partitions, so appends now skip ids that are stored.
        Err(_) => {
            let write = if write == WriteKind::Append { WriteKind::InsertIfAbsent } else { write };
            for QueuedWrite { table, rows, reply, .. } in group {
                drop(reply.send(attempt(&table, write, &[rows]).await.map(|ids| ids.concat())));
            }
        }
    }
}
