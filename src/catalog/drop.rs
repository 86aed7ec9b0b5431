//! Removing rows together with their files, in a way that finishes after a crash.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::Catalog;
use super::locations::Claim;
use super::mount::MOUNT;
use super::tombstones::Deletion;
use super::v1_tables::v1_name;
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry, Kind, Manifest, Snapshot};
use crate::query::FAN_OUT;
use crate::storage::Location;

const ATTEMPTS: usize = 8;

impl Catalog {
    /// Removes the rows that `choose` picks, then their files, and gives those rows. `finish`
    /// makes further edits in the same commit.
    pub async fn remove(
        self: &Arc<Self>,
        manifest: &Manifest,
        choose: impl Fn(&Snapshot) -> Result<Vec<Entry>> + Send + Sync + 'static,
        finish: impl Fn(&mut Edit, &[Entry]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Vec<Entry>> {
        self.remove_rows(manifest, choose, finish, true).await
    }

    /// Unless the files go `at_once`, they are left to the sweeper.
    pub async fn remove_rows(
        self: &Arc<Self>,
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
                chosen.iter().filter_map(|row| self.folder_of(manifest, row)).collect();
            let records =
                self.deletions.add(folders.iter().map(|folder| self.stored_text(folder))).await?;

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
            let gone: Vec<_> = removed.filter_map(|row| self.folder_of(manifest, row)).collect();
            let doomed: HashSet<_> = gone.iter().map(|folder| self.stored_text(folder)).collect();
            let (records, spared) =
                records.into_iter().partition(|record| doomed.contains(&record.location));
            if let Err(cause) = self.deletions.discard(spared).await {
                postponed(&cause);
            }
            if let Some(rows) = outcome? {
                if at_once {
                    self.empty(gone, records).await;
                }
                return Ok(rows);
            }
        }
        Err(Error::Conflict(
            "tables are being created where this drop works; stop those writers and try again"
                .into(),
        ))
    }

    /// A row at a location that the server may not use is removed without its files.
    fn folder_of(&self, manifest: &Manifest, row: &Entry) -> Option<Location> {
        self.location_of(manifest.root(), &Entry::table(row.id(), &files_of(row)?)).ok()
    }

    /// Deletes recorded folders whose rows are gone. What fails is left to the sweeper.
    async fn empty(&self, folders: Vec<Location>, mut records: Vec<Deletion>) {
        let outcomes: Vec<_> = folders.iter().map(|folder| self.empty_one(folder)).collect();
        let outcomes = stream::iter(outcomes).buffer_unordered(FAN_OUT).collect::<Vec<_>>().await;
        let emptied: HashSet<String> = outcomes
            .into_iter()
            .filter_map(|outcome| outcome.inspect_err(postponed).ok().flatten())
            .collect();
        records.retain(|record| emptied.contains(&record.location));
        if let Err(cause) = self.deletions.mark_emptied(records).await {
            postponed(&cause);
        }
    }

    async fn empty_one(&self, folder: &Location) -> Result<Option<String>> {
        let stored = self.stored_text(folder);
        // A stock client can register two tables at one location.
        let root = self.manifest().cached();
        if root.is_some_and(|root| Claim::new(stored.clone(), folder).overlap(&root).is_some()) {
            return Ok(None);
        }
        self.delete_folder(folder).await.map(|()| Some(stored))
    }

    pub async fn delete_folder(&self, folder: &Location) -> Result<()> {
        let stored = self.stored_text(folder);
        self.tables.forget(folder).await;
        self.mounts.forget(&stored);
        folder.delete_all().await?;
        if v1_name(&stored).is_some() {
            self.forget_folders().await;
        }
        Ok(())
    }

    /// Refuses to let go of a table's row while a record would then have its files deleted.
    pub async fn require_no_deletion(&self, row: &Entry) -> Result<()> {
        let Some(folder) = self.folder_of(self.manifest(), row) else {
            return Ok(());
        };
        match self.deletions.pending().await?.table_at(&self.stored_text(&folder)) {
            Some(_) => Err(Error::Conflict(
                "a drop of this table is under way or has just failed; try again in a minute"
                    .into(),
            )),
            None => Ok(()),
        }
    }
}

/// The folder that goes with a row: a table's, or a partitioned namespace's.
fn files_of(row: &Entry) -> Option<String> {
    match row.kind() {
        Kind::Table => row.location().map(str::to_owned),
        Kind::Namespace => row.property(MOUNT),
        Kind::Other => None,
    }
}

pub fn postponed(cause: &Error) {
    tracing::warn!(%cause, "deleting dropped files failed and will be tried again");
}
