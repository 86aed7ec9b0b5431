//! Removing every trace of deleted rows from a dataset that others go on using.
//!
//! A deleted row stays in its data file, in the dictionaries and centroids of indexes, in older
//! versions, in predicates of their transactions, and in files of writes that never committed.

use std::collections::HashSet;
use std::sync::Arc;

use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::IndexType;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::optimize::OptimizeOptions;
use lance_index::scalar::InvertedIndexParams;
use lance_table::format::Fragment;
use object_store::ObjectStoreExt;

use super::indexes::{index_names, list_indexes, metric_of};
use super::lance_compat::found;
use super::masked::{MaskedDataset, RowMask};
use super::open::open_revision;
use super::optimize::{compaction, prune_before};
use super::refs::ref_names;
use super::revision::{RefKind, Revision};
use super::store::DatasetStore;
use super::versions::list_versions;
use super::wal::WAL_DIR;
use crate::error::{Error, Result};
use crate::format::{ERASED_BEFORE_KEY, LOG_MERGED_PREFIX};

/// A tag or branch that may hold rows of `mask`, or any if there is none, as text.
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
        let masked = MaskedDataset { dataset, mask: mask.clone() };
        if mask.is_none() || is_indexed || masked.has_stored_rows().await.unwrap_or(true) {
            return Ok(Some(format!("tag {tag:?}")));
        }
    }
    Ok(None)
}

pub async fn delete_wal(store: &DatasetStore) -> Result<()> {
    store.location().child(WAL_DIR).delete_all().await
}

/// Deletes the versions before `clean`, and the files from before it that no version needs.
/// A write that began earlier can then no longer commit, since its base is gone.
pub async fn erase_history(store: &DatasetStore, clean: &Dataset) -> Result<()> {
    let _turn = store.commit_lock.lock().await;
    prune_before(clean, clean.version_id()).await?;
    let objects = &store.access.store.inner;
    let made = objects.head(&clean.manifest_location().path).await?.last_modified;
    let files: Vec<_> = objects.list(Some(store.location().path())).try_collect().await?;

    let mut needed = HashSet::new();
    for version in list_versions(store, None).await? {
        let Some(dataset) = found(Box::pin(clean.checkout_version(version.number)).await)? else {
            continue;
        };
        let data = dataset.iter_fragments().flat_map(Fragment::referenced_lance_files);
        needed.extend(data.map(|file| stem(&file.path).to_owned()));
        needed.extend(dataset.load_indices().await?.iter().map(|index| index.uuid.to_string()));
        needed.extend(
            dataset.manifest().transaction_file.as_deref().map(|file| stem(file).to_owned()),
        );
    }
    for file in files.into_iter().filter(|file| file.last_modified < made) {
        let parts: Vec<_> =
            file.location.prefix_match(store.location().path()).into_iter().flatten().collect();
        let is_stray = match parts.iter().map(AsRef::as_ref).collect::<Vec<&str>>()[..] {
            ["data" | "_indices" | "_transactions", name, ..] => !needed.contains(stem(name)),
            ["_versions", name] => name.contains(".manifest-"),
            _ => false,
        };
        if is_stray {
            found(objects.delete(&file.location).await.map_err(Into::into))?;
        }
    }
    Ok(())
}

/// Blobs lie in a folder that is named after their data file.
fn stem(name: &str) -> &str {
    name.split(['.', '/']).next().unwrap_or(name)
}

/// Commits a version in whose files no deleted row is left. The log must have been deleted.
pub async fn rewrite_clean(dataset: &mut Dataset) -> Result<()> {
    let untouched = dataset.iter_fragments().filter(|fragment| fragment.deletion_file.is_none());
    let options = CompactionOptions {
        materialize_deletions_threshold: 0.0,
        excluded_fragment_ids: untouched
            .filter_map(|fragment| fragment.id.try_into().ok())
            .collect(),
        ..compaction()
    };
    Box::pin(compact_files(dataset, options, None)).await?;
    for index in list_indexes(dataset).await? {
        let column = index.columns.first().cloned().unwrap_or_default();
        if metric_of(&index).is_none() {
            Box::pin(rebuild_scalar(dataset, index.index_name, &column)).await?;
            continue;
        }
        let before = dataset.load_indices_by_name(&index.index_name).await?;
        let retrain = OptimizeOptions::retrain().index_names(vec![index.index_name.clone()]);
        let retrained = dataset.optimize_indices(&retrain).await.map_err(Error::from);
        if matches!(retrained, Err(Error::Conflict(_) | Error::Unavailable(_))) {
            return retrained;
        }
        // Too few rows may be left to train on.
        let after = dataset.load_indices_by_name(&index.index_name).await?;
        if after.iter().any(|new| before.iter().any(|old| old.uuid == new.uuid)) {
            dataset.drop_index(&index.index_name).await?;
        }
    }
    // Also a commit of its own, so that the last transaction is not one that quotes a predicate.
    let merged = dataset.config().keys().filter(|key| key.starts_with(LOG_MERGED_PREFIX)).cloned();
    let mut notes: Vec<(String, Option<String>)> = merged.map(|key| (key, None)).collect();
    notes.push((ERASED_BEFORE_KEY.into(), Some(dataset.version_id().to_string())));
    Ok(dataset.update_config(notes).await.map(drop)?)
}

async fn rebuild_scalar(dataset: &mut Dataset, name: String, column: &str) -> Result<()> {
    let Some(segment) = dataset.load_indices_by_name(&name).await?.pop() else {
        return Ok(());
    };
    let index = dataset.open_scalar_index(column, &segment.uuid, &NoOpMetricsCollector).await?;
    let (kind, params) = (index.index_type(), index.derive_index_params()?);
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
