//! Stages the deletion of the rows that pass a filter.

use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use lance::dataset::scanner::Scanner;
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
    let matching = matching_addresses(masked, masked.dataset.scan(), filter).await?;
    let deleted = matching.len();
    pending.remove(matching).await?;
    Ok(RowCounts { deleted, ..RowCounts::default() })
}

/// The addresses of the rows of `scan` that pass the mask and `filter`.
pub(super) async fn matching_addresses(
    masked: &MaskedDataset,
    scan: Scanner,
    filter: Option<&Expr>,
) -> Result<RoaringTreemap> {
    let mut batches = masked.scan_rows(scan, filter, |_| false).await?;
    let mut matching = RoaringTreemap::new();
    while let Some(batch) = batches.try_next().await? {
        matching.extend(addresses(&batch)?);
    }
    Ok(matching)
}
