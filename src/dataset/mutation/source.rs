//! Holds the source rows of a merge, which must be readable again if another writer commits first.
//!
//! Neither way of holding them keeps much more than its limit in memory.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_core::utils::tempfile::TempDir;
use lance_datafusion::spill::{SpillReceiver, SpillSender, create_replay_spill};

use crate::dataset::rows::Rows;
use crate::dataset::size::{conformed_size, size_of_batch};
use crate::error::{Error, Result};
use crate::limits::within;

/// About what a `KeyIndex` takes for one row with a short key.
pub const INDEX_BYTES_PER_ROW: usize = 128;

/// All of a stream's rows as one batch. Fails if they take more than `limit` bytes.
pub async fn gather(mut rows: Rows, limit: usize) -> Result<RecordBatch> {
    let mut batches = Vec::new();
    let mut bytes = 0;
    while let Some(batch) = rows.batches.try_next().await? {
        bytes += size_of_batch(&batch);
        within("bytes in a merge across partitions", bytes, limit, "--max-batch-bytes")?;
        batches.push(batch);
    }
    concat_batches(&rows.schema, &batches).map_err(Error::invalid)
}

/// Any number of rows: the first in memory, and the rest in a temporary file.
pub struct SpilledRows {
    pub schema: SchemaRef,
    num_rows: u64,
    /// The bytes that `in_memory` may take, and also those of one chunk.
    budget: usize,
    in_memory: Vec<RecordBatch>,
    file: Option<SpillFile>,
}

struct SpillFile {
    sender: SpillSender,
    receiver: SpillReceiver,
    /// Dropping this deletes the file.
    _folder: TempDir,
}

impl SpillFile {
    async fn create(schema: SchemaRef) -> Result<Self> {
        let folder = tokio::task::spawn_blocking(TempDir::try_new).await?;
        let folder = folder.map_err(spill_failed)?;
        let (sender, receiver) = create_replay_spill(folder.std_path().join("rows"), schema, 0);
        Ok(Self { sender, receiver, _folder: folder })
    }
}

fn spill_failed(cause: impl std::fmt::Display) -> Error {
    Error::internal(format!("using a temporary file for the rows of a merge: {cause}"))
}

impl SpilledRows {
    /// Reads `rows` to their end. They and one chunk of them take about `limit` bytes of memory.
    pub async fn collect(mut rows: Rows, limit: usize) -> Result<Arc<Self>> {
        let budget = (limit / 2).max(1);
        let mut in_memory = Vec::new();
        let mut file: Option<SpillFile> = None;
        let mut bytes = 0_usize;
        let mut num_rows = 0_u64;
        while let Some(batch) = rows.batches.try_next().await? {
            num_rows = num_rows.saturating_add(batch.num_rows() as u64);
            bytes = bytes.saturating_add(size_of_batch(&batch));
            if bytes > budget && file.is_none() {
                file = Some(SpillFile::create(rows.schema.clone()).await?);
            }
            match &mut file {
                Some(file) => file.sender.write(batch).await.map_err(spill_failed)?,
                None => in_memory.push(batch),
            }
        }
        if let Some(file) = &mut file {
            file.sender.finish().await.map_err(spill_failed)?;
        }
        Ok(Arc::new(Self { schema: rows.schema, num_rows, budget, in_memory, file }))
    }

    pub fn num_rows(&self) -> u64 {
        self.num_rows
    }

    /// The rows in order, in groups that fit the budget once converted to `schema` and indexed.
    pub(super) fn chunks(&self, schema: SchemaRef) -> BoxStream<'_, Result<Vec<RecordBatch>>> {
        let budget = self.budget;
        let mut batches: BoxStream<'static, Result<RecordBatch>> =
            stream::iter(self.in_memory.clone()).map(Ok).boxed();
        if let Some(file) = &self.file {
            batches = batches.chain(file.receiver.read().map_err(spill_failed)).boxed();
        }
        let split = move |batch: RecordBatch| {
            let index_bytes = batch.num_rows().saturating_mul(INDEX_BYTES_PER_ROW);
            let bytes = size_of_batch(&batch).max(conformed_size(&batch, &schema));
            let per_row = bytes.saturating_add(index_bytes).div_ceil(batch.num_rows().max(1));
            let step = (budget / 4 / per_row.max(1)).max(1);
            stream::iter((0..batch.num_rows()).step_by(step)).map(move |start| {
                let rows = step.min(batch.num_rows() - start);
                Ok::<_, Error>((batch.slice(start, rows), rows.saturating_mul(per_row)))
            })
        };
        let slices = batches.map_ok(split).try_flatten().boxed().fuse();
        let chunks = stream::try_unfold(slices, move |mut slices| async move {
            let mut chunk = Vec::new();
            let mut bytes = 0_usize;
            while bytes < budget {
                let Some((slice, size)) = slices.try_next().await? else { break };
                bytes = bytes.saturating_add(size);
                chunk.push(slice);
            }
            Ok::<_, Error>((!chunk.is_empty()).then_some((chunk, slices)))
        });
        chunks.boxed()
    }
}
