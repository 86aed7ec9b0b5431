//! Writing rows: data files first, then one commit that makes them all visible.

use std::num::NonZeroUsize;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::transaction::{Operation, Transaction, UpdateMode};
use lance::dataset::{CommitBuilder, InsertBuilder, WriteDestination, WriteParams};
use lance_core::datatypes::Schema;
use lance_table::format::Fragment;
use object_store::ObjectStoreExt;
use roaring::RoaringTreemap;

use super::conditions::{CommitConditions, id_map, renumber_files, renumber_schema};
use super::lance_compat::found;
use super::open::open_revision;
use super::revision::Revision;
use super::rows::Rows;
use super::schema::difference;
use super::store::DatasetStore;
use crate::error::{Conflict, Error, Result};
use crate::storage::Location;

/// Keeps each file under the 5 GiB that S3 can copy in one request, should the draft move.
const LARGEST_FILE_BYTES: usize = 4 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WriteMode {
    /// Fails with [`Error::Conflict`] if the table has been written.
    Create,
    Append,
    Overwrite,
}

/// Rows that are in storage and not yet part of a version.
pub struct PendingCommit {
    table: Arc<DatasetStore>,
    base: Option<Arc<Dataset>>,
    mode: WriteMode,
    /// The schema that the files were written with, unless they follow that of `base`.
    schema: Option<Schema>,
    fragments: Vec<Fragment>,
    /// How many fragments, from the first, would be the same on any other base.
    independent: usize,
    /// The fragments of `base` that lose some rows, and the ids of those that lose all.
    thinned: Vec<Fragment>,
    emptied: Vec<u64>,
    pub guard: CommitConditions,
    /// The most rows in a fragment, if not Lance's default.
    pub rows_per_file: Option<NonZeroUsize>,
}

impl PendingCommit {
    /// `base` is the version to build on, if the table has one.
    pub fn new(table: Arc<DatasetStore>, base: Option<Arc<Dataset>>, mode: WriteMode) -> Self {
        Self {
            table,
            base,
            mode,
            schema: None,
            fragments: Vec::new(),
            independent: 0,
            thinned: Vec::new(),
            emptied: Vec::new(),
            guard: CommitConditions::default(),
            rows_per_file: None,
        }
    }

    pub fn base(&self) -> Option<&Arc<Dataset>> {
        self.base.as_ref()
    }

    /// Builds on another version, which has the same rows if anything was derived from them.
    pub fn rebase(&mut self, base: Option<Arc<Dataset>>) {
        self.base = base;
    }

    /// Takes back what was derived from the base, for it to be worked out from another.
    pub async fn restart(&mut self) {
        let derived = self.fragments.split_off(self.independent);
        self.delete_files(&derived).await;
        (self.thinned, self.emptied) = (Vec::new(), Vec::new());
    }

    pub fn is_empty(&self) -> bool {
        self.fragments.is_empty() && self.thinned.is_empty() && self.emptied.is_empty()
    }

    /// Deletes the rows of the base at these addresses. Such a draft needs an exact guard.
    pub async fn remove(&mut self, addresses: RoaringTreemap) -> Result<()> {
        for (id, offsets) in addresses.bitmaps() {
            let fragment = self.base.as_ref().and_then(|base| base.get_fragment(id as usize));
            let fragment = fragment.ok_or_else(|| Error::internal("a row in no fragment"))?;
            match fragment.extend_deletions(offsets).await? {
                Some(rest) => self.thinned.push(rest.metadata().clone()),
                None => self.emptied.push(id.into()),
            }
        }
        Ok(())
    }

    pub fn num_rows(&self) -> usize {
        self.fragments.iter().filter_map(|fragment| fragment.physical_rows).sum()
    }

    pub async fn write(&mut self, rows: Rows) -> Result<()> {
        self.write_files(rows).await?;
        self.independent = self.fragments.len();
        Ok(())
    }

    /// Writes rows that were worked out from those of the base, if there are any.
    pub async fn write_derived(&mut self, Rows { schema, batches }: Rows) -> Result<()> {
        let mut batches = batches.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
        let Some(first) = batches.try_next().await? else {
            return Ok(());
        };
        self.write_files(Rows { schema, batches: stream::iter([Ok(first)]).chain(batches).boxed() })
            .await
    }

