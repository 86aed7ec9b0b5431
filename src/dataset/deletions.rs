//! Deletion vectors, cached by the names of their files. A write leaves its own in the cache.

use std::sync::Arc;

use lance::Dataset;
use lance::io::deletion::read_dataset_deletion_file;
use lance_core::utils::deletion::DeletionVector;
use lance_table::format::{DeletionFile, Fragment};
use lance_table::io::deletion::write_deletion_file;
use roaring::RoaringBitmap;

use crate::cache::{CacheKey, MemoryCache};
use crate::error::{Error, Result};

/// The offsets of a fragment's deleted rows, if it has any.
pub async fn deleted_rows(
    cache: &MemoryCache,
    dataset: &Dataset,
    fragment: &Fragment,
) -> Result<Option<Arc<RoaringBitmap>>> {
    let Some(file) = &fragment.deletion_file else { return Ok(None) };
    let load = async || {
        let offsets = read_dataset_deletion_file(dataset, fragment.id, file).await?;
        let offsets = RoaringBitmap::from(offsets.as_ref());
        let bytes = offsets.serialized_size();
        Ok((offsets, bytes))
    };
    cache.get_or_load(key(dataset, fragment.id, file), load).await.map(Some)
}

/// Writes a deletion file that also has `offsets`. Returns the fragment with that file, unless no
/// row is left.
pub async fn delete_rows(
    cache: &MemoryCache,
    dataset: &Dataset,
    id: u32,
    offsets: &RoaringBitmap,
) -> Result<Option<Fragment>> {
    let fragment = dataset.get_fragment(id as usize);
    let fragment = fragment.ok_or_else(|| Error::internal("a row in no fragment"))?;
    let rows = fragment.physical_rows().await? as u64;
    let mut fragment = fragment.metadata().clone();
    let earlier = deleted_rows(cache, dataset, &fragment).await?;
    let all = earlier.map_or_else(|| offsets.clone(), |earlier| offsets | earlier.as_ref());
    if all.max().is_some_and(|last| u64::from(last) >= rows) {
        return Err(Error::internal("a deleted row lies beyond its fragment"));
    }
    if all.len() == rows {
        return Ok(None);
    }
    let vector: DeletionVector = all.iter().collect();
    let folder = dataset.branch_location().path;
    let store = dataset.object_store(None).await?;
    let written = write_deletion_file(&folder, fragment.id, dataset.version_id(), &vector, &store);
    fragment.deletion_file = written.await?;
    if let Some(file) = &fragment.deletion_file {
        let bytes = all.serialized_size();
        cache.put(key(dataset, fragment.id, file), all, bytes).await;
    }
    Ok(Some(fragment))
}

fn key(dataset: &Dataset, fragment: u64, file: &DeletionFile) -> CacheKey {
    CacheKey {
        kind: "deletions",
        dataset: dataset.uri().into(),
        name: format!("{fragment} {file:?}"),
    }
}
