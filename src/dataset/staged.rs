//! Changes that Lance works out by itself: compaction, indexes and changes of schema.
//!
//! Lance gets a working copy of one version. It writes its files, and what it takes for its commit
//! is only recorded. The committer then commits that transaction, if it holds on the head.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::transaction::Operation::{Merge, Overwrite, Project, Rewrite};
use lance::dataset::transaction::{self as lance_transaction, Transaction};
use lance::index::DatasetIndexExt;
use lance_index::frag_reuse::FRAG_REUSE_INDEX_NAME;
use lance_table::format::{DETACHED_VERSION_MASK, pb};
use lance_table::io::commit::ManifestLocation;
use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::collector::discard_files;
use super::committer::replaced;
use super::conflicts::holds_on;
use super::lance_compat::{BuiltVersion, VersionSink, require_no_overflow};
use super::manifest_checks::CommitConditions;
use super::manifest_file::TRANSACTIONS_DIR;
use super::operation::{Operation, Proposal};
use super::safeguard::Safeguard;
use super::store::DatasetStore;
use crate::error::{Conflict, Error, Result};
use crate::storage::WrittenFiles;

/// Commits a reservation of fragment ids, which a compaction needs before it can remap indexes.
pub type Reserve = Box<dyn Fn(Proposal) -> BoxFuture<'static, Result<Arc<Dataset>>> + Send + Sync>;

/// One change, from its staging to [`StagedChange::finish`], which must be called.
pub struct StagedChange {
    store: Arc<DatasetStore>,
    recorder: Arc<Recorder>,
    written: WrittenFiles,
    cancelled: CancellationToken,
    _running: TaskTrackerToken,
    pub conditions: CommitConditions,
}

struct Recorder {
    base: Arc<Dataset>,
    reserve: Option<Reserve>,
    operation: Mutex<Option<lance_transaction::Operation>>,
}

impl StagedChange {
    pub fn new(store: Arc<DatasetStore>, base: Arc<Dataset>, reserve: Option<Reserve>) -> Self {
        let (cancelled, running) = store.begin_rewrite();
        Self {
            store,
            recorder: Arc::new(Recorder { base, reserve, operation: Mutex::default() }),
            written: WrittenFiles::default(),
            cancelled,
            _running: running,
            conditions: CommitConditions::default(),
        }
    }

    /// Runs one call of Lance's that commits at most once. An erasure or a drop cancels it.
    pub async fn stage<T, F>(&self, change: impl FnOnce(Dataset) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let base = &self.recorder.base;
        let branch = base.manifest().branch.as_deref();
        let sink: Arc<dyn VersionSink> = self.recorder.clone();
        let copy = self.store.load(branch, base.manifest_location().clone(), Some(sink)).await?;
        let copy = copy.with_object_store(self.store.access.recording_store(&self.written), None);
        let outcome = self.cancelled.run_until_cancelled(Box::pin(change(copy))).await;
        let result = outcome.ok_or(Error::Conflict(Conflict::StaleBase))??;
        let staged = self.recorder.operation.lock().clone();
        if let Some(operation) = staged {
            Box::pin(require_no_overflow(base, &operation)).await?;
        }
        Ok(result)
    }

    /// Deletes the change's files if its commit has failed for certain, and Lance's scratch files.
    pub async fn finish<T>(self, outcome: &Result<T>) {
        let has_failed = outcome.as_ref().is_err_and(|error| !error.is_outcome_unknown())
            || self.recorder.operation.lock().is_none();
        let mut files = self.written.take();
        files.retain(|path| {
            has_failed || path.parts().nth_back(1).is_some_and(|it| it.as_ref() == TRANSACTIONS_DIR)
        });
        discard_files(&self.store, files).await;
    }
}

/// Fails with [`Conflict::StaleBase`] if the change must be staged again.
#[async_trait]
impl Operation for StagedChange {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let Some(operation) = self.recorder.operation.lock().clone() else {
            return Ok(None);
        };
        let base = &self.recorder.base;
        if !holds_on(&operation, base, head.ok_or_else(replaced)?).await?
            && self.store.keeps(Safeguard::RewriteCondition)
        {
            return Err(Error::Conflict(Conflict::StaleBase));
        }
        let conditions = self.conditions.clone();
        Ok(Some(Proposal { operation, conditions, staged_on: Some(base.clone()) }))
    }
}

#[async_trait]
impl VersionSink for Recorder {
    async fn accept(&self, built: BuiltVersion<'_>) -> Result<ManifestLocation> {
        let operation = self.operation_of(&built).await?;
        if matches!(operation, lance_transaction::Operation::ReserveFragments { .. }) {
            let reserve = self.reserve.as_ref();
            let reserve = reserve.ok_or_else(|| Error::internal("an unexpected compaction"))?;
            let reserved = reserve(Proposal::of(operation)).await?;
            built.manifest.max_fragment_id = reserved.manifest().max_fragment_id;
            built.manifest.version = reserved.version_id();
        } else {
            if self.operation.lock().replace(operation).is_some() {
                return Err(Error::internal("one change made two commits"));
            }
            // Lance caches what it has committed by its number, so that must be no real one.
            built.manifest.version = DETACHED_VERSION_MASK | rand::random::<u64>();
        }
        // Or Lance would go on to prune versions by itself.
        built.manifest.config.retain(|key, _| !key.starts_with("lance.auto_cleanup."));
        Ok(ManifestLocation {
            version: built.manifest.version,
            path: built.path,
            size: None,
            naming_scheme: built.naming,
            e_tag: Some("staged".into()),
            identity: None,
        })
    }
}

impl Recorder {
    async fn operation_of(&self, built: &BuiltVersion<'_>) -> Result<lance_transaction::Operation> {
        let stored = if let Some(inline) = &built.transaction {
            inline.inner.clone()
        } else {
            let name = built.manifest.transaction_file.as_deref().unwrap_or_default();
            let path = self.base.branch_location().path.join(TRANSACTIONS_DIR).join(name);
            let file = self.base.object_store(None).await?.inner.get(&path).await?;
            pb::Transaction::decode(file.bytes().await?).map_err(Error::internal)?
        };
        let mut operation = Transaction::try_from(stored)?.operation;
        // Some parts of an operation do not survive being stored.
        match &mut operation {
            Rewrite { frag_reuse_index, .. } => {
                let known = self.base.load_indices().await?;
                let mut new =
                    built.indices.iter().filter(|it| known.iter().all(|old| old.uuid != it.uuid));
                *frag_reuse_index = new.find(|index| index.name == FRAG_REUSE_INDEX_NAME).cloned();
            }
            Merge { schema, .. } | Project { schema, .. } | Overwrite { schema, .. } => {
                schema.metadata.clone_from(&built.manifest.schema.metadata);
                for built in built.manifest.schema.fields_pre_order() {
                    if let Some(field) = schema.mut_field_by_id(built.id) {
                        field.dictionary.clone_from(&built.dictionary);
                    }
                }
            }
            _ => {}
        }
        Ok(operation)
    }
}
