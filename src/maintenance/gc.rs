//! Finishing the deletions that a crash, a failure or living credentials left open.

use std::sync::Arc;

use futures::{StreamExt, stream};
use lance_table::io::commit::VERSIONS_DIR;

use crate::catalog::{Catalog, Claim, Deletion, GRACE, MOUNT, is_mounted, postponed, v1_name};
use crate::error::{Error, Result};
use crate::manifest::{MANIFEST_DIR, Snapshot};
use crate::query::FAN_OUT;
use crate::storage::Location;

/// How many deletions share one reading of the root and one commit of their records.
const BATCH: usize = 1024;

impl Catalog {
    /// Runs for as long as the server does.
    pub async fn sweep_forever(self: Arc<Self>) {
        loop {
            if let Err(cause) = self.sweep().await {
                postponed(&cause);
            }
            self.finish_batches().await;
            tokio::time::sleep(GRACE / 2).await;
        }
    }

    async fn sweep(&self) -> Result<()> {
        for deletions in self.deletions.due().await?.chunks(BATCH) {
            let root = self.manifest().latest().await?;
            let sweeps: Vec<_> =
                deletions.iter().map(|deletion| self.sweep_one(&root, deletion)).collect();
            let outcomes: Vec<_> = stream::iter(sweeps).buffered(FAN_OUT).collect().await;
            let (mut finished, mut emptied) = (Vec::new(), Vec::new());
            for (deletion, outcome) in deletions.iter().zip(outcomes) {
                match outcome {
                    Ok(true) if !deletion.emptied => emptied.push(deletion.clone()),
                    Ok(_) => finished.push(deletion.clone()),
                    Err(cause) => postponed(&cause),
                }
            }
            self.deletions.mark_emptied(emptied).await?;
            self.deletions.discard(finished).await?;
        }
        Ok(())
    }

    /// Deletes now the files that a repartition left for the sweeper.
    pub async fn delete_lingering(&self) -> Result<()> {
        let (pending, root) = (self.deletions.unemptied().await?, self.manifest().latest().await?);
        for deletion in pending {
            self.sweep_one(&root, &deletion).await?;
        }
        Ok(())
    }

    /// Empties a folder unless it has come back into use, and tells whether it did.
    async fn sweep_one(&self, root: &Arc<Snapshot>, deletion: &Deletion) -> Result<bool> {
        let folder = self.storage.locate(self.storage.root(), &deletion.location)?;
        let mut root = root.clone();
        if deletion.may_be_reused() {
            // Another replica may have ended this deletion, and given the folder to a new table.
            if !self.deletions.still_holds(deletion).await? {
                return Ok(false);
            }
            root = self.manifest().latest().await?;
        }
        // A dataset under an emptied name is a new V1 table, made without the catalog.
        let is_v1_again = deletion.emptied
            && v1_name(&deletion.location).is_some()
            && folder.child(VERSIONS_DIR).has_files().await?;
        if is_v1_again || self.is_in_use(&root, &deletion.location, &folder).await? {
            return Ok(false);
        }
        self.delete_folder(&folder).await.map(|()| true)
    }

    /// Whether a row still holds the folder, as it does after a drop that failed.
    async fn is_in_use(
        &self,
        root: &Arc<Snapshot>,
        stored: &str,
        folder: &Location,
    ) -> Result<bool> {
        if Claim::new(stored.to_owned(), folder).overlap(root).is_some() {
            return Ok(true);
        }
        let Some(relative) = folder.relative_to(self.storage.root()) else {
            return Ok(false);
        };
        let (top, partition) = relative.split_once('/').unwrap_or((relative, ""));
        if !self.storage.root().join(top)?.child(MANIFEST_DIR).has_files().await? {
            return Ok(false);
        }
        match self.mounts.at(top)?.manifest.latest().await {
            Ok(inner) => Ok(is_mounted(root, top, &inner)
                && (partition.is_empty() || inner.table_at(partition).is_some())),
            // A half-deleted manifest cannot say which row mounted it, so every row is asked.
            Err(Error::InvalidState(_)) => {
                let (root, top) = (root.clone(), Some(top.to_owned()));
                let is_mounted =
                    move || root.descendants("", None).any(|row| row.property(MOUNT) == top);
                Ok(tokio::task::spawn_blocking(is_mounted).await?)
            }
            Err(error) => Err(error),
        }
    }
}
