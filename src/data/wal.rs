//! Merging a dataset's write-ahead log into its rows.

use super::atomic::commit_any_schema;
use super::commit::commit;
use crate::catalog::{TableHandle, has_missed_changes};
use crate::dataset::{self, Revision, WalMerge};
use crate::error::Result;

pub async fn merge_wal(handle: &TableHandle) -> Result<()> {
    let store = handle.store()?;
    let Some(head) = handle.head().await? else {
        return Ok(());
    };
    let mut has_more = dataset::has_unmerged_wal(&store, &head).await?;
    while has_more {
        let mut merge = WalMerge::new(store.clone());
        // A partition that has missed a change of schema takes it only once its log is merged.
        let outcome = if has_missed_changes(&handle.entry) || handle.missing_late_columns(&head) > 0
        {
            commit_any_schema(handle, &mut merge).await
        } else {
            commit(handle, &Revision::default(), &mut merge).await
        };
        merge.finish(&outcome).await;
        has_more = outcome?.is_some();
    }
    Ok(())
}
