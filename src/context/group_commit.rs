//! Group commit for records: writes that arrive while a commit is in progress share the next one.
//!
//! Writes share a queue only if they select the same rows, so any of their targets can commit for
//! all. A write with an idempotency key joins no queue, because it leaves a receipt of its own.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::table::RecordTable;
use super::writes::WriteKind;
use crate::dataset::size_of_batch;
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::partition::FilterText;

const MAX_COMMIT_BYTES: usize = 32 << 20;

/// Identifies a queue by the address of the namespace's `Layout`, the selected rows and the kind of
/// write. The queue's task holds the layout, so its address cannot be reused meanwhile.
type QueueKey = (usize, FilterText, WriteKind);

struct QueuedWrite {
    table: RecordTable,
    rows: RecordBatch,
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
        let queued = QueuedWrite { table, rows, reply };
        if queued.table.target.idempotency_key.is_some() {
            tokio::spawn(Box::pin(commit(vec![queued], write)));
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
        while let Some(group) = self.next_group(&key) {
            // Spawned, so that a panic fails one group and the queue keeps draining.
            drop(tokio::spawn(Box::pin(commit(group, key.2))).await);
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

async fn commit(group: Vec<QueuedWrite>, write: WriteKind) {
    let Some(first) = group.first() else { return };
    let attempt = async |table: &RecordTable, write, batches: &[RecordBatch]| {
        let mut table = RecordTable { target: table.target.refreshed().await?, ..table.clone() };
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
            for QueuedWrite { table, rows, reply } in group {
                drop(reply.send(attempt(&table, write, &[rows]).await.map(|ids| ids.concat())));
            }
        }
    }
}
