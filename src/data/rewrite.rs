//! Rewriting chosen fragments of a partition, while others go on writing to it.

use super::commit::{begin_write, commit};
use crate::catalog::TableHandle;
use crate::dataset::{self, MaskedDataset, PendingCommit, Revision, WriteMode};
use crate::error::{Conflict, Error, Result};
use crate::retry::Retry;

/// Rewrites the fragments whose dictionaries hold values that none of their rows has.
pub async fn repack(handle: &TableHandle) -> Result<()> {
    let mut retry = Retry::contended();
    loop {
        let handle = handle.refreshed().await?;
        let mut pending = begin_write(&handle, &Revision::default(), WriteMode::Append).await?;
        let Some(base) = pending.base().cloned().filter(|_| pending.repacks_rows()) else {
            return Ok(());
        };
        let staged = async {
            let stale = dataset::fragments_to_repack(&base).await?;
            let rows = MaskedDataset::unmasked(base.clone());
            dataset::stage_rewrite(&rows, &mut pending, stale).await
        };
        let staged = Box::pin(staged).await;
        let failure = match commit_rewrite(&handle, pending, staged).await {
            Err(stale @ Error::Conflict(Conflict::StaleBase)) => stale,
            Err(Error::MissingFile)
                if handle.refreshed().await?.head().await?.map(|head| head.version_id())
                    != Some(base.version_id()) =>
            {
                Error::Conflict(Conflict::StaleBase)
            }
            outcome => return outcome,
        };
        retry.pause(failure).await?;
    }
}

/// Commits a rewrite if it was `staged` and changes anything. Otherwise deletes its files.
pub async fn commit_rewrite(
    handle: &TableHandle,
    mut pending: PendingCommit,
    staged: Result<()>,
) -> Result<()> {
    if staged.is_err() || pending.is_empty() {
        pending.abandon().await;
        return staged;
    }
    let outcome = commit(handle, &Revision::default(), &mut pending).await;
    if outcome.as_ref().is_err_and(|error| !error.is_outcome_unknown()) {
        pending.abandon().await;
    }
    outcome.map(drop)
}
