//! Storage access for the `__manifest` folder: the paths of its files, and requests for them.
//!
//! Every request has a timeout, so a store that hangs cannot stall the catalog.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, Stream, StreamExt, TryStreamExt};
use lance_table::format::{DeletionFile, Manifest as LanceManifest};
use lance_table::io::commit::{ManifestNamingScheme, VERSIONS_DIR};
use lance_table::io::deletion::deletion_file_path;
use object_store::path::Path;
use object_store::{Error as StoreError, ObjectStore, ObjectStoreExt, PutMode};

use crate::error::{Error, Result};
use crate::storage::{Backend, Location};

pub(super) const DATA_DIR: &str = "data";

const READ_TIMEOUT: Duration = Duration::from_secs(6);
/// Longer than a read's, because a busy disk can take seconds to sync.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// A large file gets more time, at this rate.
const MIN_BYTES_PER_MILLI: u64 = 1000;

/// A file's ETag, which tells one write of a path from another. Some stores give none.
#[derive(Clone, Debug, Default)]
pub(super) struct ETag(Option<String>);

impl ETag {
    /// A missing ETag matches any other.
    pub fn matches(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => true,
        }
    }
}

/// The file of one version, as it was read.
pub(super) struct VersionFile {
    pub number: u64,
    pub naming: ManifestNamingScheme,
    pub bytes: Bytes,
    pub e_tag: ETag,
}

#[derive(Clone)]
pub(super) struct Folder {
    pub location: Location,
    store: Arc<dyn ObjectStore>,
}

impl Folder {
    pub fn new(location: Location) -> Self {
        let store = location.store();
        Self { location, store }
    }

    pub fn is_local(&self) -> bool {
        matches!(self.location.backend(), Backend::Local)
    }

    pub fn path(&self, name: &str) -> Path {
        self.location.path().clone().join(name)
    }

    pub fn version_path(&self, naming: ManifestNamingScheme, number: u64) -> Path {
        naming.manifest_path(self.location.path(), number)
    }

    pub fn data_path(&self, name: &str) -> Path {
        name.split('/').fold(self.path(DATA_DIR), Path::join)
    }

    pub fn deletion_path(&self, fragment: u64, file: &DeletionFile) -> Path {
        deletion_file_path(self.location.path(), fragment, file)
    }

    /// Every data and deletion file that a version needs.
    pub fn files_of(&self, version: &LanceManifest) -> Vec<Path> {
        let mut paths = Vec::new();
        for fragment in version.fragments.iter() {
            paths.extend(fragment.files.iter().map(|file| self.data_path(&file.path)));
            let deletions = fragment.deletion_file.as_ref();
            paths.extend(deletions.map(|file| self.deletion_path(fragment.id, file)));
        }
        paths
    }

    /// Logs a file that cannot be understood, and gives the error for the callers.
    pub fn report_damage(&self, path: &Path, cause: &dyn Display) -> Error {
        tracing::error!(manifest = %self.location, %path, %cause, "a manifest is damaged");
        let name = path.filename().unwrap_or_default();
        Error::InvalidState(format!(
            "the catalog's __manifest is damaged: its file {name} is missing or unreadable; \
             nothing is written until that file is restored, and the server's log has the cause"
        ))
    }

    pub async fn get(&self, path: &Path) -> Result<Option<(Bytes, ETag)>> {
        let Some(found) = optional(with_timeout(READ_TIMEOUT, self.store.get(path)).await?)? else {
            return Ok(None);
        };
        let e_tag = ETag(found.meta.e_tag.clone());
        let limit = READ_TIMEOUT + transfer_time(found.meta.size);
        Ok(Some((with_timeout(limit, found.bytes()).await??, e_tag)))
    }

    pub async fn get_version(
        &self,
        naming: ManifestNamingScheme,
        number: u64,
    ) -> Result<Option<VersionFile>> {
        let found = self.get(&self.version_path(naming, number)).await?;
        Ok(found.map(|(bytes, e_tag)| VersionFile { number, naming, bytes, e_tag }))
    }

