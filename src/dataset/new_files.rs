//! Checking that the files which a commit adds to a dataset are there, and will stay.

use futures::TryStreamExt;
use lance::Dataset;
use lance::index::DatasetIndexExt;
use lance_table::format::{IndexMetadata, Manifest};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::fence::Fence;
use super::lance_compat::found;
use super::manifest_file::{INDICES_DIR, named_files};
use super::store::DatasetStore;
use crate::error::{Error, Result};
use crate::runtime::try_map_concurrently;

/// Where the files come from that a version has and the one before it lacks.
#[derive(Clone, Copy)]
pub enum NewFiles {
    /// No version has named them yet.
    Staged,
    /// An earlier version names them.
    Restored,
}

/// Refuses a manifest that names a new file which is missing, or is older than the fence of `head`.
/// A sweep deletes only such files, and commits its fence first, so the others are safe from it.
pub async fn require_new_files(
    store: &DatasetStore,
    head: &Dataset,
    manifest: &Manifest,
    indices: &[IndexMetadata],
    kind: NewFiles,
) -> Result<()> {
    let folder = store.branch_folder(manifest.branch.as_deref())?;
    let folder = folder.path();
    let known = named_files(folder, head.manifest(), &head.load_indices().await?, true);
    let mut new = named_files(folder, manifest, indices, true);
    new.retain(|path| !known.contains(path));
    let orphans_before = match kind {
        NewFiles::Staged => Fence::of(head.manifest()).orphans_before,
        NewFiles::Restored => 0,
    };
    let is_safe = |path: Path| async move {
        let is_fresh = |file: &ObjectMeta| file.last_modified.timestamp_millis() >= orphans_before;
        let objects = &store.access.store.inner;
        if path.prefix_matches(&folder.clone().join(INDICES_DIR)) {
            // An index can be all metadata, so an empty folder proves nothing.
            let files: Vec<_> = objects.list(Some(&path)).try_collect().await?;
            let expected = indices.iter().find(|it| path.filename() == Some(&it.uuid.to_string()));
            let expected = expected.and_then(|index| index.files.as_ref()).map_or(0, Vec::len);
            return Ok(files.len() >= expected && files.iter().all(is_fresh));
        }
        Ok(found(objects.head(&path).await.map_err(Into::into))?.as_ref().is_some_and(is_fresh))
    };
    if try_map_concurrently(new, is_safe).await?.contains(&false) {
        return Err(match kind {
            NewFiles::Staged => Error::InvalidState(
                "files of this write are missing, or waited uncommitted for longer than \
                 --orphan-grace; write the rows again"
                    .into(),
            ),
            NewFiles::Restored => Error::MissingFile,
        });
    }
    Ok(())
}
