//! Branches and restoring, on one whole dataset.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::refs::BranchContents;

use super::commit::{Base, commit_on_head, commit_with_lance};
use crate::catalog::{TableHandle, only_declared};
use crate::dataset::{self, CommitInfo, RefKind, Revision};
use crate::error::{Conflict, Error, Result};
use crate::format::UNPUBLISHED_KEY;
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
    if handle.partition_of.is_none() || !branch.is_latest() {
        let restore = |mut dataset| async move {
            dataset::restore(&mut dataset, version).await.map(|()| (dataset, ()))
        };
        return Ok(commit_with_lance(handle, &branch, restore).await?.0);
    }
    let restored = commit_on_head(handle, |base| restore_on(handle, base, version)).await?;
    let restored =
        dataset::open_revision(&*handle.store()?, &Revision { version: restored, ..branch })
            .await?;
    Ok(CommitInfo::of(&*restored.ok_or_else(only_declared)?).await)
}

/// Restores a version of a partition, but for what the server has noted in it since.
pub async fn restore_on(
    handle: &TableHandle,
    Base { dataset, mut guard, .. }: Base,
    version: u64,
) -> Result<Option<u64>> {
    let head = dataset.ok_or_else(only_declared)?;
    if dataset::is_sealed(head.manifest()) {
        return Err(Error::Conflict(Conflict::Sealed));
    }
    let noted = head.config().get_key_value(UNPUBLISHED_KEY);
    guard.notes.extend(noted.map(|(key, value)| (key.clone(), value.clone())));
    let mut dataset = dataset::open_with_conditions(&*handle.store()?, &head, &guard).await?;
    dataset::restore(&mut dataset, version).await.map(|()| Some(dataset.version_id()))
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
    dataset::create_branch(&*handle.store()?, name, &source).await
}

pub async fn delete_branch(handle: &TableHandle, name: &str) -> Result<()> {
    handle.require_unpinned()?;
    dataset::delete_branch(&*handle.store()?, name).await
}

/// The version that a tag or branch is to point at.
pub async fn open_for_ref(handle: &TableHandle, revision: &Revision) -> Result<Arc<Dataset>> {
    handle.require_unpinned()?;
    handle.written(revision).await
}
