//! Restoring: a new version that holds what an earlier one held.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::transaction as lance_transaction;
use lance_core::datatypes::Schema;

use super::committer::replaced;
use super::fence::Fence;
use super::manifest_checks::is_sealed;
use super::operation::{Operation, Proposal};
use super::refs::is_collected;
use super::revision::Revision;
use super::store::DatasetStore;
use crate::error::{Conflict, Error, Result};
use crate::format::{RECEIPTS_KEY, UNPUBLISHED_KEY};

pub struct Restore {
    pub store: Arc<DatasetStore>,
    pub version: u64,
    /// The schema that the restored version must have.
    pub schema: Option<Schema>,
}

#[async_trait]
impl Operation for Restore {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let head = head.ok_or_else(replaced)?;
        if is_sealed(head.manifest()) {
            return Err(Error::Conflict(Conflict::Sealed));
        }
        if is_collected(&self.store, head, self.version).await? {
            return Err(Revision::at(self.version).not_found());
        }
        let mut proposal =
            Proposal::of(lance_transaction::Operation::Restore { version: self.version });
        proposal.conditions.schema.clone_from(&self.schema);
        proposal.conditions.notes = history_notes(head);
        Ok(Some(proposal))
    }
}

/// The config keys that describe a dataset's history and not its rows. Lance restores the whole
/// config, so these must be carried over from the head.
pub fn history_notes(head: &Dataset) -> HashMap<String, String> {
    let mut notes = Fence::of(head.manifest()).to_config();
    for key in [UNPUBLISHED_KEY, RECEIPTS_KEY] {
        notes.extend(head.config().get(key).map(|it| (key.into(), it.clone())));
    }
    notes
}
