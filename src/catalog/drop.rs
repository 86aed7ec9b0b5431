//! Removing rows together with their files, in a way that finishes after a crash.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::Catalog;
use super::folder_names::v1_name;
use super::locations::Claim;
use super::tombstones::Tombstone;
use super::v1_tables::evict_v1_listing;
use crate::error::{Error, Result};
use crate::format::MOUNT_KEY;
use crate::manifest::{Edit, Entry, Kind, Manifest, Snapshot};
use crate::runtime::MAX_CONCURRENCY;
use crate::storage::Location;

const ATTEMPTS: usize = 8;

/// Removes the rows that `choose` picks, then their files, and gives those rows. `finish`
/// makes further edits in the same commit.
pub async fn drop_entries(
    catalog: &Arc<Catalog>,
    manifest: &Manifest,
    choose: impl Fn(&Snapshot) -> Result<Vec<Entry>> + Send + Sync + 'static,
    finish: impl Fn(&mut Edit, &[Entry]) -> Result<()> + Send + Sync + 'static,
) -> Result<Vec<Entry>> {
    drop_entries_when(catalog, manifest, choose, finish, true).await
}

/// Unless the files go `at_once`, they are left to the sweeper.
pub async fn drop_entries_when(
    catalog: &Arc<Catalog>,
    manifest: &Manifest,
    choose: impl Fn(&Snapshot) -> Result<Vec<Entry>> + Send + Sync + 'static,
    finish: impl Fn(&mut Edit, &[Entry]) -> Result<()> + Send + Sync + 'static,
    at_once: bool,
) -> Result<Vec<Entry>> {
    let steps = Arc::new((choose, finish));
    for _ in 0..ATTEMPTS {
        let chosen = steps.0(&*manifest.latest().await?)?;
        let recorded: HashSet<String> = chosen.iter().filter_map(files_of).collect();
        let folders: Vec<Location> =
            chosen.iter().filter_map(|row| folder_of(catalog, manifest, row)).collect();
        let records = catalog
            .tombstones
            .add(folders.iter().map(|folder| catalog.stored_text(folder)))
            .await?;

        let steps = steps.clone();
        let commit = manifest.commit(move |edit| {
            let rows = steps.0(edit)?;
            if !rows.iter().filter_map(files_of).all(|files| recorded.contains(&files)) {
                return Ok(None);
            }
            for row in &rows {
                edit.remove(row.id());
            }
            steps.1(edit, &rows).map(|()| Some(rows))
        });
        let outcome = commit.await;
        // If the outcome is unknown, the sweeper finds out. Else the folders that stay must
        // lose their records, or a later deregister would have them swept.
        if let Err(unknown @ (Error::Unavailable(_) | Error::Internal(_))) = outcome {
            return Err(unknown);
        }
        let removed = outcome.iter().flatten().flatten();
        let gone: Vec<_> = removed.filter_map(|row| folder_of(catalog, manifest, row)).collect();
        let doomed: HashSet<_> = gone.iter().map(|folder| catalog.stored_text(folder)).collect();
        let (records, spared) =
            records.into_iter().partition(|record| doomed.contains(&record.location));
        if let Err(cause) = catalog.tombstones.discard(spared).await {
            postponed(&cause);
        }
        if let Some(rows) = outcome? {
            if at_once {
                delete_dropped_folders(catalog, gone, records).await;
            }
            return Ok(rows);
        }
    }
    Err(Error::conflict(
        "tables are being created where this drop works; stop those writers and try again",
    ))
}

/// A row at a location that the server may not use is removed without its files.
fn folder_of(catalog: &Catalog, manifest: &Manifest, row: &Entry) -> Option<Location> {
    catalog.location_of(manifest.root(), &Entry::table(row.id(), &files_of(row)?)).ok()
}

/// Deletes recorded folders whose rows are gone. What fails is left to the sweeper.
async fn delete_dropped_folders(
    catalog: &Catalog,
    folders: Vec<Location>,
    mut records: Vec<Tombstone>,
) {
    let outcomes: Vec<_> =
        folders.iter().map(|folder| delete_dropped_folder(catalog, folder)).collect();
    let outcomes =
        stream::iter(outcomes).buffer_unordered(MAX_CONCURRENCY).collect::<Vec<_>>().await;
    let emptied: HashSet<String> = outcomes
        .into_iter()
        .filter_map(|outcome| outcome.inspect_err(postponed).ok().flatten())
        .collect();
    records.retain(|record| emptied.contains(&record.location));
    if let Err(cause) = catalog.tombstones.mark_emptied(records).await {
        postponed(&cause);
    }
}

async fn delete_dropped_folder(catalog: &Catalog, folder: &Location) -> Result<Option<String>> {
    let stored = catalog.stored_text(folder);
    // A stock client can register two tables at one location.
    let root = catalog.manifest().cached();
    if root.is_some_and(|root| Claim::new(stored.clone(), folder).overlap(&root).is_some()) {
        return Ok(None);
    }
    delete_folder(catalog, folder).await.map(|()| Some(stored))
}

pub async fn delete_folder(catalog: &Catalog, folder: &Location) -> Result<()> {
    let stored = catalog.stored_text(folder);
    catalog.datasets.forget(folder).await;
    catalog.mounts.forget(&stored);
    folder.delete_all().await?;
    if v1_name(&stored).is_some() {
        evict_v1_listing(catalog).await;
    }
    Ok(())
}

/// Refuses to let go of a table's row while a record would then have its files deleted.
pub async fn require_no_tombstone(catalog: &Catalog, row: &Entry) -> Result<()> {
    let Some(folder) = folder_of(catalog, catalog.manifest(), row) else {
        return Ok(());
    };
    match catalog.tombstones.pending().await?.table_at(&catalog.stored_text(&folder)) {
        Some(_) => Err(Error::conflict(
            "a drop of this table is under way or has just failed; try again in a minute",
        )),
        None => Ok(()),
    }
}

/// The folder that goes with a row: a table's, or a partitioned namespace's.
fn files_of(row: &Entry) -> Option<String> {
    match row.kind() {
        Kind::Table => row.location().map(str::to_owned),
        Kind::Namespace => row.property(MOUNT_KEY),
        Kind::Other => None,
    }
}

pub fn postponed(cause: &Error) {
    tracing::warn!(%cause, "deleting dropped files failed and will be tried again");
}
