//! Lance's write-ahead log (MemWAL), to which lance-context writes and which a plain scan misses.
//!
//! The dataset's config notes how far each shard of the log has been merged. The log's own files
//! are left alone, since its writer may still be running. A log that Lance cannot read, which is
//! LanceDB's, fails whatever needs the dataset's rows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use async_trait::async_trait;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::mem_wal::{DatasetMemWalExt, ShardManifestStore, TOMBSTONE, WalTailer};
use lance::index::DatasetIndexExt;
use uuid::Uuid;

use super::collector::delete_folder;
use super::lance_compat::named_wal_folder;
use super::masked::{MaskedDataset, column};
use super::mutation::merge::MergePlan;
use super::mutation::request::{Merge, When};
use super::operation::{Operation, Proposal};
use super::pending::{PendingCommit, WriteMode};
use super::rows::{Rows, conform};
use super::size::size_of_batch;
use super::store::DatasetStore;
use crate::error::{Error, Result};
use crate::format::{LOG_MERGED_GENERATION_PREFIX, LOG_MERGED_PREFIX};
use crate::storage::Location;

/// The log's folder. The names of LanceDB's logs end with this too.
const WAL_DIR: &str = "_mem_wal";

const BYTES_PER_COMMIT: usize = 64 << 20;

/// The next rows to merge, oldest first, and the config keys that record them as merged.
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

pub async fn has_unmerged_wal(store: &DatasetStore, dataset: &Dataset) -> Result<bool> {
    Ok(!read_backlog(store, dataset, 0).await?.batches.is_empty())
}

pub async fn require_merged_wal(store: &DatasetStore, dataset: &Dataset) -> Result<()> {
    if has_unmerged_wal(store, dataset).await? {
        return Err(Error::InvalidState(
            "the table has rows in a write-ahead log, which this read would miss; merge them \
             with POST /v1/table/{id}/optimize"
                .into(),
        ));
    }
    Ok(())
}

async fn require_readable_wal(store: &DatasetStore, dataset: &Dataset) -> Result<()> {
    match named_wal_folder(&dataset.load_indices().await?) {
        Some(folder) if store.location().child(&folder).has_files().await? => {
            Err(Error::InvalidState(format!(
                "the table has rows in {folder}/, a write-ahead log (enable_rte) that the server \
                 cannot read; read all rows with LanceDB, drop the table, and write them again"
            )))
        }
        _ => Ok(()),
    }
}

/// The folders of the dataset's logs, those that were turned off included.
pub(super) async fn wal_folders(store: &DatasetStore) -> Result<Vec<Location>> {
    let location = store.location();
    let folders =
        location.store().list_with_delimiter(Some(location.path())).await?.common_prefixes;
    let names = folders.iter().filter_map(|folder| folder.filename());
    Ok(names.filter(|name| name.ends_with(WAL_DIR)).map(|name| location.child(name)).collect())
}

/// Deletes the dataset's logs. The caller has merged them.
pub async fn delete_wal(store: &DatasetStore) -> Result<()> {
    for folder in wal_folders(store).await? {
        delete_folder(&folder).await?;
    }
    Ok(())
}

/// Reads entries that are not merged yet, until there are some and they take `bytes`.
async fn read_backlog(store: &DatasetStore, dataset: &Dataset, bytes: usize) -> Result<Backlog> {
    let mut backlog = Backlog::default();
    if dataset.manifest().index_section.is_none() {
        return Ok(backlog);
    }
    require_readable_wal(store, dataset).await?;
    if dataset.mem_wal_index_details().await?.is_some() {
        for shard in dataset.list_mem_wal_latest_shard_ids().await? {
            Box::pin(read_shard(store, dataset, shard, bytes, &mut backlog)).await?;
        }
    }
    Ok(backlog)
}

async fn read_shard(
    store: &DatasetStore,
    dataset: &Dataset,
    shard: Uuid,
    bytes: usize,
    backlog: &mut Backlog,
) -> Result<()> {
    let objects = store.access.store.clone();
    let base = store.location().path();
    let position_key = format!("{LOG_MERGED_PREFIX}{shard}");
    let generation_key = format!("{LOG_MERGED_GENERATION_PREFIX}{shard}");
    let noted = |key: &String| dataset.config().get(key).and_then(|text| text.parse::<u64>().ok());
    let tailer = WalTailer::new(objects.clone(), base.clone(), shard);
    let state = ShardManifestStore::new(objects, base, shard, 2).latest().await?;
    let flushed = state.as_ref().map_or(0, |state| state.replay_after_wal_entry_position);

    let mut position = noted(&position_key).unwrap_or(0);
    // Flushed generations stand in for entries that may have been deleted since.
    if position < flushed && (position == 0 || tailer.read_entry(position + 1).await?.is_none()) {
        let mut generations = state.map(|state| state.sstables).unwrap_or_default();
        generations.retain(|it| Some(it.generation) > noted(&generation_key));
        generations.sort_by_key(|it| it.generation);
        for generation in generations {
            if backlog.is_full(bytes) {
                return Ok(());
            }
            let uri = format!("{}/{WAL_DIR}/{shard}/{}", store.access.uri, generation.path);
            let rows = store.access.builder_at(&uri).load().await?.scan().try_into_stream().await?;
            backlog.push(rows.try_collect().await?, generation_key.clone(), generation.generation);
        }
        position = flushed;
        backlog.push(Vec::new(), position_key.clone(), position);
    }
    while !backlog.is_full(bytes)
        && let Some(entry) = tailer.read_entry(position + 1).await?
    {
        position += 1;
        backlog.push(entry.batches, position_key.clone(), position);
    }
    Ok(())
}

/// Stages some of the log, by primary key and the newest row first. Tells whether there was any.
async fn stage_wal(
    store: &DatasetStore,
    dataset: &Arc<Dataset>,
    pending: &mut PendingCommit,
) -> Result<bool> {
    let backlog = read_backlog(store, dataset, BYTES_PER_COMMIT).await?;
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
    let replaced = MergePlan::new(&merge, dataset.schema(), keys)?;
    let replaced = replaced.find(&MaskedDataset::unmasked(dataset.clone())).await?.addresses;
    pending.write_derived(Rows::of(schema, live)).await?;
    pending.remove(replaced).await?;
    pending.conditions.notes.extend(backlog.notes);
    Ok(true)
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
    let mut seen = HashSet::new();
    let mut keys = Vec::new();
    let mut live = Vec::new();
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

/// The commit of the next part of the log. [`WalMerge::finish`] must be called after it.
pub struct WalMerge {
    store: Arc<DatasetStore>,
    pending: Option<PendingCommit>,
}

impl WalMerge {
    pub fn new(store: Arc<DatasetStore>) -> Self {
        Self { store, pending: None }
    }

    /// Deletes the files if the commit has failed for certain.
    pub async fn finish<T>(self, outcome: &Result<T>) {
        let has_failed = outcome.as_ref().is_err_and(|error| !error.is_outcome_unknown());
        if let Some(pending) = self.pending.filter(|_| has_failed) {
            pending.abandon().await;
        }
    }
}

#[async_trait]
impl Operation for WalMerge {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        if let Some(stale) = self.pending.take() {
            stale.abandon().await;
        }
        let Some(head) = head else { return Ok(None) };
        let pending = PendingCommit::new(self.store.clone(), Some(head.clone()), WriteMode::Append);
        let pending = self.pending.insert(pending);
        if !Box::pin(stage_wal(&self.store, head, pending)).await? {
            return Ok(None);
        }
        pending.prepare(Some(head)).await
    }
}
