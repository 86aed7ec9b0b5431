//! Finds out whether a partition is damaged, and names it in the error.

use tokio::time::timeout;

use super::TableHandle;
use crate::catalog::task::moving;
use crate::dataset::{self, DIAGNOSIS_TIMEOUT, Depth, Fence, Revision};
use crate::error::{Conflict, Error, PartitionLabel, Result};
use crate::runtime::catch_panic;

impl TableHandle {
    pub fn label(&self) -> PartitionLabel {
        let name = self.role.and_then(|_| self.name().ok());
        PartitionLabel { id: self.entry.id().into(), name }
    }

    /// Names the partition in an error about its state. A missing file is left as it is, because
    /// callers start again if it was the collector that took it.
    pub fn named(&self, error: Error) -> Error {
        match error {
            Error::InvalidState(_) if self.partition_of.is_some() => self.label().damaged(&error),
            other => other,
        }
    }

    /// Fails with [`Error::Damaged`] if the partition is. Any other error leaves that open.
    pub async fn diagnose(&self, depth: Depth) -> Result<()> {
        match Box::pin(self.find_fault(depth)).await {
            Err(fault) if fault.is_damage() => {}
            outcome => return outcome,
        }
        // A version that is collected or dropped meanwhile lacks files too. Then either the fence has
        // moved, or the entry is gone.
        let before = self.refreshed().await?;
        let fence = before.fence().await;
        let fault_again = Box::pin(before.find_fault(depth)).await;
        let has_moved = before.refreshed().await?.fence().await != fence;
        match fault_again {
            Err(_) if has_moved => Err(Error::Conflict(Conflict::StaleBase)),
            Err(again) if again.is_damage() => Err(self.label().damaged(&again)),
            outcome => outcome,
        }
    }

    /// The fence of the latest version, unless that cannot be read.
    pub async fn fence(&self) -> Option<Fence> {
        self.head().await.ok().flatten().map(|head| Fence::of(head.manifest()))
    }

    async fn find_fault(&self, depth: Depth) -> Result<()> {
        let Some(rows) = catch_panic(self.read(&Revision::default())).await? else {
            return Ok(());
        };
        dataset::verify(&rows.dataset, depth).await?;
        let is_moving = |id: Option<String>| id.as_deref() == Some(self.entry.id());
        if depth == Depth::Rows
            && !dataset::is_writable(rows.dataset.manifest())
            && !is_moving(moving(&*self.partition()?.0.manifest.latest().await?)?)
        {
            return Err(Error::InvalidState("no version can follow its latest".into()));
        }
        Ok(())
    }

    /// The damage that is behind `error`, or else `error` itself. It must not be given the failure
    /// of a commit whose outcome is unknown, since damage says that nothing was changed.
    pub async fn blame(&self, error: Error) -> Error {
        let is_suspect = error.may_be_damage() || error == Error::Conflict(Conflict::Sealed);
        if self.partition_of.is_none() || !is_suspect || matches!(error, Error::Damaged(_)) {
            return error;
        }
        match timeout(DIAGNOSIS_TIMEOUT, Box::pin(self.diagnose(Depth::Rows))).await {
            Ok(Err(damaged @ Error::Damaged(_))) => damaged,
            _ => error,
        }
    }

    /// Runs work on this dataset that changes no row or is safe to repeat, and blames its failure.
    pub async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        match catch_panic(work).await {
            Err(error) => Err(Box::pin(self.blame(error)).await),
            outcome => outcome,
        }
    }
}
