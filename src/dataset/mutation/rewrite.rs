//! Stages the rewriting of whole fragments, and finds those whose dictionaries call for it.
//!
//! Lance's compaction copies a dictionary whole, with the values of the rows that it leaves out. A
//! rewrite goes through [`PendingCommit`], which repacks what it writes.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use arrow::array::{ArrayData, RecordBatch, make_array};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::scalar::ScalarValue;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance_table::format::Fragment;

use super::replaced::ReplacedRows;
use super::values::stored_rows;
use crate::dataset::lance_compat::{
    decoded_schema, encode_dictionaries, has_dictionary, may_be_overflow, open_decoded, read_stored,
};
use crate::dataset::masked::MaskedDataset;
use crate::dataset::pending::PendingCommit;
use crate::dataset::repack::{repack, shares_values};
use crate::dataset::rows::Rows;
use crate::error::{Error, Result};
use crate::runtime::try_map_concurrently;

/// Replaces `fragments` of the base by new ones, which hold the rows that `masked` shows of them.
pub async fn stage_rewrite(
    masked: &MaskedDataset,
    pending: &mut PendingCommit,
    fragments: Vec<Fragment>,
) -> Result<()> {
    if fragments.is_empty() {
        return Ok(());
    }
    // These rows have every column of the base, whichever those are.
    pending.refusal = None;
    let schema = masked.schema();
    let mut source = masked.clone();
    let mut read_schema = schema.clone();
    // Decoded, even a fragment whose dictionary has overflowed can be read.
    if has_dictionary(masked.dataset.schema()) && pending.repacks_rows() {
        source.dataset = Arc::new(open_decoded(&masked.dataset).await?);
        read_schema = decoded_schema(&schema);
    }
    let ids: Vec<_> = fragments.iter().map(|fragment| fragment.id).collect();
    let mut scan = source.dataset.scan();
    scan.with_fragments(fragments);

    let replaced = ReplacedRows::new(pending);
    let convert = {
        let replaced = replaced.clone();
        let schema = schema.clone();
        move |scanned: Result<RecordBatch>| {
            let scanned = scanned?;
            replaced.record(&scanned)?;
            encode_dictionaries(&stored_rows(&scanned, &read_schema)?, &schema)
        }
    };
    let batches = source.scan_rows(scan, None, |_| true).await?.map(convert);
    let batches = batches.map_ok(|batches| futures::stream::iter(batches).map(Ok)).try_flatten();
    replaced.write(pending, Rows { schema, batches: batches.boxed() }).await?;
    pending.remove_fragments(ids);
    Ok(())
}

/// The fragments with a dictionary that holds a value which no live row of theirs has, or that has
/// overflowed its key type.
pub async fn fragments_to_repack(dataset: &Dataset) -> Result<Vec<Fragment>> {
    let mut fields = Schema::from(dataset.schema()).fields().to_vec();
    fields.retain(|field| shares_values(field.data_type()));
    if fields.is_empty() {
        return Ok(Vec::new());
    }
    let columns = &Arc::new(Schema::new(fields));
    let examine = |fragment: Fragment| async move {
        match has_unused_values(dataset, &fragment, columns).await {
            Err(error) if may_be_overflow(&error) => Ok(Some(fragment)),
            is_stale => Ok(is_stale?.then_some(fragment)),
        }
    };
    let stale = try_map_concurrently(dataset.fragments().to_vec(), examine).await?;
    Ok(stale.into_iter().flatten().collect())
}

async fn has_unused_values(
    dataset: &Dataset,
    fragment: &Fragment,
    columns: &SchemaRef,
) -> Result<bool> {
    let mut scan = dataset.scan();
    scan.with_fragments(vec![fragment.clone()]);
    let mut batches = read_stored(scan, columns).await?.map_err(Error::from);
    let hasher = RandomState::new();
    let mut stored = HashSet::new();
    let mut used = HashSet::new();
    let mut known: Vec<ArrayData> = Vec::new();
    while let Some(batch) = batches.try_next().await? {
        let dictionaries = dictionary_values(&batch);
        // The batches of one page share their dictionaries.
        if known.is_empty() || !known.iter().zip(&dictionaries).all(|(a, b)| a.ptr_eq(b)) {
            add_hashes(&dictionaries, &hasher, &mut stored)?;
        }
        add_hashes(&dictionary_values(&repack(&batch)?), &hasher, &mut used)?;
        known = dictionaries;
    }
    Ok(stored.len() > used.len())
}

/// The values of each dictionary in a batch, at any depth.
fn dictionary_values(batch: &RecordBatch) -> Vec<ArrayData> {
    let mut open: Vec<_> = batch.columns().iter().map(|column| column.to_data()).collect();
    let mut found = Vec::new();
    while let Some(data) = open.pop() {
        let is_dictionary = matches!(data.data_type(), DataType::Dictionary(..));
        if is_dictionary { &mut found } else { &mut open }.extend_from_slice(data.child_data());
    }
    found
}

fn add_hashes(
    dictionaries: &[ArrayData],
    hasher: &RandomState,
    hashes: &mut HashSet<u64>,
) -> Result<()> {
    for (position, values) in dictionaries.iter().cloned().map(make_array).enumerate() {
        for index in (0..values.len()).filter(|index| values.is_valid(*index)) {
            hashes
                .insert(hasher.hash_one((position, ScalarValue::try_from_array(&values, index)?)));
        }
    }
    Ok(())
}
