//! Lance's write-ahead log (MemWAL), to which lance-context writes and which a plain scan misses.
//!
//! The dataset's config notes how far each shard of the log has been merged. The log's own files
//! are left alone, since its writer may still be running.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::mem_wal::{DatasetMemWalExt, ShardManifestStore, TOMBSTONE, WalTailer};
use uuid::Uuid;

use super::masked::{Shard, column};
use super::mutation::merge::Matching;
use super::mutation::request::{Merge, When};
use super::pending::Draft;
use super::rows::{Rows, conform};
use super::size::size_of_batch;
use super::store::Table;
use crate::error::{Error, Result};

pub const LOG_DIR: &str = "_mem_wal";
/// Followed by a shard's id. The value is the position of the last entry that was merged.
pub const MERGED: &str = "pennon.log_merged.";
/// Followed by a shard's id. The value is the last flushed generation that was merged.
const MERGED_GENERATION: &str = "pennon.log_merged.generation.";
const BYTES_PER_COMMIT: usize = 64 << 20;

/// The next rows to merge, oldest first, and the notes that say so.
#[derive(Default)]
struct Backlog {
    batches: Vec<RecordBatch>,
    bytes: usize,
    notes: HashMap<String, String>,
}

impl Backlog {
    fn push(&mut self, batches: Vec<RecordBatch>, note: String, value: u64) {
        self.bytes += batches.iter().map(size_of_batch).sum::<usize>();
        self.batches.extend(batches.into_iter().filter(|batch| batch.num_rows() > 0));
        self.notes.insert(note, value.to_string());
    }

    fn is_full(&self, bytes: usize) -> bool {
        !self.batches.is_empty() && self.bytes >= bytes
    }
}

impl Table {
    pub async fn has_unmerged_log(&self, dataset: &Dataset) -> Result<bool> {
        Ok(!self.backlog(dataset, 0).await?.batches.is_empty())
    }

    pub async fn require_merged_log(&self, dataset: &Dataset) -> Result<()> {
        if self.has_unmerged_log(dataset).await? {
            return Err(Error::InvalidState(
                "the table has rows in a write-ahead log, which this read would miss; merge them \
                 with POST /v1/table/{id}/optimize"
                    .into(),
            ));
        }
        Ok(())
    }

    async fn backlog(&self, dataset: &Dataset, bytes: usize) -> Result<Backlog> {
        let mut backlog = Backlog::default();
        if dataset.manifest().index_section.is_some()
            && dataset.mem_wal_index_details().await?.is_some()
        {
            for shard in dataset.list_mem_wal_latest_shard_ids().await? {
                Box::pin(self.read_shard(dataset, shard, bytes, &mut backlog)).await?;
            }
        }
        Ok(backlog)
    }

    async fn read_shard(
        &self,
        dataset: &Dataset,
        shard: Uuid,
        bytes: usize,
        backlog: &mut Backlog,
    ) -> Result<()> {
        let (store, base) = (self.access.store.clone(), self.location().path());
        let notes = (format!("{MERGED}{shard}"), format!("{MERGED_GENERATION}{shard}"));
        let noted =
            |key: &String| dataset.config().get(key).and_then(|text| text.parse::<u64>().ok());
        let tailer = WalTailer::new(store.clone(), base.clone(), shard);
        let state = ShardManifestStore::new(store, base, shard, 2).latest().await?;
        let flushed = state.as_ref().map_or(0, |state| state.replay_after_wal_entry_position);

        let mut position = noted(&notes.0).unwrap_or(0);
        // Flushed generations stand in for entries that may have been deleted since.
        if position < flushed && (position == 0 || tailer.read_entry(position + 1).await?.is_none())
        {
            let mut generations = state.map(|state| state.sstables).unwrap_or_default();
            generations.retain(|it| Some(it.generation) > noted(&notes.1));
            generations.sort_by_key(|it| it.generation);
            for generation in generations {
                if backlog.is_full(bytes) {
                    return Ok(());
                }
                let uri = format!("{}/{LOG_DIR}/{shard}/{}", self.access.uri, generation.path);
                let rows =
                    self.access.builder_at(&uri).load().await?.scan().try_into_stream().await?;
                backlog.push(rows.try_collect().await?, notes.1.clone(), generation.generation);
            }
            position = flushed;
            backlog.push(Vec::new(), notes.0.clone(), position);
        }
        while !backlog.is_full(bytes)
            && let Some(entry) = tailer.read_entry(position + 1).await?
        {
            position += 1;
            backlog.push(entry.batches, notes.0.clone(), position);
        }
        Ok(())
    }

    /// Stages some of the log, by primary key and the newest row first. Tells whether there was any.
    pub async fn stage_log(&self, dataset: &Arc<Dataset>, draft: &mut Draft) -> Result<bool> {
        let backlog = self.backlog(dataset, BYTES_PER_COMMIT).await?;
        if backlog.batches.is_empty() {
            return Ok(false);
        }
        let on: Vec<_> =
            dataset.schema().unenforced_primary_key().iter().map(|it| it.name.clone()).collect();
        if on.is_empty() {
            return Err(Error::InvalidState(
                "the table has a write-ahead log and no primary key to merge it by".into(),
            ));
        }
        let schema: SchemaRef = Arc::new(dataset.schema().into());
        let (keys, live) = newest(&backlog.batches, &on, &schema)?;
        let merge = Merge::new(on, When::Never, false);
        let replaced = Matching::new(&merge, dataset.schema(), keys)?;
        let replaced = replaced.find(&Shard::whole(dataset.clone())).await?.addresses;
        draft.write_derived(Rows::of(schema, live)).await?;
        draft.remove(replaced).await?;
        draft.guard.notes.extend(backlog.notes);
        Ok(true)
    }
}

/// Every key in the batches, and the last row of each unless that deletes it.
fn newest(
    batches: &[RecordBatch],
    on: &[String],
    schema: &SchemaRef,
) -> Result<(RecordBatch, Vec<RecordBatch>)> {
    let positions = on.iter().map(|name| schema.index_of(name)).collect::<Result<Vec<_>, _>>()?;
    let key_schema = Arc::new(schema.project(&positions)?);
    let encoder = RowConverter::new(
        key_schema.fields().iter().map(|it| SortField::new(it.data_type().clone())).collect(),
    )?;
    let (mut seen, mut keys, mut live) = (std::collections::HashSet::new(), Vec::new(), Vec::new());
    for batch in batches.iter().rev() {
        let own = on.iter().map(|name| column(batch, name).cloned()).collect::<Result<Vec<_>>>()?;
        let deletes = batch.column_by_name(TOMBSTONE).and_then(|it| it.as_boolean_opt());
        let encoded = encoder.convert_columns(&own)?;
        let is_kept = |row: &usize| {
            seen.insert(encoded.row(*row).owned()) && !deletes.is_some_and(|it| it.value(*row))
        };
        let mut kept: Vec<u64> =
            (0..batch.num_rows()).rev().filter(is_kept).map(|row| row as u64).collect();
        kept.reverse();
        let known = batch.schema_ref().fields().iter().enumerate();
        let known: Vec<_> =
            known.filter(|(_, it)| schema.index_of(it.name()).is_ok()).map(|(at, _)| at).collect();
        let rows = take_record_batch(&batch.project(&known)?, &UInt64Array::from(kept))?;
        live.push(conform(&rows, schema, |_, values| Ok(values))?);
        keys.push(RecordBatch::try_new(key_schema.clone(), own)?);
    }
    live.reverse();
    Ok((concat_batches(&key_schema, &keys)?, live))
}
