//! Branches and restoring, on one whole dataset.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::refs::BranchContents;

use super::commit::Base;
use crate::catalog::{Part, UNPUBLISHED, only_declared};
use crate::dataset::{self, Commit, RefKind, Revision};
use crate::error::{Error, Result};
use crate::page::{Page, Paging};

impl Part {
    /// Restores a version of a branch. The latest version of a partition need not have the
    /// namespace's schema: this is how one that got out of line is brought back.
    pub async fn restore(&self, revision: &Revision) -> Result<Commit> {
        self.require_unpinned()?;
        let old = self.open(revision).await?.ok_or_else(|| revision.not_found())?;
        let version = old.version_id();
        if let Some(difference) =
            self.required_schema().and_then(|it| dataset::difference(old.schema(), it))
        {
            return Err(Error::SchemaMismatch(format!(
                "a partition must keep the schema of its namespace, but in version {version} {difference}"
            )));
        }
        let branch = Revision::on_branch(revision.branch.as_deref())?;
        if self.home.is_none() || !branch.is_latest() {
            let restore = |mut dataset| async move {
                dataset::restore(&mut dataset, version).await.map(|()| (dataset, ()))
            };
            return Ok(self.alter(&branch, restore).await?.0);
        }
        let restored = self.advance(|base| self.restore_on(base, version)).await?;
        let restored = self.table()?.open(&Revision { version: restored, ..branch }).await?;
        Ok(Commit::of(&*restored.ok_or_else(only_declared)?).await)
    }

    /// Restores a version of a partition, but for what the server has noted in it since.
    pub async fn restore_on(
        &self,
        Base { dataset, mut guard, .. }: Base,
        version: u64,
    ) -> Result<Option<u64>> {
        let head = dataset.ok_or_else(only_declared)?;
        if dataset::is_sealed(head.manifest()) {
            return Err(Error::sealed());
        }
        let noted = head.config().get_key_value(UNPUBLISHED);
        guard.notes.extend(noted.map(|(key, value)| (key.clone(), value.clone())));
        let mut dataset = self.table()?.guarded(&head, &guard).await?;
        dataset::restore(&mut dataset, version).await.map(|()| Some(dataset.version_id()))
    }

    pub async fn branches(&self, paging: &Paging) -> Result<Page<(String, BranchContents)>> {
        self.table()?.refs(RefKind::Branch, paging).await
    }

    pub async fn create_branch(&self, name: &str, from: &Revision) -> Result<Commit> {
        self.require_direct_writes()?;
        let source = self.to_name(from).await?;
        self.table()?.create_branch(name, &source).await
    }

    pub async fn delete_branch(&self, name: &str) -> Result<()> {
        self.require_unpinned()?;
        self.table()?.delete_branch(name).await
    }

    /// The version that a tag or branch is to point at.
    pub async fn to_name(&self, revision: &Revision) -> Result<Arc<Dataset>> {
        self.require_unpinned()?;
        self.written(revision).await
    }
}
