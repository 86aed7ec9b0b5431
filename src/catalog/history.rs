//! Tags, branches and restoring, on one whole dataset.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::refs::{BranchContents, TagContents};

use super::target::Part;
use crate::error::Result;
use crate::page::{Page, Paging};
use crate::table::{Commit, RefKind, Revision};

impl Part {
    pub async fn restore(&self, revision: &Revision) -> Result<Commit> {
        self.require_unpinned()?;
        self.table()?.restore(revision, self.required_schema()).await
    }

    pub async fn tags(&self, paging: &Paging) -> Result<Page<(String, TagContents)>> {
        self.table()?.refs(RefKind::Tag, paging).await
    }

    pub async fn tag(&self, name: &str) -> Result<TagContents> {
        self.table()?.tag(name).await
    }

    pub async fn create_tag(&self, name: &str, at: &Revision) -> Result<()> {
        let dataset = self.to_name(at).await?;
        self.table()?.create_tag(name, &dataset).await
    }

    pub async fn move_tag(&self, name: &str, to: &Revision) -> Result<()> {
        let dataset = self.to_name(to).await?;
        self.table()?.move_tag(name, &dataset).await
    }

    pub async fn delete_tag(&self, name: &str) -> Result<()> {
        self.require_unpinned()?;
        self.table()?.delete_tag(name).await
    }

    pub async fn branches(&self, paging: &Paging) -> Result<Page<(String, BranchContents)>> {
        self.table()?.refs(RefKind::Branch, paging).await
    }

    pub async fn create_branch(&self, name: &str, from: &Revision) -> Result<Commit> {
        let source = self.to_name(from).await?;
        self.table()?.create_branch(name, &source).await
    }

    pub async fn delete_branch(&self, name: &str) -> Result<()> {
        self.require_unpinned()?;
        self.table()?.delete_branch(name).await
    }

    /// The version that a tag or branch is to point at.
    async fn to_name(&self, revision: &Revision) -> Result<Arc<Dataset>> {
        self.require_unpinned()?;
        self.written(revision).await
    }
}
