//! Keeping Lance from committing by itself.
//!
//! Left alone, Lance looks for the head, rebases over the transactions that it finds, silently skips
//! those that were pruned, and writes the manifest. Every dataset that Pennon opens has a handler
//! that shows Lance no version after its own, and passes the manifest that Lance builds to a sink.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use lance_core::datatypes::Field;
use lance_file::version::ConcreteFileVersion;
use lance_io::object_store::ObjectStore;
use lance_table::format::{IndexMetadata, Manifest, Transaction};
use lance_table::io::commit::{
    CommitError, CommitHandler, ManifestLocation, ManifestNamingScheme, ManifestWriter,
    write_manifest_file_to_path,
};
use object_store::path::Path;

use crate::error::{Error, Result};

/// The next version, as Lance has built it.
pub struct BuiltVersion<'a> {
    pub manifest: &'a mut Manifest,
    pub indices: Vec<IndexMetadata>,
    /// Absent if it is too large to go into the manifest.
    pub transaction: Option<Transaction>,
    pub path: Path,
    pub naming: ManifestNamingScheme,
}

#[async_trait]
pub trait VersionSink: Send + Sync {
    async fn accept(&self, built: BuiltVersion<'_>) -> Result<ManifestLocation>;
}

/// A handler for which `head` is the latest version for ever. Without a sink it commits nothing.
pub fn pinned_handler(
    head: Option<ManifestLocation>,
    sink: Option<Arc<dyn VersionSink>>,
) -> Arc<dyn CommitHandler> {
    Arc::new(PinnedHandler { head, sink })
}

struct PinnedHandler {
    head: Option<ManifestLocation>,
    sink: Option<Arc<dyn VersionSink>>,
}

impl fmt::Debug for PinnedHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PinnedHandler").field(&self.head).finish()
    }
}

#[async_trait]
impl CommitHandler for PinnedHandler {
    fn is_version_not_found_definitive(&self) -> bool {
        true
    }

    async fn resolve_latest_location(
        &self,
        base: &Path,
        _: &ObjectStore,
    ) -> lance::Result<ManifestLocation> {
        self.head.clone().ok_or_else(|| lance::Error::not_found(base.to_string()))
    }

    fn list_manifest_locations_since<'a>(
        &self,
        _: &Path,
        _: &'a ObjectStore,
        _: u64,
    ) -> BoxStream<'a, lance::Result<ManifestLocation>> {
        stream::empty().boxed()
    }

    async fn commit(
        &self,
        manifest: &mut Manifest,
        indices: Option<Vec<IndexMetadata>>,
        base: &Path,
        _: &ObjectStore,
        _: ManifestWriter,
        naming: ManifestNamingScheme,
        transaction: Option<Transaction>,
    ) -> Result<ManifestLocation, CommitError> {
        let path = naming.manifest_path(base, manifest.version);
        let indices = indices.unwrap_or_default();
        let outcome = match &self.sink {
            Some(sink) => {
                sink.accept(BuiltVersion { manifest, indices, transaction, path, naming }).await
            }
            None => Err(Error::internal("Lance tried to commit without the committer")),
        };
        // Never `CommitConflict`, on which Lance would retry. The cause survives in Lance's error.
        outcome.map_err(|error| CommitError::OtherError(lance::Error::io_source(error.into())))
    }
}

/// The bytes of a manifest file. Lance writes one only to a store.
pub async fn encode_manifest(
    manifest: &mut Manifest,
    indices: Vec<IndexMetadata>,
    transaction: Option<Transaction>,
) -> Result<Bytes> {
    let memory = ObjectStore::memory();
    let path = Path::from("manifest");
    let indices = Some(indices).filter(|indices| !indices.is_empty());
    write_manifest_file_to_path(&memory, manifest, indices, &path, transaction).await?;
    if manifest.data_storage_format.version != ConcreteFileVersion::V1 {
        forget_dictionary_values(&mut manifest.schema.fields);
    }
    Ok(memory.read_one_all(&path).await?)
}

/// A new table's schema holds the dictionaries of its first batch, which only the legacy format
/// stores. Lance would take the same schema, read back without them, for a different one.
fn forget_dictionary_values(fields: &mut [Field]) {
    for field in fields {
        if let Some(dictionary) = &mut field.dictionary {
            dictionary.values = None;
        }
        forget_dictionary_values(&mut field.children);
    }
}
