//! Removing rows together with their files, in a way that finishes after a crash.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, stream};
use lance_table::io::commit::VERSIONS_DIR;

use super::Catalog;
use super::deletions::{Deletion, GRACE};
use super::folders::v1_name;
use super::locations::Claim;
use super::mount::{MOUNT, is_mounted};
use super::target::FAN_OUT;
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry, Kind, MANIFEST_DIR, Manifest, Snapshot};
use crate::storage::Location;

const ATTEMPTS: usize = 8;

impl Catalog {
    /// Removes the rows that `choose` picks, then their files, and gives those rows. `finish`
    /// makes further edits in the same commit.
    pub(super) async fn remove(
        self: &Arc<Self>,
        manifest: &Manifest,
        choose: impl Fn(&Snapshot) -> Result<Vec<Entry>> + Send + Sync + 'static,
        finish: impl Fn(&mut Edit, &[Entry]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Vec<Entry>> {
        let steps = Arc::new((choose, finish));
        for _ in 0..ATTEMPTS {
            let chosen = steps.0(&*manifest.latest().await?)?;
            let recorded: HashSet<String> = chosen.iter().filter_map(files_of).collect();
            let folders: Vec<Location> = chosen
                .iter()
                .filter_map(|row| self.folder_of(manifest, row))
                .collect();
            self.deletions
                .add(
                    folders
                        .iter()
                        .map(|folder| self.stored_text(folder))
                        .collect(),
                )
                .await?;

            let steps = steps.clone();
            let commit = manifest.commit(move |edit| {
                let rows = steps.0(edit)?;
                if !rows
                    .iter()
                    .filter_map(files_of)
                    .all(|files| recorded.contains(&files))
                {
                    return Ok(None);
                }
                for row in &rows {
                    edit.remove(row.id());
                }
                steps.1(edit, &rows).map(|()| Some(rows))
            });
            if let Some(rows) = commit.await? {
                self.empty(
                    rows.iter()
                        .filter_map(|row| self.folder_of(manifest, row))
                        .collect(),
                )
                .await;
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
        self.location_of(manifest.root(), &Entry::table(row.id(), &files_of(row)?))
            .ok()
    }

    /// Deletes recorded folders whose rows are gone. What fails is left to the sweeper.
    pub(super) async fn empty(&self, folders: Vec<Location>) {
        let outcomes: Vec<_> = folders
            .iter()
            .map(|folder| self.empty_one(folder))
            .collect();
        let outcomes = stream::iter(outcomes)
            .buffer_unordered(FAN_OUT)
            .collect::<Vec<_>>()
            .await;
        let emptied = outcomes
            .into_iter()
            .filter_map(|outcome| outcome.inspect_err(postponed).ok().flatten());
        if let Err(cause) = self.deletions.mark_emptied(emptied.collect()).await {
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
        self.tables.forget(folder);
        self.mounts.forget(&stored);
        folder.delete_all().await?;
        if v1_name(&stored).is_some() {
            self.forget_folders().await;
        }
        Ok(Some(stored))
    }

    /// Finishes the deletions that are due, for as long as the server runs.
    pub async fn sweep_forever(self: Arc<Self>) {
        loop {
            if let Err(cause) = self.sweep().await {
                postponed(&cause);
            }
            tokio::time::sleep(GRACE / 2).await;
        }
    }

    async fn sweep(&self) -> Result<()> {
        let due = self.deletions.due().await?;
        for deletions in due.chunks(1024) {
            let root = self.manifest().latest().await?;
            let sweeps: Vec<_> = deletions
                .iter()
                .map(|deletion| self.sweep_one(&root, deletion))
                .collect();
            let outcomes: Vec<_> = stream::iter(sweeps).buffered(FAN_OUT).collect().await;
            let (mut finished, mut unfinished) = (Vec::new(), Vec::new());
            for (deletion, outcome) in deletions.iter().zip(outcomes) {
                match outcome {
                    Ok(None) => finished.push(deletion.location.clone()),
                    Ok(Some(folder)) => unfinished.push(folder),
                    Err(cause) => postponed(&cause),
                }
            }
            self.empty(unfinished).await;
            self.deletions.discard(finished).await?;
        }
        Ok(())
    }

    /// Ends a deletion, or gives its folder if that was never emptied.
    async fn sweep_one(&self, root: &Snapshot, deletion: &Deletion) -> Result<Option<Location>> {
        let folder = self
            .storage
            .locate(self.storage.root(), &deletion.location)?;
        if self.is_in_use(root, &deletion.location, &folder).await? {
            return Ok(None);
        }
        if !deletion.emptied {
            return Ok(Some(folder));
        }
        // A dataset under the old name is a new V1 table, made without the catalog.
        let reused =
            v1_name(&deletion.location).is_some() && folder.child(VERSIONS_DIR).has_files().await?;
        if !reused {
            folder.delete_all().await?;
        }
        Ok(None)
    }

    /// Whether a row still holds the folder, as it does after a drop that failed.
    async fn is_in_use(&self, root: &Snapshot, stored: &str, folder: &Location) -> Result<bool> {
        if Claim::new(stored.to_owned(), folder)
            .overlap(root)
            .is_some()
        {
            return Ok(true);
        }
        let Some(relative) = folder.relative_to(self.storage.root()) else {
            return Ok(false);
        };
        let (top, partition) = relative.split_once('/').unwrap_or((relative, ""));
        if !self
            .storage
            .root()
            .join(top)?
            .child(MANIFEST_DIR)
            .has_files()
            .await?
        {
            return Ok(false);
        }
        let inner = self.mounts.at(top)?.manifest.latest().await?;
        Ok(is_mounted(root, top, &inner)
            && (partition.is_empty() || inner.table_at(partition).is_some()))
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

fn postponed(cause: &Error) {
    tracing::warn!(%cause, "deleting dropped files failed and will be tried again");
}
