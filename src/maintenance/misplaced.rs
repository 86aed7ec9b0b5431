//! Finds the rows that a direct writer has stored in a partition with another partition's keys.

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::kernels::cmp::neq;
use arrow::compute::{cast, or_kleene};
use futures::TryStreamExt;
use lance_table::format::Fragment;

use crate::dataset::{Constants, MaskedDataset, column, u64_column};
use crate::error::Result;

#[derive(Default)]
pub struct Misplaced {
    /// Rows with another value in an identity-partitioned column. They read as the partition's own.
    pub mislabelled: u64,
    /// Rows for which a computed key, such as a bucket, has another value.
    pub foreign: u64,
    /// The fragments that hold either kind.
    pub fragments: Vec<Fragment>,
}

/// Searches these fragments of a partition.
pub async fn find_misplaced(rows: &MaskedDataset, fragments: &[Fragment]) -> Result<Misplaced> {
    let mut found = Misplaced::default();
    let mut keys = rows.placement.as_ref().map(|it| it.columns()).unwrap_or_default();
    keys.extend(rows.constants.columns());
    if keys.is_empty() || fragments.is_empty() {
        return Ok(found);
    }
    let stored = MaskedDataset::unmasked(rows.dataset.clone());
    let mut scan = stored.dataset.scan();
    scan.with_fragments(fragments.to_vec());
    let mut batches = stored.scan_rows(scan, None, |name| keys.contains(&name)).await?;
    let mut holders = std::collections::HashSet::new();
    while let Some(batch) = batches.try_next().await? {
        let is_mislabelled = mislabelled_rows(&batch, &rows.constants)?;
        let batch = rows.constants.overwrite(batch)?;
        let is_placed = rows.placement.as_ref().map(|it| it.evaluate(&batch)).transpose()?;
        let addresses = u64_column(&batch, lance_core::ROW_ADDR)?.iter().enumerate();
        for ((row, address), is_mislabelled) in addresses.zip(&is_mislabelled) {
            if is_placed.as_ref().is_some_and(|it| !it.value(row)) {
                found.foreign += 1;
            } else if is_mislabelled == Some(true) {
                found.mislabelled += 1;
            } else {
                continue;
            }
            holders.insert(address >> 32);
        }
    }
    found.fragments = fragments.iter().filter(|it| holders.contains(&it.id)).cloned().collect();
    Ok(found)
}

/// A null is no other value: a direct writer may leave the key columns out.
fn mislabelled_rows(batch: &RecordBatch, constants: &Constants) -> Result<BooleanArray> {
    let mut verdicts = BooleanArray::from(vec![false; batch.num_rows()]);
    for name in constants.columns() {
        let stored = column(batch, name)?;
        let differs = match constants.get(name).filter(|value| !value.is_null()) {
            Some(value) => {
                neq(stored, &cast(&value.to_array_of_size(batch.num_rows())?, stored.data_type())?)?
            }
            None => arrow::compute::is_not_null(stored)?,
        };
        verdicts = or_kleene(&verdicts, &differs)?;
    }
    Ok(verdicts)
}