    async fn write_files(&mut self, rows: Rows) -> Result<()> {
        let defaults = self.table.access.write_params();
        let params = WriteParams {
            mode: match self.mode {
                WriteMode::Append => lance::dataset::WriteMode::Append,
                WriteMode::Create | WriteMode::Overwrite => lance::dataset::WriteMode::Overwrite,
            },
            max_bytes_per_file: LARGEST_FILE_BYTES,
            max_rows_per_file: self
                .rows_per_file
                .map_or(defaults.max_rows_per_file, NonZeroUsize::get),
            ..defaults
        };
        let insert = InsertBuilder::new(self.destination()).with_params(&params);
        let written = rows.write_with(|stream| Box::pin(insert.execute_uncommitted_stream(stream)));
        match written.await?.operation {
            Operation::Append { fragments } => self.fragments.extend(fragments),
            Operation::Overwrite { mut fragments, mut schema, .. } => {
                // Lance numbers the fields of a new dataset from 0, whatever they had before.
                if let Some(required) = &self.guard.schema {
                    renumber_files(&mut fragments, &id_map(&schema, required));
                    renumber_schema(&mut schema, required);
                }
                self.fragments.extend(fragments);
                self.schema = Some(schema);
            }
            other => return Err(Error::internal(format!("an insert made {}", other.name()))),
        }
        Ok(())
    }

