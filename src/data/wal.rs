//! Merging a dataset's write-ahead log into its rows.

use super::commit::{Base, commit_on_head};
use crate::catalog::TableHandle;
use crate::dataset::{self, PendingCommit, WriteMode};
use crate::error::Result;

pub async fn merge_wal(handle: &TableHandle) -> Result<()> {
    let table = &handle.store()?;
    let step = |Base { dataset, guard, .. }| async move {
        let Some(dataset) = dataset else { return Ok(None) };
        let mut pending =
            PendingCommit::new(table.clone(), Some(dataset.clone()), WriteMode::Append);
        pending.guard = guard;
        if !Box::pin(dataset::stage_wal(&table, &dataset, &mut pending)).await? {
            return Ok(None);
        }
        Box::pin(pending.commit()).await.map(Some)
    };
    if let Some(head) = handle.head().await?
        && dataset::has_unmerged_wal(&table, &head).await?
    {
        while commit_on_head(handle, step).await?.is_some() {}
    }
    Ok(())
}
