//! Creating and deleting branches. A branch is a file in `_refs` and a dataset under `tree/`.
//!
//! The file is written first and deleted last. So one of several racing creators wins, and whatever
//! a crash leaves is listed and can be deleted.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::Utc;
use lance::Dataset;
use lance::dataset::refs::{BranchContents, BranchIdentifier, TagContents};
use lance::dataset::transaction as lance_transaction;
use lance_table::io::commit::VERSIONS_DIR;

use super::collector::delete_folder;
use super::commit_info::CommitInfo;
use super::committer::{commit, replaced};
use super::lance_compat::is_lance_folder;
use super::operation::{Operation, Proposal};
use super::refs::{all_refs, create_ref, has_ref, manifest_size, read_ref, remove_ref};
use super::revision::RefKind;
use super::store::DatasetStore;
use crate::error::{Error, Result};

pub async fn create_branch(
    store: &Arc<DatasetStore>,
    name: &str,
    source: &Dataset,
) -> Result<CommitInfo> {
    RefKind::Branch.check_new(name)?;
    let has_versions = store.find_head(Some(name)).await?.is_some();
    if has_versions && !has_ref(store, RefKind::Branch, name).await? {
        return Err(Error::InvalidState(format!(
            "a client has left files of a branch {name:?}; clear them with DeleteTableBranch"
        )));
    }
    if !create_ref(store, RefKind::Branch, name, &branch_contents(store, source).await?).await? {
        return Err(Error::BranchExists(name.into()));
    }
    match commit(store, Some(name), &mut ShallowClone { name, source }).await {
        Ok(version) => Ok(CommitInfo::of(&*version.ok_or_else(replaced)?).await),
        // The branch may have its first version, and then must stay listed.
        Err(error) if error.is_outcome_unknown() => Err(error),
        Err(error) => remove_ref(store, RefKind::Branch, name).await.and(Err(error)),
    }
}

/// The file of a new branch that starts at `source`.
async fn branch_contents(store: &DatasetStore, source: &Dataset) -> Result<BranchContents> {
    let parent = source.manifest().branch.as_deref();
    if let Some(name) = parent {
        let contents: Option<BranchContents> = read_ref(store, RefKind::Branch, name).await?;
        contents.ok_or_else(|| RefKind::Branch.not_found(name))?;
    }
    let lineage = source.branches().get_identifier(parent).await?;
    Ok(BranchContents {
        parent_branch: parent.map(str::to_owned),
        identifier: BranchIdentifier::new(&lineage, source.version_id()),
        parent_version: source.version_id(),
        create_at: Utc::now().timestamp().unsigned_abs(),
        manifest_size: manifest_size(store, source).await?,
        metadata: HashMap::new(),
    })
}

/// A branch's first version, which borrows every file of its source.
struct ShallowClone<'a> {
    name: &'a str,
    source: &'a Dataset,
}

#[async_trait]
impl Operation for ShallowClone<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        if head.is_some() {
            return Err(Error::BranchExists(self.name.into()));
        }
        Ok(Some(Proposal::of(lance_transaction::Operation::Clone {
            is_shallow: true,
            ref_name: self.source.manifest().branch.clone(),
            ref_version: self.source.version_id(),
            ref_path: self.source.uri().into(),
            branch_name: Some(self.name.into()),
        })))
    }
}

pub async fn delete_branch(store: &DatasetStore, name: &str) -> Result<()> {
    RefKind::Branch.check(name)?;
    if !has_ref(store, RefKind::Branch, name).await? {
        store.require_branch(Some(name)).await?;
    }
    let (mut children, mut tags) = tokio::try_join!(
        all_refs::<BranchContents>(store, RefKind::Branch),
        all_refs::<TagContents>(store, RefKind::Tag)
    )?;
    children.retain(|(_, child)| child.parent_branch.as_deref() == Some(name));
    tags.retain(|(_, tag)| tag.branch.as_deref() == Some(name));
    if !children.is_empty() || !tags.is_empty() {
        let children: Vec<_> = children.iter().map(|(name, _)| name).collect();
        let tags: Vec<_> = tags.iter().map(|(name, _)| name).collect();
        return Err(Error::InvalidState(format!(
            "branch {name:?} is needed by the branches {children:?} and the tags {tags:?}; delete those first"
        )));
    }
    let folder = store.branch_folder(Some(name))?;
    delete_folder(&folder.child(VERSIONS_DIR)).await?;
    // The other folders here are branches with longer names.
    let listed = store.access.store.inner.list_with_delimiter(Some(folder.path())).await?;
    for path in &listed.common_prefixes {
        if let Some(own) = path.filename().filter(|it| is_lance_folder(it)) {
            delete_folder(&folder.join(own)?).await?;
        }
    }
    remove_ref(store, RefKind::Branch, name).await
}
