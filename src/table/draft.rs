//! Writing rows: data files first, then one commit that makes them all visible.

use std::num::NonZeroUsize;
use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::transaction::{Operation, Transaction};
use lance::dataset::{CommitBuilder, InsertBuilder, WriteDestination, WriteParams};
use lance_core::datatypes::Schema;
use lance_table::format::{self, Fragment, IndexMetadata, Manifest};
use lance_table::io::commit::{
    CommitError, CommitHandler, ManifestLocation, ManifestNamingScheme, ManifestWriter,
};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::handle::{Revision, Table, found};
use super::rows::Rows;
use super::schema::difference;
use crate::error::{Error, Result};
use crate::storage::{LanceAccess, Location};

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
pub struct Draft {
    table: Arc<Table>,
    base: Option<Arc<Dataset>>,
    mode: WriteMode,
    /// The schema that the files were written with, unless they follow that of `base`.
    schema: Option<Schema>,
    fragments: Vec<Fragment>,
    /// The most rows in a fragment, if not Lance's default.
    pub rows_per_file: Option<NonZeroUsize>,
}

impl Draft {
    /// `base` is the version to build on, if the table has one.
    pub fn new(table: Arc<Table>, base: Option<Arc<Dataset>>, mode: WriteMode) -> Self {
        Self { table, base, mode, schema: None, fragments: Vec::new(), rows_per_file: None }
    }

    /// Refuses a draft whose commit would give the table a schema other than `required`.
    pub fn require_schema(&self, required: &Schema) -> Result<()> {
        match self.schema.as_ref().and_then(|schema| difference(schema, required)) {
            None => Ok(()),
            Some(difference) => Err(Error::Unsupported(format!(
                "Lance would not keep the namespace's schema in this partition: {difference}"
            ))),
        }
    }

    pub fn num_rows(&self) -> usize {
        self.fragments.iter().filter_map(|fragment| fragment.physical_rows).sum()
    }

    pub async fn write(&mut self, rows: Rows) -> Result<()> {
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
        let written = rows.feed(|stream| Box::pin(insert.execute_uncommitted_stream(stream)));
        match written.await?.operation {
            Operation::Append { fragments } => self.fragments.extend(fragments),
            Operation::Overwrite { fragments, schema, .. } => {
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
    pub async fn move_to(&mut self, table: Arc<Table>) -> Result<()> {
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
        if let Err(refusal) = self.location().require_conditional_writes().await {
            self.abandon().await;
            return Err(refusal);
        }
        let table = self.table.clone();
        let _turn = table.commit_turn.lock().await;
        let outcome = self.try_commit().await;
        if matches!(outcome, Err(Error::Conflict(_))) {
            self.abandon().await;
        }
        outcome
    }

    async fn try_commit(&mut self) -> Result<u64> {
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
            _ => Operation::Append { fragments },
        };
        let commit = CommitBuilder::new(self.destination()).with_skip_auto_cleanup(true);
        let dataset = commit.execute(Transaction::new(read_version, operation, None)).await?;
        Ok(self.table.keep(dataset)?.version_id())
    }

    /// Refuses to build on a version of a table or branch that has since been dropped and made anew.
    async fn require_ancestor(&self, base: &Dataset) -> Result<()> {
        let branch = Revision::on_branch(base.manifest().branch.as_deref())?;
        let replaced =
            || Error::Conflict("the table was replaced during this write; try again".into());
        let is_base =
            |now: &Dataset| now.manifest().timestamp_nanos == base.manifest().timestamp_nanos;
        let latest = self.table.open(&branch).await?.ok_or_else(replaced)?;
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
        let commit = CommitBuilder::new(self.destination())
            .with_session(self.table.access.session.clone())
            .with_commit_handler(Arc::new(FirstVersionOnly))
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
            WriteMode::Create => return Err(lost_race()),
            WriteMode::Append if !self.schema.as_ref().is_none_or(fits) => return Err(lost_race()),
            WriteMode::Append | WriteMode::Overwrite => self.base = Some(winner),
        }
        Ok(())
    }

    /// Deletes the files of a draft that will not be committed. What stays is never read.
    pub async fn abandon(self) {
        let data = match &self.base {
            Some(base) => base.data_dir(),
            None => self.table.location().path().clone().join("data"),
        };
        let store = self.table.location().store();
        for file in self.fragments.iter().flat_map(|fragment| &fragment.files) {
            if let Err(cause) = store.delete(&data.clone().join(file.path.as_str())).await {
                tracing::warn!(%cause, "an uncommitted file stays in storage");
            }
        }
        if let Some(dir) = self.location().local_dir().filter(|_| self.base.is_none()) {
            // These fail, as they should, if another writer has put anything there.
            let _ = tokio::fs::remove_dir(dir.join("data")).await;
            let _ = tokio::fs::remove_dir(dir).await;
        }
    }
}

fn lost_race() -> Error {
    Error::Conflict("another writer created the table first; try again".into())
}

fn overwrite(schema: &Schema, fragments: Vec<Fragment>) -> Operation {
    Operation::Overwrite {
        fragments,
        schema: schema.clone(),
        config_upsert_values: None,
        initial_bases: None,
    }
}

/// Lance creates a dataset with an overwrite, which would replace the rows of a racing creator.
#[derive(Debug)]
struct FirstVersionOnly;

#[async_trait]
impl CommitHandler for FirstVersionOnly {
    async fn commit(
        &self,
        manifest: &mut Manifest,
        indices: Option<Vec<IndexMetadata>>,
        base: &Path,
        store: &lance_io::object_store::ObjectStore,
        writer: ManifestWriter,
        naming: ManifestNamingScheme,
        transaction: Option<format::Transaction>,
    ) -> Result<ManifestLocation, CommitError> {
        if manifest.version != 1 {
            return Err(CommitError::CommitConflict);
        }
        let handler = LanceAccess::commit_handler();
        handler.commit(manifest, indices, base, store, writer, naming, transaction).await
    }
}
