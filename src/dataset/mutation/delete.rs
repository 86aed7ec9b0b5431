//! Deleting the rows that pass a filter.

use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use roaring::RoaringTreemap;

use super::request::RowCounts;
use crate::dataset::masked::{MaskedDataset, addresses};
use crate::dataset::pending::PendingCommit;
use crate::error::Result;

pub async fn stage_delete(
    masked: &MaskedDataset,
    pending: &mut PendingCommit,
    filter: Option<&Expr>,
) -> Result<RowCounts> {
    let mut batches = masked.scan_rows(masked.dataset.scan(), filter, |_| false).await?;
    let mut doomed = RoaringTreemap::new();
    while let Some(batch) = batches.try_next().await? {
        doomed.extend(addresses(&batch)?);
    }
    let deleted = doomed.len();
    pending.remove(doomed).await.map(|()| RowCounts { deleted, ..RowCounts::default() })
}
