//! Creating and deleting branches. A branch is a file in `_refs` and a dataset under `tree/`.
//!
//! The file is written first and deleted last. So one of several racing creators wins, and whatever
//! a crash leaves is listed and can be deleted.

use chrono::Utc;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::CommitBuilder;
use lance::dataset::refs::{BranchContents, BranchIdentifier, TagContents};
use lance::dataset::transaction::{Operation, Transaction};
use lance_table::io::commit::VERSIONS_DIR;
use serde::de::DeserializeOwned;

use super::commit_info::CommitInfo;
use super::refs::{READS_AT_ONCE, has_ref, read_ref, ref_names, ref_path, remove_ref};
use super::revision::{RefKind, is_lance_folder};
use super::store::DatasetStore;
use crate::error::{Error, Result};
use crate::storage::LanceAccess;

pub async fn create_branch(
    store: &DatasetStore,
    name: &str,
    source: &Dataset,
) -> Result<CommitInfo> {
    RefKind::Branch.check_new(name)?;
    let has_versions = store.head(&store.chain(Some(name))?).await?.is_some();
    if has_versions && !has_ref(store, RefKind::Branch, name).await? {
        return Err(Error::InvalidState(format!(
            "a client has left files of a branch {name:?}; clear them with DeleteTableBranch"
        )));
    }
    let contents = serde_json::to_vec_pretty(&branch_contents(store, source).await?);
    let file = ref_path(store, RefKind::Branch, name);
    if !store.create(&file, contents.map_err(Error::internal)?).await? {
        return Err(Error::BranchExists(name.into()));
    }
    match shallow_clone(store, name, source).await {
        Ok(dataset) => Ok(CommitInfo::of(&dataset).await),
        Err(error) => {
            remove_ref(store, RefKind::Branch, name).await?;
            Err(error)
        }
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
    let size = store.access.store.size(&source.manifest_location().path).await?;
    Ok(BranchContents {
        parent_branch: parent.map(str::to_owned),
        identifier: BranchIdentifier::new(&lineage, source.version_id()),
        parent_version: source.version_id(),
        create_at: Utc::now().timestamp().unsigned_abs(),
        manifest_size: size.try_into().map_err(Error::internal)?,
        metadata: std::collections::HashMap::new(),
    })
}

/// Lance's own `create_branch` would do this in a default session, outside the confined store.
async fn shallow_clone(store: &DatasetStore, name: &str, source: &Dataset) -> Result<Dataset> {
    let operation = Operation::Clone {
        is_shallow: true,
        ref_name: source.manifest().branch.clone(),
        ref_version: source.version_id(),
        ref_path: source.uri().into(),
        branch_name: Some(name.into()),
    };
    let uri = format!("{}/tree/{name}", store.access.uri);
    let commit = CommitBuilder::new(uri.as_str())
        .with_session(store.access.session.clone())
        .with_commit_handler(LanceAccess::commit_handler())
        .with_skip_auto_cleanup(true);
    let transaction = Transaction::new(source.version_id(), operation, None);
    match commit.execute(transaction).await {
        Err(lance::Error::DatasetAlreadyExists { .. }) => Err(Error::BranchExists(name.into())),
        outcome => Ok(outcome?),
    }
}

pub async fn delete_branch(store: &DatasetStore, name: &str) -> Result<()> {
    RefKind::Branch.check(name)?;
    if !has_ref(store, RefKind::Branch, name).await? {
        store.require_branch(Some(name)).await?;
    }
    let (children, tags) = tokio::try_join!(
        refs_on(store, name, RefKind::Branch, |it: BranchContents| it.parent_branch),
        refs_on(store, name, RefKind::Tag, |it: TagContents| it.branch),
    )?;
    if !children.is_empty() || !tags.is_empty() {
        return Err(Error::InvalidState(format!(
            "branch {name:?} is needed by the branches {children:?} and the tags {tags:?}; delete those first"
        )));
    }
    // The other folders here are branches with longer names.
    let (chain, objects) = (store.chain(Some(name))?, &store.access.store.inner);
    chain.child(VERSIONS_DIR).delete_all().await?;
    let listed = objects.list_with_delimiter(Some(chain.path())).await?;
    for folder in &listed.common_prefixes {
        if let Some(folder) = folder.filename().filter(|it| is_lance_folder(it)) {
            chain.join(folder)?.delete_all().await?;
        }
    }
    remove_ref(store, RefKind::Branch, name).await
}

/// The tags or branches that rest on `branch`. A damaged one rests on nothing.
async fn refs_on<T: DeserializeOwned>(
    store: &DatasetStore,
    branch: &str,
    kind: RefKind,
    base: fn(T) -> Option<String>,
) -> Result<Vec<String>> {
    let reads = stream::iter(ref_names(store, kind).await?).map(|name| async move {
        match read_ref(store, kind, &name).await {
            Ok(it) => Ok((it.and_then(base).as_deref() == Some(branch)).then_some(name)),
            Err(Error::InvalidState(_)) => Ok(None),
            Err(error) => Err(error),
        }
    });
    let names: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
    Ok(names.into_iter().flatten().collect())
}
