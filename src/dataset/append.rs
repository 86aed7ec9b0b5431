//! Group commit: appends that wait for one dataset's commit lock share the next version.
//!
//! Each append has written its own files already. It is refused on its own if they no longer fit
//! the schema, or if it repeats a write that has been committed.

use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::transaction as lance_transaction;
use lance_table::format::Fragment;
use tokio::sync::oneshot;

use super::committer::{Committer, replaced};
use super::conflicts::{is_same_version, takes_files_of};
use super::fence::Fence;
use super::manifest_checks::CommitConditions;
use super::operation::{Operation, Proposal};
use super::receipts::{Receipt, receipts_entry};
use super::schema::difference;
use super::store::{DatasetStore, WaitingAppend};
use crate::error::{Error, Result};
use crate::tally::StorageTally;

/// Appends fragments that were written on `base` to the main branch, and returns their version.
/// The commit goes on if the caller stops waiting.
pub async fn append(
    store: &Arc<DatasetStore>,
    base: Arc<Dataset>,
    is_partition: bool,
    fragments: Vec<Fragment>,
    conditions: CommitConditions,
    receipt: Option<Receipt>,
) -> Result<Arc<Dataset>> {
    let (reply, answer) = oneshot::channel();
    let tally = StorageTally::current();
    store.appends.lock().push(WaitingAppend {
        base,
        is_partition,
        fragments,
        conditions,
        receipt,
        tally,
        reply,
    });
    tokio::spawn(commit_next_group(store.clone()));
    answer.await.map_err(|_| Error::internal("a group commit ended without an answer"))?
}

/// Each append spawns this once, and each run takes at least one append, so none is left waiting.
async fn commit_next_group(store: Arc<DatasetStore>) {
    let mut committer = Committer::lock(&store).await;
    let mut group = AppendGroup(take_group(&mut store.appends.lock()));
    if group.0.is_empty() {
        return;
    }
    let tally: StorageTally = group.0.iter().map(|append| &append.tally).collect();
    let outcome = tally.scope(committer.commit(None, &mut group)).await;
    let outcome = outcome.and_then(|version| version.ok_or_else(replaced));
    for append in group.0 {
        let _ = append.reply.send(outcome.clone());
    }
}

/// Takes the oldest append, and the others for which the committer would make the same checks.
fn take_group(waiting: &mut Vec<WaitingAppend>) -> Vec<WaitingAppend> {
    let Some(first) = waiting.first() else {
        return Vec::new();
    };
    let base = first.base.clone();
    let required = first.conditions.schema.clone();
    let mut receipts: Vec<Receipt> = Vec::new();
    let joins_group = |other: &mut WaitingAppend| {
        let same_schema = match (&required, &other.conditions.schema) {
            (Some(a), Some(b)) => difference(a, b).is_none(),
            (a, b) => a.is_none() && b.is_none(),
        };
        // A later base of the same dataset needs no check that the oldest does not.
        let first_file = |it: &Dataset| it.fragments().first().map(|it| it.files.clone());
        let same_dataset = is_same_version(&base, &other.base)
            || (first_file(&base).is_some() && first_file(&base) == first_file(&other.base));
        let same_fence = Fence::of(base.manifest()) == Fence::of(other.base.manifest());
        // A second append with one key waits for the next group, and finds the first's receipt.
        let is_repeat =
            other.receipt.as_ref().is_some_and(|own| receipts.iter().any(|it| it.has_key_of(own)));
        let joins = same_schema && same_dataset && same_fence && !is_repeat;
        if joins {
            receipts.extend(other.receipt.clone());
        }
        joins
    };
    waiting.extract_if(.., joins_group).collect()
}

struct AppendGroup(Vec<WaitingAppend>);

#[async_trait]
impl Operation for AppendGroup {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let head = head.ok_or_else(replaced)?;
        for append in std::mem::take(&mut self.0) {
            match require_applicable(&append, head) {
                Ok(()) => self.0.push(append),
                Err(refusal) => drop(append.reply.send(Err(refusal))),
            }
        }
        let Some(first) = self.0.first() else {
            return Ok(None);
        };
        let mut conditions = first.conditions.clone();
        conditions.notes.extend(self.0.iter().flat_map(|it| it.conditions.notes.clone()));
        let receipts = self.0.iter().filter_map(|it| it.receipt.as_ref());
        conditions.notes.extend(receipts_entry(Some(head.as_ref()), receipts));
        let fragments = self.0.iter().flat_map(|it| it.fragments.clone()).collect();
        Ok(Some(Proposal {
            operation: lance_transaction::Operation::Append { fragments },
            conditions,
            staged_on: Some(first.base.clone()),
        }))
    }

    fn expected_head(&self) -> Option<&Arc<Dataset>> {
        self.0.first().filter(|first| first.is_partition).map(|first| &first.base)
    }
}

fn require_applicable(append: &WaitingAppend, head: &Dataset) -> Result<()> {
    if let Some(receipt) = &append.receipt {
        receipt.require_new(head)?;
    }
    takes_files_of(head.schema(), append.base.schema()).then_some(()).ok_or_else(schema_changed)
}

pub fn schema_changed() -> Error {
    Error::conflict("the table's schema was changed during this write; try again")
}
