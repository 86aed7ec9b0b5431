//! Listing, finding and deleting the versions of a branch.
//!
//! Storage is the only record: a version exists when its manifest file does.

use futures::TryStreamExt;
use lance_table::io::commit::VERSIONS_DIR;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::collector::free_slots;
use super::head::parse_manifest_name;
use super::lance_compat::found;
use super::open::why_missing;
use super::revision::Revision;
use super::store::DatasetStore;
use crate::error::Result;

/// One committed version. Its path is relative to the table.
#[derive(Debug, Clone)]
pub struct Version {
    pub number: u64,
    pub path: String,
    pub size: u64,
    pub e_tag: Option<String>,
    pub timestamp_millis: i64,
}

fn version_of(store: &DatasetStore, file: ObjectMeta) -> Option<Version> {
    let (number, _) = parse_manifest_name(file.location.filename()?)?;
    let path = file.location.as_ref().strip_prefix(store.location().path().as_ref())?;
    Some(Version {
        number,
        path: path.trim_start_matches('/').to_owned(),
        size: file.size,
        e_tag: file.e_tag,
        timestamp_millis: file.last_modified.timestamp_millis(),
    })
}

pub async fn version_at(store: &DatasetStore, path: &Path) -> Result<Option<Version>> {
    let file = found(store.access.store.inner.head(path).await.map_err(Into::into))?;
    Ok(file.and_then(|file| version_of(store, file)))
}

/// Every version of a branch, oldest first.
pub async fn list_versions(store: &DatasetStore, branch: Option<&str>) -> Result<Vec<Version>> {
    let folder = store.branch_folder(branch)?.child(VERSIONS_DIR);
    let files = store.access.store.inner.list(Some(folder.path()));
    let versions = files.try_filter_map(async |file| Ok(version_of(store, file)));
    let mut versions: Vec<Version> = versions.try_collect().await?;
    versions.sort_by_key(|version| version.number);
    Ok(versions)
}

/// The version with this number, or the branch's latest. Neither lists the whole history.
pub async fn find_version(store: &DatasetStore, revision: &Revision) -> Result<Option<Version>> {
    let folder = store.branch_folder(revision.branch.as_deref())?;
    let Some(head) = store.find_head(revision.branch.as_deref()).await? else {
        return Ok(None);
    };
    let number = revision.version.unwrap_or(head.version);
    version_at(store, &head.naming_scheme.manifest_path(folder.path(), number)).await
}

pub async fn require_version(store: &DatasetStore, revision: &Revision) -> Result<Version> {
    match find_version(store, revision).await? {
        Some(version) => Ok(version),
        None => Err(why_missing(store, revision).await),
    }
}

/// Deletes the manifests of these versions of a branch.
pub async fn delete_versions(
    store: &DatasetStore,
    branch: Option<&str>,
    versions: &[Version],
) -> Result<()> {
    let paths =
        versions.iter().map(|version| Ok(store.location().join(&version.path)?.path().clone()));
    let paths = paths.collect::<Result<Vec<_>>>()?;
    free_slots(store, &store.branch_folder(branch)?, paths).await
}
