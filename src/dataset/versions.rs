//! The version operations behind managed versioning.
//!
//! Storage is the only record: a version exists when its manifest file does. So a client that goes
//! through these operations and one that commits directly race for the same file, and one wins.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lance_core::datatypes::Schema;
use lance_table::format::{Manifest, is_detached_version};
use lance_table::io::commit::{ManifestNamingScheme, VERSIONS_DIR};
use lance_table::io::manifest::read_manifest;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::lance_compat::found;
use super::open::why_missing;
use super::revision::{RefKind, Revision};
use super::schema::difference;
use super::store::{DatasetStore, is_prepared};
use crate::error::{Error, Result};

/// One committed version. Its path is relative to the table.
#[derive(Debug, Clone)]
pub struct Version {
    pub number: u64,
    pub path: String,
    pub size: u64,
    pub e_tag: Option<String>,
    pub timestamp_millis: i64,
}

/// A manifest that a client has written and wants published. Its path is relative to the table.
#[derive(Debug)]
pub struct StagedVersion {
    pub branch: Option<String>,
    pub number: u64,
    pub path: String,
    /// How to name the first manifest. Later ones follow it.
    pub naming: ManifestNamingScheme,
    /// What the client says of the file, which must still be so.
    pub size: Option<i64>,
    pub e_tag: Option<String>,
}

/// The bytes of a staged manifest that passed every check, and where they would go.
pub struct ValidatedVersion {
    pub branch: Option<String>,
    pub number: u64,
    pub bytes: Bytes,
    /// Whether it follows the latest version.
    pub is_next: bool,
    pub manifest_flags: u64,
    pub target: Path,
    source: Path,
}

impl ValidatedVersion {
    pub fn taken(&self) -> Error {
        Error::conflict(format!(
            "version {} is taken or out of turn; rebase on the latest version and try again",
            self.number
        ))
    }
}

fn version_of(store: &DatasetStore, file: ObjectMeta) -> Option<Version> {
    let name = file.location.filename().filter(|name| name.ends_with(".manifest"))?;
    let number = ManifestNamingScheme::detect_scheme(name)?.parse_version(name)?;
    let path = file.location.as_ref().strip_prefix(store.location().path().as_ref())?;
    (!is_detached_version(number)).then(|| Version {
        number,
        path: path.trim_start_matches('/').to_owned(),
        size: file.size,
        e_tag: file.e_tag,
        timestamp_millis: file.last_modified.timestamp_millis(),
    })
}

async fn version_at(store: &DatasetStore, path: &Path) -> Result<Option<Version>> {
    let file = found(store.access.store.inner.head(path).await.map_err(Into::into))?;
    Ok(file.and_then(|file| version_of(store, file)))
}

/// Every version of a branch, oldest first.
pub async fn list_versions(store: &DatasetStore, branch: Option<&str>) -> Result<Vec<Version>> {
    let folder = store.chain(branch)?.child(VERSIONS_DIR);
    let files = store.access.store.inner.list(Some(folder.path()));
    let versions = files.try_filter_map(async |file| Ok(version_of(store, file)));
    let mut versions: Vec<Version> = versions.try_collect().await?;
    versions.sort_by_key(|version| version.number);
    Ok(versions)
}

/// The version with this number, or the branch's latest. Neither lists the whole history.
pub async fn find_version(store: &DatasetStore, revision: &Revision) -> Result<Option<Version>> {
    let chain = store.chain(revision.branch.as_deref())?;
    let Some(head) = store.head(&chain).await? else {
        return Ok(None);
    };
    let number = revision.version.unwrap_or(head.version);
    version_at(store, &head.naming_scheme.manifest_path(chain.path(), number)).await
}

pub async fn require_version(store: &DatasetStore, revision: &Revision) -> Result<Version> {
    match find_version(store, revision).await? {
        Some(version) => Ok(version),
        None => Err(why_missing(store, revision).await),
    }
}

/// Reads a staged manifest, and checks that it keeps to this table and to `schema`.
pub async fn validate_staged(
    store: &DatasetStore,
    staged: &StagedVersion,
    schema: Option<&Schema>,
) -> Result<ValidatedVersion> {
    let chain = store.chain(staged.branch.as_deref())?;
    let source = store.location().join(&staged.path)?.path().clone();
    let head = store.head(&chain).await?;
    let naming = head.as_ref().map_or(staged.naming, |head| head.naming_scheme);
    let target = naming.manifest_path(chain.path(), staged.number);

    let bytes = read_staged(store, &source, staged).await?;
    let manifest = decode(&bytes).await?;
    if manifest.version != staged.number || manifest.branch != staged.branch {
        return Err(Error::invalid(format!(
            "the manifest at manifest_path is version {} of {:?}; send those as version and branch",
            manifest.version,
            manifest.branch.as_deref().unwrap_or("main")
        )));
    }
    if is_prepared(&manifest) {
        return Err(Error::invalid(
            "the manifest at manifest_path is a copy of one that a batch holds; stage a new one",
        ));
    }
    store.confine(&manifest)?;
    if let Some(difference) = schema.and_then(|schema| difference(&manifest.schema, schema)) {
        return Err(Error::SchemaMismatch(format!(
            "a partition must keep the schema of its namespace, but {difference}"
        )));
    }

    let mut files = manifest.fragments.iter().flat_map(|it| &it.files);
    let next = match (head, &staged.branch) {
        (Some(head), _) => head.version.saturating_add(1),
        (None, None) => 1,
        // A branch starts with no files of its own, so this one was deleted under its writer.
        (None, Some(name)) if files.any(|file| file.base_id.is_none()) => {
            return Err(RefKind::Branch.not_found(name));
        }
        // It starts at the version that it was made from.
        (None, Some(name)) => RefKind::Branch.check_new(name).map(|()| staged.number)?,
    };
    Ok(ValidatedVersion {
        branch: staged.branch.clone(),
        number: staged.number,
        bytes,
        is_next: staged.number == next,
        manifest_flags: manifest.writer_feature_flags,
        target,
        source,
    })
}

