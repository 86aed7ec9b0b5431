//! The steps of an erasure that work on one version: rewriting fragments and rebuilding indexes.
//!
//! `maintenance/erase_partition.rs` commits them, and has the collector delete what they replace.

use std::collections::HashSet;
use std::sync::Arc;

use lance::Dataset;
use lance::dataset::optimize::CompactionOptions;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::IndexType;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::optimize::OptimizeOptions;
use lance_index::scalar::InvertedIndexParams;
use lance_table::format::Fragment;

use super::indexes::{index_names, list_indexes, metric_of};
use super::lance_compat::compact_files;
use super::masked::{MaskedDataset, RowMask};
use super::open::open_revision;
use super::optimize::compaction;
use super::refs::ref_names;
use super::revision::{RefKind, Revision};
use super::store::DatasetStore;
use crate::error::{Error, Result};

/// Names a tag or branch that may hold rows of `mask`. Without a mask, any tag or branch counts.
pub async fn ref_holding(
    store: &DatasetStore,
    mask: Option<Arc<dyn RowMask>>,
) -> Result<Option<String>> {
    if let Some(branch) = ref_names(store, RefKind::Branch).await?.first() {
        return Ok(Some(format!("branch {branch:?}")));
    }
    for tag in ref_names(store, RefKind::Tag).await? {
        let revision = Revision { tag: Some(tag.clone()), ..Revision::default() };
        let Some(dataset) = open_revision(store, &revision).await? else { continue };
        // An index can keep words of rows that are long gone from the data files.
        let is_indexed = !index_names(&dataset).await?.is_empty();
        let masked = MaskedDataset { mask: mask.clone(), ..MaskedDataset::unmasked(dataset) };
        if mask.is_none() || is_indexed || masked.has_stored_rows().await.unwrap_or(true) {
            return Ok(Some(format!("tag {tag:?}")));
        }
    }
    Ok(None)
}

fn first_file(fragment: &Fragment) -> Option<&String> {
    fragment.files.first().map(|file| &file.path)
}

/// One data file of each fragment that has deleted rows, by which to know it in later versions.
pub fn files_with_deleted_rows(dataset: &Dataset) -> HashSet<String> {
    let fragments = dataset.iter_fragments().filter(|fragment| fragment.deletion_file.is_some());
    fragments.filter_map(first_file).cloned().collect()
}

/// Rewrites the fragments that have one of these data files, without their deleted rows.
pub async fn rewrite_fragments(mut dataset: Dataset, files: &HashSet<String>) -> Result<()> {
    let is_other = |fragment: &&Fragment| first_file(fragment).is_none_or(|it| !files.contains(it));
    let others = dataset.iter_fragments().filter(is_other);
    let options = CompactionOptions {
        materialize_deletions_threshold: 0.0,
        excluded_fragment_ids: others.filter_map(|it| it.id.try_into().ok()).collect(),
        ..compaction()
    };
    compact_files(&mut dataset, &options).await.map(drop)
}

/// Builds an index anew from the live rows, and says whether nothing of the old one is left.
pub async fn rebuild_index(mut dataset: Dataset, name: &str) -> Result<bool> {
    let Some(index) = list_indexes(&dataset).await?.into_iter().find(|it| it.index_name == name)
    else {
        return Ok(true);
    };
    if metric_of(&index).is_none() {
        let column = index.columns.first().cloned().unwrap_or_default();
        return Box::pin(rebuild_scalar(&mut dataset, name.into(), &column)).await.map(|()| true);
    }
    let before = dataset.load_indices_by_name(name).await?;
    let retrain = OptimizeOptions::retrain().index_names(vec![name.into()]);
    match dataset.optimize_indices(&retrain).await.map_err(Error::from) {
        Err(error @ (Error::Conflict(_) | Error::Unavailable(_) | Error::MissingFile)) => {
            Err(error)
        }
        Err(_) => Ok(false),
        Ok(()) => {
            let after = dataset.load_indices_by_name(name).await?;
            Ok(after.iter().all(|new| before.iter().all(|old| old.uuid != new.uuid)))
        }
    }
}

async fn rebuild_scalar(dataset: &mut Dataset, name: String, column: &str) -> Result<()> {
    let Some(segment) = dataset.load_indices_by_name(&name).await?.pop() else {
        return Ok(());
    };
    let index = dataset.open_scalar_index(column, &segment.uuid, &NoOpMetricsCollector).await?;
    let kind = index.index_type();
    let params = index.derive_index_params()?;
    if kind == IndexType::Inverted {
        let params =
            serde_json::from_str::<InvertedIndexParams>(params.params.as_deref().unwrap_or("{}"));
        dataset
            .create_index(&[column], kind, Some(name), &params.map_err(Error::internal)?, true)
            .await?;
    } else {
        dataset.create_index(&[column], kind, Some(name), &params, true).await?;
    }
    Ok(())
}
