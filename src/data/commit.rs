//! Committing to a table or partition, under the conditions that the catalog sets for it.
//!
//! Everything here ends in the dataset's committer. In an atomic namespace the new version must
//! then be published as well, which [`commit_any_schema`] does.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use lance::Dataset;

use super::alter_partition::add_late_columns;
use super::atomic::commit_any_schema;
use crate::catalog::{TableHandle, dropped, on_latest_version, only_declared};
use crate::dataset::{
    self, Operation, PendingCommit, Proposal, Reserve, Revision, StagedChange, WriteMode,
};
use crate::error::{Conflict, Error, Result};
use crate::retry::Retry;

/// Commits an operation to a branch. On the main branch of a partition, both the head and the new
/// version must have the namespace's schema. Returns `None` if there was nothing to commit.
pub async fn commit(
    handle: &TableHandle,
    branch: &Revision,
    operation: &mut dyn Operation,
) -> Result<Option<Arc<Dataset>>> {
    if branch.is_latest() {
        Box::pin(add_late_columns(handle)).await?;
        return commit_any_schema(handle, &mut KeepingSchema { handle, operation }).await;
    }
    handle.require_direct_writes()?;
    dataset::commit(&handle.store()?, branch.branch.as_deref(), operation).await
}

struct KeepingSchema<'a> {
    handle: &'a TableHandle,
    operation: &'a mut dyn Operation,
}

#[async_trait]
impl Operation for KeepingSchema<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        if let Some(head) = head {
            self.handle.require_changeable(head).await?;
        }
        let mut proposal = self.operation.prepare(head).await?;
        if let Some((proposal, required)) = proposal.as_mut().zip(self.handle.required_schema()) {
            // The head's is the namespace's, with any columns that a direct writer has added.
            let has_more =
                |head: &&Arc<Dataset>| head.schema().fields.len() > required.fields.len();
            let schema = head.filter(has_more).map_or(required, |head| head.schema());
            proposal.conditions.schema = Some(schema.clone());
        }
        Ok(proposal)
    }

    fn expected_head(&self) -> Option<&Arc<Dataset>> {
        self.operation.expected_head()
    }
}

/// The latest version of a branch, if it takes changes.
async fn head_to_change(handle: &TableHandle, branch: &Revision) -> Result<Option<Arc<Dataset>>> {
    if handle.partition_of.is_none() || !branch.is_latest() {
        handle.require_direct_writes()?;
        return handle.open(branch).await;
    }
    Box::pin(add_late_columns(handle)).await?;
    let head = handle.head().await?;
    if let Some(head) = &head {
        handle.require_changeable(head).await?;
    }
    Ok(head)
}

/// The same for a table that must have been written. An atomic partition's is looked up anew.
pub async fn open_for_change(handle: &TableHandle, branch: &Revision) -> Result<Arc<Dataset>> {
    latest_to_change(handle, branch).await?.ok_or_else(only_declared)
}

/// The same for a change that has found a file missing, because of a drop or a repartition perhaps.
pub async fn reopen_for_change(handle: &TableHandle, branch: &Revision) -> Result<Arc<Dataset>> {
    let head = latest_to_change(handle, branch).await?.ok_or_else(dropped)?;
    if dataset::is_sealed(head.manifest()) {
        return Err(Error::Conflict(Conflict::Sealed));
    }
    Ok(head)
}

async fn latest_to_change(handle: &TableHandle, branch: &Revision) -> Result<Option<Arc<Dataset>>> {
    on_latest_version(handle, |it| async move { head_to_change(&it, branch).await }).await
}

/// Begins a write of rows on top of the latest version of a branch.
pub async fn begin_write(
    handle: &TableHandle,
    branch: &Revision,
    mode: WriteMode,
) -> Result<PendingCommit> {
    let base = match head_to_change(handle, branch).await {
        // The version that the request was resolved to has been replaced and collected since.
        Err(Error::VersionNotFound(_)) if handle.is_atomic() => {
            Some(open_for_change(handle, branch).await?)
        }
        base => base?,
    };
    if base.is_some() && mode == WriteMode::Create {
        return Err(being_created());
    }
    let mut pending = PendingCommit::new(handle.store()?, base, mode);
    // Rows of the namespace's schema would have no values for columns that a direct writer added.
    let base = pending.base().filter(|_| branch.is_latest());
    pending.refusal = base.and_then(|base| handle.require_schema(base).err());
    pending.conditions.schema = handle.required_schema().filter(|_| branch.is_latest()).cloned();
    pending.is_partition = handle.partition_of.is_some();
    Ok(pending)
}

pub fn being_created() -> Error {
    Error::conflict("another request is creating this table; try again")
}

/// Has Lance stage a compaction or a change of indexes on the latest version, and commits it. If it
/// no longer holds by then it is staged again, so `change` may run more than once. Returns the new
/// version, if Lance found anything to do.
pub async fn commit_with_lance<T, F>(
    handle: &TableHandle,
    branch: &Revision,
    mut retry: Retry,
    change: impl Fn(Dataset) -> F,
) -> Result<(Option<Arc<Dataset>>, T)>
where
    F: Future<Output = Result<T>>,
{
    loop {
        let base = open_for_change(handle, branch).await?;
        let reserve = reserve_fragments(handle.clone(), branch.clone());
        let mut staged = StagedChange::new(handle.store()?, base.clone(), Some(reserve));
        let outcome = match staged.stage(&change).await {
            Ok(result) => commit(handle, branch, &mut staged).await.map(|made| (made, result)),
            Err(error) => Err(error),
        };
        staged.finish(&outcome).await;
        let failure = match outcome {
            Err(stale @ Error::Conflict(Conflict::StaleBase)) => stale,
            Err(Error::MissingFile)
                if reopen_for_change(handle, branch).await?.version_id() > base.version_id() =>
            {
                Error::Conflict(Conflict::StaleBase)
            }
            outcome => return outcome,
        };
        retry.pause(failure).await?;
    }
}

fn reserve_fragments(handle: TableHandle, branch: Revision) -> Reserve {
    Box::new(move |mut reservation| {
        let handle = handle.clone();
        let branch = branch.clone();
        async move { commit(&handle, &branch, &mut reservation).await?.ok_or_else(only_declared) }
            .boxed()
    })
}