    fn destination(&self) -> WriteDestination<'_> {
        match &self.base {
            Some(dataset) => dataset.clone().into(),
            None => self.table.access.uri.as_str().into(),
        }
    }

    /// Moves a draft from a folder of its own to the table that it turned out to belong to.
    pub async fn move_to(&mut self, table: Arc<DatasetStore>) -> Result<()> {
        let (from, to) = (self.table.location(), table.location());
        if from != to {
            from.move_files_to(to).await?;
        }
        self.table = table;
        Ok(())
    }

    pub fn location(&self) -> &Location {
        self.table.location()
    }

    /// Commits, and gives the new version. After a refusal the files are deleted; after a failure
    /// of storage they stay, since the commit may have landed.
    pub async fn commit(mut self) -> Result<u64> {
        let outcome = self.attempt().await;
        if outcome.as_ref().is_err_and(|error| !error.is_outcome_unknown()) {
            self.abandon().await;
        }
        outcome
    }

    /// Commits, and keeps the files for another attempt if that is refused.
    pub async fn attempt(&mut self) -> Result<u64> {
        self.location().require_conditional_writes().await?;
        let table = self.table.clone();
        let _turn = table.commit_lock.lock().await;
        if let Some(base) = &self.base {
            self.require_ancestor(base).await?;
        } else {
            let failure = match self.commit_first().await {
                Ok(version) => return Ok(version),
                Err(failure) => failure,
            };
            // Lance has many words for losing the race for version 1, so storage is asked instead.
            let winner = self.table.latest().await?.ok_or(failure)?;
            if self.is_part_of(&winner).await? {
                return Ok(1);
            }
            self.build_on(winner)?;
        }
        let read_version = self.base.as_ref().map_or(0, |base| base.version_id());
        let fragments = self.fragments.clone();
        let operation = match (self.mode, &self.schema) {
            (WriteMode::Overwrite, Some(schema)) => overwrite(schema, fragments),
            _ if self.thinned.is_empty() && self.emptied.is_empty() => {
                Operation::Append { fragments }
            }
            _ => Operation::Update {
                removed_fragment_ids: self.emptied.clone(),
                updated_fragments: self.thinned.clone(),
                new_fragments: fragments,
                fields_modified: Vec::new(),
                compacted_sstables: Vec::new(),
                // No index covers the new fragments.
                fields_for_preserving_frag_bitmap: self.field_ids(),
                update_mode: Some(UpdateMode::RewriteRows),
                inserted_rows_filter: None,
                updated_fragment_offsets: None,
            },
        };
        let guard =
            CommitConditions { renumbers: self.mode == WriteMode::Overwrite, ..self.guard.clone() };
        let commit = CommitBuilder::new(self.destination())
            .with_commit_handler(guard.handler(read_version))
            .with_skip_auto_cleanup(true);
        let dataset = commit.execute(Transaction::new(read_version, operation, None)).await?;
        Ok(self.table.keep(dataset)?.version_id())
    }

    fn field_ids(&self) -> Vec<u32> {
        let fields = self.base.iter().flat_map(|base| base.schema().fields_pre_order());
        fields.map(|field| field.id.cast_unsigned()).collect()
    }

    /// Refuses to build on a version of a table or branch that has since been dropped and made anew.
    async fn require_ancestor(&self, base: &Dataset) -> Result<()> {
        let branch = Revision::on_branch(base.manifest().branch.as_deref())?;
        let replaced = || Error::conflict("the table was replaced during this write; try again");
        let is_base =
            |now: &Dataset| now.manifest().timestamp_nanos == base.manifest().timestamp_nanos;
        let latest = open_revision(&self.table, &branch).await?.ok_or_else(replaced)?;
        let follows = if latest.version_id() > base.version_id() {
            // If that version was pruned, nothing shows that this is still the same table.
            found(Box::pin(latest.checkout_version(base.version_id())).await)?
                .is_some_and(|now| is_base(&now))
        } else {
            is_base(&latest)
        };
        follows.then_some(()).ok_or_else(replaced)
    }

    async fn commit_first(&self) -> Result<u64> {
        let schema = self.schema.as_ref().ok_or_else(lost_race)?;
        // Lance creates a dataset with an overwrite, which would replace a racing creator's rows.
        let guard = CommitConditions { exact: true, renumbers: true, ..self.guard.clone() };
        let commit = CommitBuilder::new(self.destination())
            .with_session(self.table.access.session.clone())
            .with_commit_handler(guard.handler(0))
            .enable_v2_manifest_paths(true)
            .with_skip_auto_cleanup(true)
            .with_max_retries(0);
        let transaction = Transaction::new(0, overwrite(schema, self.fragments.clone()), None);
        // This dataset holds the restricted handler, so it is not kept for later writes.
        Ok(commit.execute(transaction).await?.version_id())
    }

    /// Whether version 1 is this draft's own, committed by a try that seemed to fail.
    async fn is_part_of(&self, dataset: &Dataset) -> Result<bool> {
        let Some(own) = self.fragments.first() else {
            return Ok(false);
        };
        let first = found(Box::pin(dataset.checkout_version(1)).await)?;
        let paths = |fragment: &Fragment| {
            fragment.files.iter().map(|file| file.path.clone()).collect::<Vec<_>>()
        };
        Ok(first.is_some_and(|first| first.fragments().first().map(paths) == Some(paths(own))))
    }

    fn build_on(&mut self, winner: Arc<Dataset>) -> Result<()> {
        let fits = |schema: &Schema| difference(winner.schema(), schema).is_none();
        match self.mode {
            _ if self.guard.exact => return Err(Error::Conflict(Conflict::StaleBase)),
            WriteMode::Create => return Err(lost_race()),
            WriteMode::Append if !self.schema.as_ref().is_none_or(fits) => return Err(lost_race()),
            WriteMode::Append | WriteMode::Overwrite => self.base = Some(winner),
        }
        Ok(())
    }

    /// Deletes the files of a draft that will not be committed. What stays is never read.
    pub async fn abandon(self) {
        self.delete_files(&self.fragments).await;
        if let Some(dir) = self.location().local_dir().filter(|_| self.base.is_none()) {
            // These fail, as they should, if another writer has put anything there.
            let _ = tokio::fs::remove_dir(dir.join("data")).await;
            let _ = tokio::fs::remove_dir(dir).await;
        }
    }

    async fn delete_files(&self, fragments: &[Fragment]) {
        let data = match &self.base {
            Some(base) => base.data_dir(),
            None => self.table.location().path().clone().join("data"),
        };
        let store = self.table.location().store();
        for file in fragments.iter().flat_map(|fragment| &fragment.files) {
            if let Err(cause) = store.delete(&data.clone().join(file.path.as_str())).await {
                tracing::warn!(%cause, "an uncommitted file stays in storage");
            }
        }
    }
}

fn lost_race() -> Error {
    Error::conflict("another writer created the table first; try again")
}

fn overwrite(schema: &Schema, fragments: Vec<Fragment>) -> Operation {
    Operation::Overwrite {
        fragments,
        schema: schema.clone(),
        config_upsert_values: None,
        initial_bases: None,
    }
}