    pub async fn head(&self, path: &Path) -> Result<Option<ETag>> {
        let found = optional(with_timeout(READ_TIMEOUT, self.store.head(path)).await?)?;
        Ok(found.map(|meta| ETag(meta.e_tag)))
    }

    /// Whether `path` still holds the write that returned `e_tag`.
    pub async fn still_has(&self, path: &Path, e_tag: &ETag) -> Result<bool> {
        Ok(self.head(path).await?.is_some_and(|now| now.matches(e_tag)))
    }

    /// Writes a file whose name is unique.
    pub async fn put(&self, path: &Path, bytes: Bytes) -> Result<()> {
        let limit = WRITE_TIMEOUT + transfer_time(bytes.len() as u64);
        with_timeout(limit, self.store.put(path, bytes.into())).await??;
        Ok(())
    }

    /// Put-if-absent. `None` means that the file exists. The store's client retries, so the
    /// existing file may come from an earlier try of this same call.
    pub async fn create(&self, path: &Path, bytes: Bytes) -> Result<Option<ETag>> {
        let limit = WRITE_TIMEOUT + transfer_time(bytes.len() as u64);
        let mode = PutMode::Create.into();
        match with_timeout(limit, self.store.put_opts(path, bytes.into(), mode)).await? {
            Ok(written) => Ok(Some(ETag(written.e_tag))),
            Err(StoreError::AlreadyExists { .. } | StoreError::Precondition { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Refuses a store that would let two replicas both write one version.
    pub async fn check_conditional_writes(&self) -> Result<()> {
        let trial = self.location.require_conditional_writes();
        with_timeout(WRITE_TIMEOUT * 2, trial).await?
    }

    /// Deletes files, whether or not they exist.
    pub async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let mut outcomes = self.store.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(outcome) = with_timeout(WRITE_TIMEOUT, outcomes.next()).await? {
            optional(outcome)?;
        }
        Ok(())
    }

    /// Best-effort delete, for files that do no harm if they stay.
    pub async fn discard(&self, paths: Vec<Path>) {
        if let Err(cause) = self.delete(paths).await {
            tracing::debug!(manifest = %self.location, %cause, "unused files stay for now");
        }
    }

    /// Every file below the subfolder `name`.
    pub fn list(&self, name: &str) -> impl Stream<Item = Result<Path>> + Unpin + use<> {
        let files = self.store.list(Some(&self.path(name)));
        Box::pin(stream::try_unfold(files, |mut files| async {
            let next = with_timeout(READ_TIMEOUT, files.try_next()).await??;
            Ok(next.map(|file| (file.location, files)))
        }))
    }

    /// The highest version that a listing shows.
    pub async fn list_latest(&self) -> Result<Option<(ManifestNamingScheme, u64)>> {
        let lists_in_order = match self.location.backend() {
            Backend::Local => false,
            // The suffix marks an S3 Express bucket.
            Backend::S3 { bucket, .. } => !bucket.ends_with("--x-s3"),
            _ => true,
        };
        let mut latest = None;
        let mut files = self.list(VERSIONS_DIR);
        while let Some(path) = files.try_next().await? {
            let Some((naming, number)) = parse_version(&path) else {
                continue;
            };
            if latest.is_none_or(|(_, highest)| number > highest) {
                latest = Some((naming, number));
            }
            // V2 names sort from the newest version to the oldest.
            if lists_in_order && naming == ManifestNamingScheme::V2 {
                break;
            }
        }
        Ok(latest)
    }
}

pub(super) fn parse_version(path: &Path) -> Option<(ManifestNamingScheme, u64)> {
    let name = path.filename()?;
    let naming = ManifestNamingScheme::detect_scheme(name)?;
    Some((naming, naming.parse_version(name)?))
}

fn transfer_time(bytes: u64) -> Duration {
    Duration::from_millis(bytes / MIN_BYTES_PER_MILLI)
}

async fn with_timeout<T>(limit: Duration, request: impl Future<Output = T>) -> Result<T> {
    let late = |_| Error::Unavailable(format!("no answer within {} s", limit.as_secs()));
    tokio::time::timeout(limit, request).await.map_err(late)
}

fn optional<T>(outcome: object_store::Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(found) => Ok(Some(found)),
        Err(StoreError::NotFound { .. }) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
