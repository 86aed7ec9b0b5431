//! What the committer takes: an operation, which checks its conditions against the head and then
//! proposes the next version.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::transaction::{self as lance_transaction, UpdateMap};

use super::manifest_checks::CommitConditions;
use crate::error::Result;

#[async_trait]
pub trait Operation: Send {
    /// Proposes the version after `head`, or nothing if there is nothing to commit. It is called
    /// under the commit lock, and again with the new head whenever another writer came first.
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>>;

    /// The head that the operation's own request has found, if it can be tried on that first.
    fn expected_head(&self) -> Option<&Arc<Dataset>> {
        None
    }
}

#[derive(Clone)]
pub struct Proposal {
    pub operation: lance_transaction::Operation,
    pub conditions: CommitConditions,
    /// The head when the first of the operation's files was written.
    pub staged_on: Option<Arc<Dataset>>,
}

impl Proposal {
    /// For an operation that brings no new file.
    pub fn of(operation: lance_transaction::Operation) -> Self {
        Self { operation, conditions: CommitConditions::default(), staged_on: None }
    }

    /// Sets keys of the dataset's config, and removes those with no value.
    pub fn config(entries: HashMap<String, Option<String>>) -> Self {
        let update_entries = entries.into_iter().map(Into::into).collect();
        Self::of(lance_transaction::Operation::UpdateConfig {
            config_updates: Some(UpdateMap { update_entries, replace: false }),
            table_metadata_updates: None,
            schema_metadata_updates: None,
            field_metadata_updates: HashMap::new(),
        })
    }
}

/// A proposal by itself holds on any head.
#[async_trait]
impl Operation for Proposal {
    async fn prepare(&mut self, _: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        Ok(Some(self.clone()))
    }
}
