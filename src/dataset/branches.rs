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

use super::commit_info::Commit;
use super::refs::{READS_AT_ONCE, RefKind, is_lance_folder};
use super::store::Table;
use crate::error::{Error, Result};
use crate::storage::LanceAccess;

impl Table {
    pub async fn create_branch(&self, name: &str, source: &Dataset) -> Result<Commit> {
        RefKind::Branch.check_new(name)?;
        let has_versions = self.head(&self.chain(Some(name))?).await?.is_some();
        if has_versions && !self.has_ref(RefKind::Branch, name).await? {
            return Err(Error::InvalidState(format!(
                "a client has left files of a branch {name:?}; clear them with DeleteTableBranch"
            )));
        }
        let contents = serde_json::to_vec_pretty(&self.branch_of(source).await?);
        let file = self.ref_path(RefKind::Branch, name);
        if !self.create(&file, contents.map_err(Error::internal)?).await? {
            return Err(Error::BranchExists(name.into()));
        }
        match self.clone_as(name, source).await {
            Ok(dataset) => Ok(Commit::of(&dataset).await),
            Err(error) => {
                self.remove_ref(RefKind::Branch, name).await?;
                Err(error)
            }
        }
    }

    /// The file of a new branch that starts at `source`.
    async fn branch_of(&self, source: &Dataset) -> Result<BranchContents> {
        let parent = source.manifest().branch.as_deref();
        if let Some(name) = parent {
            let contents: Option<BranchContents> = self.read_ref(RefKind::Branch, name).await?;
            contents.ok_or_else(|| RefKind::Branch.not_found(name))?;
        }
        let lineage = source.branches().get_identifier(parent).await?;
        let size = self.access.store.size(&source.manifest_location().path).await?;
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
    async fn clone_as(&self, name: &str, source: &Dataset) -> Result<Dataset> {
        let operation = Operation::Clone {
            is_shallow: true,
            ref_name: source.manifest().branch.clone(),
            ref_version: source.version_id(),
            ref_path: source.uri().into(),
            branch_name: Some(name.into()),
        };
        let uri = format!("{}/tree/{name}", self.access.uri);
        let commit = CommitBuilder::new(uri.as_str())
            .with_session(self.access.session.clone())
            .with_commit_handler(LanceAccess::commit_handler())
            .with_skip_auto_cleanup(true);
        let transaction = Transaction::new(source.version_id(), operation, None);
        match commit.execute(transaction).await {
            Err(lance::Error::DatasetAlreadyExists { .. }) => Err(Error::BranchExists(name.into())),
            outcome => Ok(outcome?),
        }
    }

    pub async fn delete_branch(&self, name: &str) -> Result<()> {
        RefKind::Branch.check(name)?;
        if !self.has_ref(RefKind::Branch, name).await? {
            self.require_branch(Some(name)).await?;
        }
        let (children, tags) = tokio::try_join!(
            self.refs_on(name, RefKind::Branch, |it: BranchContents| it.parent_branch),
            self.refs_on(name, RefKind::Tag, |it: TagContents| it.branch),
        )?;
        if !children.is_empty() || !tags.is_empty() {
            return Err(Error::InvalidState(format!(
                "branch {name:?} is needed by the branches {children:?} and the tags {tags:?}; delete those first"
            )));
        }
        // The other folders here are branches with longer names.
        let (chain, store) = (self.chain(Some(name))?, &self.access.store.inner);
        chain.child(VERSIONS_DIR).delete_all().await?;
        let listed = store.list_with_delimiter(Some(chain.path())).await?;
        for folder in &listed.common_prefixes {
            if let Some(folder) = folder.filename().filter(|it| is_lance_folder(it)) {
                chain.join(folder)?.delete_all().await?;
            }
        }
        self.remove_ref(RefKind::Branch, name).await
    }

    /// The tags or branches that rest on `branch`. A damaged one rests on nothing.
    async fn refs_on<T: DeserializeOwned>(
        &self,
        branch: &str,
        kind: RefKind,
        base: fn(T) -> Option<String>,
    ) -> Result<Vec<String>> {
        let reads = stream::iter(self.ref_names(kind).await?).map(|name| async move {
            match self.read_ref(kind, &name).await {
                Ok(it) => Ok((it.and_then(base).as_deref() == Some(branch)).then_some(name)),
                Err(Error::InvalidState(_)) => Ok(None),
                Err(error) => Err(error),
            }
        });
        let names: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
        Ok(names.into_iter().flatten().collect())
    }
}
