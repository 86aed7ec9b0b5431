//! Searching a dataset's whole history for rows, to tell whether an erasure has work there.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use lance::Dataset;
use lance_table::format::Fragment;

use super::fence::Fence;
use super::integrity::all_branches;
use super::masked::MaskedDataset;
use super::open::open_revision;
use super::revision::Revision;
use super::store::DatasetStore;
use super::versions::list_versions;
use super::wal::wal_folders;
use crate::error::{Error, Result};

/// Whether a file of any version, on any branch, may hold a row that passes `filter`, deleted or
/// not. `restrict` masks a version. One that cannot be searched counts as holding such a row, as
/// does a write-ahead log, whose files outlast their merge.
pub async fn may_hold_rows(
    store: &DatasetStore,
    restrict: impl Fn(Arc<Dataset>) -> MaskedDataset,
    filter: &Expr,
) -> Result<bool> {
    let Some(head) = store.latest().await? else {
        return Ok(false);
    };
    if !wal_folders(store).await?.is_empty() {
        return Ok(true);
    }
    let fence = Fence::of(head.manifest());
    let mut searched = HashSet::new();
    for branch in all_branches(store).await? {
        for version in list_versions(store, branch.as_deref()).await?.iter().rev() {
            // The manifest of a collected version stays for a while, without its files.
            let is_collected = branch.is_none() && version.number < fence.collected_before;
            let verdict = |outcome: Result<bool>| match outcome {
                Err(Error::MissingFile | Error::VersionNotFound(_)) => Ok(!is_collected),
                Err(error @ Error::Unavailable(_)) => Err(error),
                outcome => Ok(outcome.unwrap_or(true)),
            };
            let revision = Revision { branch: branch.clone(), ..Revision::at(version.number) };
            let opened = if revision == Revision::at(head.version_id()) {
                Ok(Some(head.clone()))
            } else {
                open_revision(store, &revision).await
            };
            let Ok(Some(dataset)) = opened else {
                if verdict(opened.map(|_| false))? {
                    return Ok(true);
                }
                continue;
            };
            let rows = restrict(dataset);
            for fragment in rows.dataset.fragments().iter() {
                let files: Vec<_> = fragment.files.iter().map(|file| file.path.clone()).collect();
                if searched.insert(files) && verdict(holds_rows(&rows, fragment, filter).await)? {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

async fn holds_rows(rows: &MaskedDataset, fragment: &Fragment, filter: &Expr) -> Result<bool> {
    let mut scan = rows.dataset.scan();
    scan.with_fragments(vec![Fragment { deletion_file: None, ..fragment.clone() }]);
    scan.include_deleted_rows().use_scalar_index(false);
    Ok(rows.scan_rows(scan, Some(filter), |_| false).await?.try_next().await?.is_some())
}
