//! Restoring, tagging and branching one whole dataset.

use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::refs::BranchContents;

use super::alter_partition::add_late_columns;
use super::atomic::commit_any_schema;
use super::commit::commit;
use crate::catalog::{TableHandle, only_declared};
use crate::dataset::{
    self, CommitInfo, Fence, Operation, Proposal, RefKind, Restore, Revision, Safeguard,
};
use crate::error::{Error, Result};
use crate::page::{Page, Paging};

/// Restores a version of a branch. The latest version of a partition need not have the
/// namespace's schema: this is how one that got out of line is brought back.
pub async fn restore(handle: &TableHandle, revision: &Revision) -> Result<CommitInfo> {
    handle.require_unpinned()?;
    let old = handle.open(revision).await?.ok_or_else(|| revision.not_found())?;
    let version = old.version_id();
    if let Some(difference) =
        handle.required_schema().and_then(|it| dataset::difference(old.schema(), it))
    {
        return Err(Error::SchemaMismatch(format!(
            "a partition must keep the schema of its namespace, but in version {version} {difference}"
        )));
    }
    let branch = Revision::on_branch(revision.branch.as_deref())?;
    let mut restore = Restore { store: handle.store()?, version, schema: None };
    let restored = if branch.is_latest() {
        restore.schema = handle.required_schema().cloned();
        commit_any_schema(handle, &mut SettledRestore { handle, restore }).await?
    } else {
        commit(handle, &branch, &mut restore).await?
    };
    Ok(CommitInfo::of(&*restored.ok_or_else(only_declared)?).await)
}

/// A restore that is refused while the head has a change of schema that the request has not seen.
struct SettledRestore<'a> {
    handle: &'a TableHandle,
    restore: Restore,
}

#[async_trait]
impl Operation for SettledRestore<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        if let Some(head) = head {
            self.handle.require_settled(head).await?;
        }
        self.restore.prepare(head).await
    }
}

pub async fn list_branches(
    handle: &TableHandle,
    paging: &Paging,
) -> Result<Page<(String, BranchContents)>> {
    dataset::list_refs(&*handle.store()?, RefKind::Branch, paging).await
}

pub async fn create_branch(
    handle: &TableHandle,
    name: &str,
    from: &Revision,
) -> Result<CommitInfo> {
    handle.require_direct_writes()?;
    let source = open_for_ref(handle, from).await?;
    let store = handle.store()?;
    let created = dataset::create_branch(&store, name, &source).await?;
    if let Err(refusal) = require_retained(handle, RefKind::Branch, name, &source).await {
        dataset::delete_branch(&store, name).await?;
        return Err(refusal);
    }
    Ok(created)
}

pub async fn delete_branch(handle: &TableHandle, name: &str) -> Result<()> {
    handle.require_unpinned()?;
    dataset::delete_branch(&*handle.store()?, name).await
}

/// The version that a tag or branch is to point at.
pub async fn open_for_ref(handle: &TableHandle, revision: &Revision) -> Result<Arc<Dataset>> {
    handle.require_unpinned()?;
    if revision.is_latest() {
        Box::pin(add_late_columns(handle)).await?;
    }
    handle.written(revision).await
}

/// Gives a version a new tag.
pub async fn tag_version(handle: &TableHandle, name: &str, version: &Dataset) -> Result<()> {
    let store = handle.store()?;
    dataset::create_tag(&store, name, version).await?;
    let retained = require_retained(handle, RefKind::Tag, name, version).await;
    if retained.is_err() {
        dataset::delete_tag(&store, name).await?;
    }
    retained
}

/// Moves a tag to another version.
pub async fn retag_version(handle: &TableHandle, name: &str, version: &Dataset) -> Result<()> {
    let store = handle.store()?;
    let old = dataset::read_tag(&store, name).await?;
    if old.version == version.version_id() && old.branch == version.manifest().branch {
        return Ok(());
    }
    dataset::move_tag(&store, name, version).await?;
    let retained = require_retained(handle, RefKind::Tag, name, version).await;
    if retained.is_err() {
        // Its old version may be gone by now too, so the tag cannot be put back.
        dataset::delete_tag(&store, name).await?;
    }
    retained
}

/// Refuses a tag or branch that has just been written, if the collector may not have seen it. The
/// collector lists them after committing its fence, so either it sees this one, or this sees that.
async fn require_retained(
    handle: &TableHandle,
    kind: RefKind,
    name: &str,
    version: &Dataset,
) -> Result<()> {
    let store = handle.store()?;
    if version.manifest().branch.is_some() || !store.keeps(Safeguard::VersionFence) {
        return Ok(());
    }
    let head = if handle.is_atomic() {
        handle.refreshed().await?.head().await?
    } else {
        handle.head().await?
    };
    let number = version.version_id();
    if head.is_none_or(|head| number >= Fence::of(head.manifest()).collected_before)
        || dataset::referenced_versions(&store, Some((kind, name))).await?.contains(&number)
    {
        return Ok(());
    }
    Err(Error::conflict(format!(
        "version {number} was pruned meanwhile, so there is no {} {name:?} now; create it again",
        kind.noun()
    )))
}
