//! Group commit: appends that wait for one dataset's commit lock share the next version.
//!
//! Each has written its own files already, and is refused on its own if they no longer fit.

use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::transaction as lance_transaction;
use lance_table::format::Fragment;
use tokio::sync::oneshot;

use super::committer::{Committer, replaced};
use super::conditions::CommitConditions;
use super::conflicts::{is_same_version, takes_files_of};
use super::fence::Fence;
use super::operation::{Operation, Proposal};
use super::schema::difference;
use super::store::{DatasetStore, WaitingAppend};
use crate::error::{Error, Result};

/// Appends fragments that were written on `base` to the main branch, and returns their version.
/// The commit goes on if the caller stops waiting.
pub async fn append(
    store: &Arc<DatasetStore>,
    base: Arc<Dataset>,
    fragments: Vec<Fragment>,
    conditions: CommitConditions,
) -> Result<Arc<Dataset>> {
    let (reply, answer) = oneshot::channel();
    store.appends.lock().push(WaitingAppend { base, fragments, conditions, reply });
    tokio::spawn(commit_next_group(store.clone()));
    answer.await.map_err(|_| Error::internal("a group commit ended without an answer"))?
}

/// Each append starts one of these and each takes at least one, so none is left waiting.
async fn commit_next_group(store: Arc<DatasetStore>) {
    let mut committer = Committer::lock(&store).await;
    let mut group = AppendGroup(take_group(&mut store.appends.lock()));
    if group.0.is_empty() {
        return;
    }
    let outcome = committer.commit(None, &mut group).await;
    let outcome = outcome.and_then(|version| version.ok_or_else(replaced));
    for append in group.0 {
        let _ = append.reply.send(outcome.clone());
    }
}

/// The oldest append and those that the same checks stand for.
fn take_group(waiting: &mut Vec<WaitingAppend>) -> Vec<WaitingAppend> {
    let Some(first) = waiting.first() else {
        return Vec::new();
    };
    let base = first.base.clone();
    let required = first.conditions.schema.clone();
    let is_alike = |other: &mut WaitingAppend| {
        let same_schema = match (&required, &other.conditions.schema) {
            (Some(a), Some(b)) => difference(a, b).is_none(),
            (a, b) => a.is_none() && b.is_none(),
        };
        // A later base of the same dataset needs no check that the oldest does not.
        let first_file = |it: &Dataset| it.fragments().first().map(|it| it.files.clone());
        let same_dataset = is_same_version(&base, &other.base)
            || (first_file(&base).is_some() && first_file(&base) == first_file(&other.base));
        same_schema
            && same_dataset
            && Fence::of(base.manifest()) == Fence::of(other.base.manifest())
    };
    waiting.extract_if(.., is_alike).collect()
}

struct AppendGroup(Vec<WaitingAppend>);

#[async_trait]
impl Operation for AppendGroup {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let head = head.ok_or_else(replaced)?;
        let is_misfit = |it: &mut WaitingAppend| !takes_files_of(head.schema(), it.base.schema());
        for misfit in self.0.extract_if(.., is_misfit) {
            let _ = misfit.reply.send(Err(schema_changed()));
        }
        let Some(first) = self.0.first() else {
            return Ok(None);
        };
        let mut conditions = first.conditions.clone();
        conditions.notes.extend(self.0.iter().flat_map(|it| it.conditions.notes.clone()));
        let fragments = self.0.iter().flat_map(|it| it.fragments.clone()).collect();
        Ok(Some(Proposal {
            operation: lance_transaction::Operation::Append { fragments },
            conditions,
            staged_on: Some(first.base.clone()),
        }))
    }
}

pub fn schema_changed() -> Error {
    Error::conflict("the table's schema was changed during this write; try again")
}
