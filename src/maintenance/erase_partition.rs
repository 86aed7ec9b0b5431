//! Removing every trace of deleted rows from one partition, while others go on writing to it.
//!
//! A deleted row stays in its data file, in dictionaries, in the terms and centroids of indexes, and in older
//! versions. This rewrites the first three and collects the last. A copy that a failed write left in
//! an uncommitted file goes with the later [`sweep_orphans`](super::prune::sweep_orphans).

use std::collections::BTreeSet;

use super::prune::{RaiseFence, condemn, millis_ago};
use crate::catalog::{self, TableHandle};
use crate::data::{self, held_by};
use crate::dataset::{self, Revision};
use crate::error::{Conflict, Error, Result};
use crate::retry::Retry;
use crate::runtime::run_build;

/// An erasure names no version, so one that it misses has been collected by another meanwhile.
pub fn lost_version_as_conflict(error: Error) -> Error {
    match error {
        Error::VersionNotFound(_) => Error::Conflict(Conflict::StaleBase),
        other => other,
    }
}

/// Refuses if a tag or a branch may hold rows that the handle selects.
pub async fn require_no_ref(handle: &TableHandle) -> Result<()> {
    match dataset::ref_holding(&*handle.store()?, handle.mask()).await? {
        Some(reference) if handle.role.is_some() => Err(held_by(&reference)),
        // A tag or branch of a shared partition may be named after another tenant.
        Some(_) => Err(held_by("tag or branch of a shared partition")),
        None => Ok(()),
    }
}

/// Erases the rows that have been deleted so far. `deleted_after` is a version from before the
/// caller's delete, so that a restore which has undone that delete is noticed.
pub async fn erase_deleted_rows(selected: &TableHandle, deleted_after: Option<u64>) -> Result<()> {
    let handle = selected.refreshed().await?;
    let store = handle.store()?;
    if handle.head().await?.is_none() {
        return Ok(());
    }
    data::merge_wal(&handle).await?;
    dataset::delete_wal(&store).await?;
    store.cancel_rewrites().await;
    let no_compaction = store.optimize_lock.clone().lock_owned().await;
    let selected = selected.clone();
    let erase = async move {
        let _no_compaction = no_compaction;
        Box::pin(data::repack(&handle)).await?;
        rewrite_fragments(&handle).await?;
        let mut rebuilt = BTreeSet::new();
        let mut retry = Retry::contended();
        let (garbage, referenced) = loop {
            rebuild_indexes(&handle, &mut rebuilt).await?;
            let orphans_before = millis_ago(store.options.orphan_grace);
            let raise =
                RaiseFence { keep_from: None, orphans_before, rebuilt: Some(rebuilt.clone()) };
            match condemn(&handle, raise).await {
                Err(stale @ Error::Conflict(Conflict::StaleBase)) => retry.pause(stale).await?,
                condemned => break condemned?,
            }
        };
        let rollbacks = rollbacks(&handle).await?;
        let is_undoing = |version: &u64| {
            deleted_after.is_some_and(|it| *version > it) && !rollbacks.contains(version)
        };
        let was_restored = garbage.restores.iter().any(is_undoing);
        garbage.delete(&store).await?;
        if was_restored {
            return Err(Error::conflict("the table was restored during this erasure; try again"));
        }
        if referenced.is_empty() { Ok(()) } else { require_no_ref(&selected).await }
    };
    run_build(erase).await
}

/// The versions with which an atomic namespace has taken back unpublished ones.
async fn rollbacks(handle: &TableHandle) -> Result<Vec<u64>> {
    let head = data::open_for_change(handle, &Revision::default()).await?;
    Ok(catalog::unpublished(&head).into_iter().map(|(_, last)| last + 1).collect())
}

/// Rewrites the fragments that have deleted rows now. Those that others delete from later may stay.
async fn rewrite_fragments(handle: &TableHandle) -> Result<()> {
    let main = Revision::default();
    let stale = &dataset::files_with_deleted_rows(&*data::open_for_change(handle, &main).await?);
    if stale.is_empty() {
        return Ok(());
    }
    let rewrite = |dataset| dataset::rewrite_fragments(dataset, stale);
    data::commit_with_lance(handle, &main, Retry::contended(), rewrite).await?;
    let left = dataset::files_with_deleted_rows(&*data::open_for_change(handle, &main).await?);
    if !left.is_disjoint(stale) {
        return Err(Error::conflict("deleted rows came back during this erasure; try again"));
    }
    Ok(())
}

async fn rebuild_indexes(handle: &TableHandle, rebuilt: &mut BTreeSet<String>) -> Result<()> {
    let main = Revision::default();
    let head = data::open_for_change(handle, &main).await?;
    for name in dataset::index_names(&head).await? {
        if rebuilt.contains(&name) {
            continue;
        }
        let rebuild = |dataset| dataset::rebuild_index(dataset, &name);
        let (_, is_clean) =
            data::commit_with_lance(handle, &main, Retry::contended(), rebuild).await?;
        if !is_clean {
            // Too few rows are left to train it on. Maintenance builds it again once there are.
            data::drop_index_if_any(&handle.refreshed().await?, &name).await?;
        }
        rebuilt.insert(name);
    }
    Ok(())
}
