//! Finding damage in a dataset's folder: files that are missing, and hints that hide the head.
//!
//! Nothing here changes storage, and all of it may run beside writers and the collector.

use std::collections::HashSet;

use futures::TryStreamExt;
use lance_table::io::commit::VERSIONS_DIR;
use object_store::path::Path;
use serde::Deserialize;

use super::collector::VERSION_HINT;
use super::manifest_file::{INDICES_DIR, ManifestFile, fragment_files};
use super::refs::ref_names;
use super::revision::RefKind;
use super::store::DatasetStore;
use super::versions::{Version, list_versions};
use crate::error::{Error, Result};

/// A version that names a file which storage lacks.
pub struct BrokenVersion {
    pub branch: Option<String>,
    pub version: u64,
    /// One of the missing files, relative to the table.
    pub file: String,
}

/// A hint from which stock clients reach `found`, and take it for the latest version.
pub struct StaleHint {
    /// Relative to the table.
    pub file: String,
    pub found: u64,
    pub head: u64,
}

/// The main branch, then the others.
pub async fn all_branches(store: &DatasetStore) -> Result<Vec<Option<String>>> {
    let names = ref_names(store, RefKind::Branch).await?;
    Ok(std::iter::once(None).chain(names.into_iter().map(Some)).collect())
}

fn relative(store: &DatasetStore, path: &str) -> String {
    let inner = path.strip_prefix(store.location().path().as_ref()).unwrap_or(path);
    inner.trim_start_matches('/').to_owned()
}

/// Looks at every version of the other branches, and those of the main branch that are `is_live`.
/// The result is in order of branch, and then oldest first.
pub async fn find_broken_versions(
    store: &DatasetStore,
    is_live: impl Fn(u64) -> bool,
) -> Result<Vec<BrokenVersion>> {
    let mut broken = Vec::new();
    for branch in all_branches(store).await? {
        let mut versions = list_versions(store, branch.as_deref()).await?;
        versions.retain(|version| branch.is_some() || is_live(version.number));
        // Listed after the versions, whose files were all written before them.
        let folder = store.branch_folder(branch.as_deref())?;
        let listing = store.access.store.inner.list(Some(folder.path()));
        let stored: HashSet<String> = listing.map_ok(|it| it.location.into()).try_collect().await?;
        for version in versions {
            let needed = needed_files(store, folder.path(), &version).await?;
            if let Some(path) = needed.iter().find(|path| !stored.contains(*path)) {
                let file = relative(store, path);
                broken.push(BrokenVersion {
                    branch: branch.clone(),
                    version: version.number,
                    file,
                });
            }
        }
    }
    Ok(broken)
}

/// The data, deletion and index files that a version has in its branch's own folder.
async fn needed_files(
    store: &DatasetStore,
    folder: &Path,
    version: &Version,
) -> Result<Vec<String>> {
    let Some((_, bytes)) = store.read(store.location().join(&version.path)?.path()).await? else {
        return Ok(Vec::new());
    };
    let file = ManifestFile::decode(bytes)
        .await
        .map_err(|_| Error::InvalidState(format!("{} cannot be read", version.path)))?;
    let mut paths: Vec<_> =
        fragment_files(folder, &file.manifest.fragments, true).map(String::from).collect();
    for index in file.indices.iter().filter(|index| index.base_id.is_none()) {
        let parts = index.files.iter().flatten();
        paths.extend(parts.map(|it| format!("{folder}/{INDICES_DIR}/{}/{}", index.uuid, it.path)));
    }
    Ok(paths)
}

/// Lance starts from the hint on a store that lists in no order, such as S3 Express.
pub async fn find_stale_hints(store: &DatasetStore) -> Result<Vec<StaleHint>> {
    #[derive(Deserialize)]
    struct Hint {
        version: u64,
    }
    let mut stale = Vec::new();
    for branch in all_branches(store).await? {
        // Listed first, because the collector deletes the hint before it leaves a gap.
        let versions = list_versions(store, branch.as_deref()).await?;
        let numbers: Vec<_> = versions.iter().map(|version| version.number).collect();
        let file = store.branch_folder(branch.as_deref())?.child(VERSIONS_DIR).child(VERSION_HINT);
        let stored = store.read(file.path()).await?;
        let hint = stored.and_then(|(_, bytes)| serde_json::from_slice::<Hint>(&bytes).ok());
        let found = hint.and_then(|hint| probe_upward(&numbers, hint.version));
        if let Some((found, &head)) = found.zip(numbers.last())
            && found < head
        {
            stale.push(StaleHint { file: relative(store, file.path().as_ref()), found, head });
        }
    }
    Ok(stale)
}

/// The last version before the first gap above `hint`. If `hint` itself is gone, clients list.
fn probe_upward(sorted_versions: &[u64], hint: u64) -> Option<u64> {
    (hint..=u64::MAX).take_while(|version| sorted_versions.binary_search(version).is_ok()).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probing_stops_at_the_first_gap() {
        let versions = [1, 2, 5, 6];
        let found = [1, 3, 5, u64::MAX].map(|hint| probe_upward(&versions, hint));
        assert_eq!(found, [Some(2), None, Some(6), None]);
    }
}