/// Makes a vetted manifest the next version.
pub async fn publish_version(
    store: &DatasetStore,
    validated: &ValidatedVersion,
) -> Result<Version> {
    put_validated(store, validated, validated.bytes.clone()).await?;
    finish_publishing(store, validated).await
}

/// Puts `bytes` in the place of a vetted version, unless another writer came first.
pub async fn put_validated(
    store: &DatasetStore,
    validated: &ValidatedVersion,
    bytes: Bytes,
) -> Result<()> {
    let created = validated.is_next && store.create(&validated.target, bytes.clone()).await?;
    // Finding the same bytes there means that an earlier try of this call succeeded.
    if created || store.read(&validated.target).await?.is_some_and(|(_, found)| found == bytes) {
        return Ok(());
    }
    Err(validated.taken())
}

/// Clears away the staged file of a version that now stands, and describes that version.
pub async fn finish_publishing(
    store: &DatasetStore,
    validated: &ValidatedVersion,
) -> Result<Version> {
    if is_staging_file(&validated.source)
        && let Err(cause) = store.access.store.inner.delete(&validated.source).await
    {
        tracing::debug!(%cause, "a staged manifest stays in storage");
    }
    let version = version_at(store, &validated.target).await?;
    version.ok_or_else(|| Error::conflict("the new version was deleted at once"))
}

async fn read_staged(store: &DatasetStore, path: &Path, staged: &StagedVersion) -> Result<Bytes> {
    // No store takes a longer name, and a file system would report it as a fault of its own.
    let is_possible =
        path.as_ref().len() <= 1024 && path.parts().all(|it| it.as_ref().len() <= 255);
    let read = if is_possible { store.read(path).await? } else { None };
    let (file, bytes) =
        read.ok_or_else(|| Error::invalid("there is no file at manifest_path; write it first"))?;
    let differs = |field| {
        Err(Error::invalid(format!(
            "{field} is not that of the file at manifest_path; stage the manifest again"
        )))
    };
    if staged.size.is_some_and(|size| u64::try_from(size) != Ok(file.size)) {
        return differs("manifest_size");
    }
    match staged.e_tag.as_ref().zip(file.e_tag) {
        Some((given, found)) if given.trim_matches('"') != found.trim_matches('"') => {
            differs("e_tag")
        }
        _ => Ok(bytes),
    }
}

/// Deletes the manifests of these versions of a branch.
pub async fn delete_versions(
    store: &DatasetStore,
    branch: Option<&str>,
    doomed: &[Version],
) -> Result<()> {
    let paths =
        doomed.iter().map(|version| Ok(store.location().join(&version.path)?.path().clone()));
    let paths = paths.collect::<Result<Vec<_>>>()?;
    // Lance probes onward from its hint, and would stop at the gap that this leaves.
    let hint = store.chain(branch)?.child(VERSIONS_DIR).child("latest_version_hint.json");
    let objects = &store.access.store.inner;
    found(objects.delete(hint.path()).await.map_err(Into::into))?;
    let mut outcomes = objects.delete_stream(stream::iter(paths).map(Ok).boxed());
    while let Some(outcome) = outcomes.next().await {
        found(outcome.map_err(Into::into))?;
    }
    Ok(())
}

/// Decodes the very bytes that will be published, since the client can swap the staged file.
pub async fn decode(bytes: &Bytes) -> Result<Manifest> {
    let (store, path) = (lance_io::object_store::ObjectStore::memory(), Path::from("staged"));
    store.inner.put(&path, bytes.clone().into()).await?;
    let decoded = tokio::spawn(async move { read_manifest(&store, &path, None).await }).await;
    decoded
        .ok()
        .and_then(Result::ok)
        .ok_or_else(|| Error::invalid("the file at manifest_path is not a Lance manifest"))
}

/// Whether this is Lance's `<version>.manifest-<uuid>`, which nothing refers to once published.
fn is_staging_file(path: &Path) -> bool {
    path.filename().is_some_and(|name| name.contains(".manifest-"))
}
