//! The version operations behind managed versioning.
//!
//! Storage is the only record: a version exists when its manifest file does. So a client that goes
//! through these operations and one that commits directly race for the same file, and one wins.

use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lance_core::datatypes::Schema;
use lance_table::format::{Manifest, is_detached_version};
use lance_table::io::commit::{ManifestNamingScheme, VERSIONS_DIR};
use lance_table::io::manifest::read_manifest;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode};

use super::handle::{Revision, Table, found};
use super::schema::difference;
use crate::error::{Error, Result};
use crate::storage::Location;

const LARGEST_MANIFEST_BYTES: u64 = 256 << 20;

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
}

impl Table {
    /// The folder that holds the files of a branch.
    fn chain(&self, branch: Option<&str>) -> Result<Location> {
        match branch {
            Some(name) => self.location().child("tree").join(name),
            None => Ok(self.location().clone()),
        }
    }

    fn version_of(&self, file: ObjectMeta) -> Option<Version> {
        let name = file
            .location
            .filename()
            .filter(|name| name.ends_with(".manifest"))?;
        let number = ManifestNamingScheme::detect_scheme(name)?.parse_version(name)?;
        let path = file
            .location
            .as_ref()
            .strip_prefix(self.location().path().as_ref())?;
        (!is_detached_version(number)).then(|| Version {
            number,
            path: path.trim_start_matches('/').to_owned(),
            size: file.size,
            e_tag: file.e_tag,
            timestamp_millis: file.last_modified.timestamp_millis(),
        })
    }

    async fn version_at(&self, path: &Path) -> Result<Option<Version>> {
        let file = found(self.access.store.inner.head(path).await.map_err(Into::into))?;
        Ok(file.and_then(|file| self.version_of(file)))
    }

    /// Every version of a branch, oldest first.
    pub async fn versions(&self, branch: Option<&str>) -> Result<Vec<Version>> {
        let folder = self.chain(branch)?.child(VERSIONS_DIR);
        let files = self.access.store.inner.list(Some(folder.path()));
        let versions = files.try_filter_map(async |file| Ok(self.version_of(file)));
        let mut versions: Vec<Version> = versions.try_collect().await?;
        versions.sort_by_key(|version| version.number);
        Ok(versions)
    }

    /// The version with this number, or the branch's latest. Neither lists the whole history.
    pub async fn version(&self, revision: &Revision) -> Result<Option<Version>> {
        let chain = self.chain(revision.branch.as_deref())?;
        let Some(head) = self.head(&chain).await? else {
            return Ok(None);
        };
        let number = revision.version.unwrap_or(head.version);
        self.version_at(&head.naming_scheme.manifest_path(chain.path(), number))
            .await
    }

    pub async fn require_version(&self, revision: &Revision) -> Result<Version> {
        self.version(revision)
            .await?
            .ok_or_else(|| revision.not_found())
    }

    /// Makes a staged manifest the next version, if it keeps to this table and to `schema`.
    pub async fn publish(
        &self,
        staged: &StagedVersion,
        schema: Option<&Schema>,
    ) -> Result<Version> {
        let chain = self.chain(staged.branch.as_deref())?;
        let source = self.location().join(&staged.path)?.path().clone();
        let head = self.head(&chain).await?;
        let naming = head
            .as_ref()
            .map_or(staged.naming, |head| head.naming_scheme);
        let target = naming.manifest_path(chain.path(), staged.number);

        let bytes = self.read_staged(&source).await?;
        let manifest = self.decode(&bytes).await?;
        if manifest.version != staged.number || manifest.branch != staged.branch {
            return Err(Error::invalid(format!(
                "the manifest at manifest_path is version {} of {:?}; send those as version and branch",
                manifest.version,
                manifest.branch.as_deref().unwrap_or("main")
            )));
        }
        self.confine(&manifest)?;
        if let Some(difference) = schema.and_then(|schema| difference(&manifest.schema, schema)) {
            return Err(Error::SchemaMismatch(format!(
                "a partition must keep the schema of its namespace, but {difference}"
            )));
        }

        // A branch starts at the version that it was made from, the main one at 1.
        let first = if staged.branch.is_some() {
            staged.number
        } else {
            1
        };
        let next = head.map_or(first, |head| head.version.saturating_add(1));
        let store = &self.access.store.inner;
        let created = staged.number == next
            && match store
                .put_opts(&target, bytes.clone().into(), PutMode::Create.into())
                .await
            {
                Ok(_) => true,
                Err(object_store::Error::AlreadyExists { .. }) => false,
                Err(error) => return Err(error.into()),
            };
        // Finding the same bytes there means that an earlier try of this call succeeded.
        if !created && self.read(&target).await?.as_ref() != Some(&bytes) {
            return Err(Error::Conflict(format!(
                "version {} is taken or out of turn; rebase on the latest version and try again",
                staged.number
            )));
        }
        if is_staging_file(&source)
            && let Err(cause) = store.delete(&source).await
        {
            tracing::debug!(%cause, "a staged manifest stays in storage");
        }
        let version = self.version_at(&target).await?;
        version.ok_or_else(|| Error::Conflict("the new version was deleted at once".into()))
    }

    async fn read(&self, path: &Path) -> Result<Option<Bytes>> {
        let Some(file) = found(self.access.store.inner.get(path).await.map_err(Into::into))? else {
            return Ok(None);
        };
        if file.meta.size > LARGEST_MANIFEST_BYTES {
            return Err(Error::invalid(
                "a manifest may take up to 256 MiB; compact the table",
            ));
        }
        Ok(Some(file.bytes().await?))
    }

    async fn read_staged(&self, path: &Path) -> Result<Bytes> {
        let bytes = self.read(path).await?;
        bytes.ok_or_else(|| Error::invalid("there is no file at manifest_path; write it first"))
    }

    /// Decodes the very bytes that will be published, since the client can swap the staged file.
    async fn decode(&self, bytes: &Bytes) -> Result<Manifest> {
        let (store, path) = (
            lance_io::object_store::ObjectStore::memory(),
            Path::from("staged"),
        );
        store.inner.put(&path, bytes.clone().into()).await?;
        let decoded = tokio::spawn(async move { read_manifest(&store, &path, None).await }).await;
        decoded
            .ok()
            .and_then(Result::ok)
            .ok_or_else(|| Error::invalid("the file at manifest_path is not a Lance manifest"))
    }

    /// Deletes the manifests of the versions in `ranges`, and gives their number.
    pub async fn delete_versions(
        &self,
        branch: Option<&str>,
        ranges: &[Range<u64>],
    ) -> Result<usize> {
        let mut doomed = self.versions(branch).await?;
        doomed.retain(|version| ranges.iter().any(|range| range.contains(&version.number)));
        let paths = doomed
            .iter()
            .map(|version| Ok(self.location().join(&version.path)?.path().clone()));
        let paths = paths.collect::<Result<Vec<_>>>()?;
        // Lance probes onward from its hint, and would stop at the gap that this leaves.
        let hint = self
            .chain(branch)?
            .child(VERSIONS_DIR)
            .child("latest_version_hint.json");
        let store = &self.access.store.inner;
        found(store.delete(hint.path()).await.map_err(Into::into))?;
        store
            .delete_stream(stream::iter(paths).map(Ok).boxed())
            .try_collect::<Vec<_>>()
            .await?;
        Ok(doomed.len())
    }
}

/// Whether this is Lance's `<version>.manifest-<uuid>`, which nothing refers to once published.
fn is_staging_file(path: &Path) -> bool {
    path.filename()
        .is_some_and(|name| name.contains(".manifest-"))
}
