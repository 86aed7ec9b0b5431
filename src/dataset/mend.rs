//! Mending the manifests of a main branch that a direct writer has filled with junk.
//!
//! A junk manifest is overwritten by a copy of the version below it. Deleting it would free its slot
//! for a slow writer, and give a second repair the chance to delete the version that took its place.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::Schema;
use lance_table::feature_flags::can_write_dataset;
use lance_table::format::Manifest;
use lance_table::io::commit::{ManifestLocation, ManifestNamingScheme};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::collector::free_slots;
use super::head::parse_manifest_name;
use super::manifest_checks::{is_sealed, renumber_schema};
use super::manifest_file::ManifestFile;
use super::prepared::encode_after;
use super::rows::empty_dataset;
use super::store::{DatasetStore, is_prepared};
use super::versions::{Version, list_versions};
use crate::error::{Error, Result};
use crate::format::PREPARED_FLAG;

/// No history reaches this number, and too few versions could follow one that is near the maximum.
const MAX_VERSION: u64 = 1 << 53;

/// Whether a version can follow this one, now or once a batch has settled it.
pub fn is_writable(manifest: &Manifest) -> bool {
    !is_sealed(manifest)
        && manifest.version < MAX_VERSION
        && can_write_dataset(manifest.writer_feature_flags & !PREPARED_FLAG)
}

/// The work under way that may have left a version which no commit can follow.
#[derive(Clone, Copy)]
pub struct Held {
    pub by_repartition: bool,
    pub by_batch: bool,
}

/// The manifests of a main branch, sorted into those that can be used and those that cannot.
pub struct Slots {
    store: Arc<DatasetStore>,
    /// Oldest first.
    pub usable: Vec<ManifestLocation>,
    pub junk: Vec<ManifestLocation>,
}

impl Slots {
    pub async fn survey(store: Arc<DatasetStore>, held: Held) -> Result<Self> {
        let mut slots = Self { store, usable: Vec::new(), junk: Vec::new() };
        let now = chrono::Utc::now();
        // A younger version may be of a batch that has begun since `held` was found out.
        let abandoned = (now - slots.store.options.slot_lease).timestamp_millis();
        for version in list_versions(&slots.store, None).await? {
            let location = slots.locate(&version)?;
            let is_usable = match slots.open(&location).await {
                Ok(dataset) => {
                    let manifest = dataset.manifest();
                    (is_writable(manifest) || (held.by_repartition && is_sealed(manifest)))
                        && (!is_prepared(manifest)
                            || held.by_batch
                            || version.timestamp_millis >= abandoned)
                }
                // It has been pruned since the listing.
                Err(Error::MissingFile) => continue,
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(_) => false,
            };
            if is_usable { &mut slots.usable } else { &mut slots.junk }.push(location);
        }
        Ok(slots)
    }

    fn locate(&self, version: &Version) -> Result<ManifestLocation> {
        let path = self.store.location().join(&version.path)?.path().clone();
        let naming = path.filename().and_then(parse_manifest_name).map(|(_, naming)| naming);
        Ok(ManifestLocation {
            version: version.number,
            path,
            size: Some(version.size),
            naming_scheme: naming.unwrap_or(ManifestNamingScheme::V2),
            e_tag: version.e_tag.clone(),
            identity: None,
        })
    }

    pub async fn open(&self, location: &ManifestLocation) -> Result<Arc<Dataset>> {
        let dataset = self.store.load(None, location.clone(), None).await?;
        self.store.confine(dataset.manifest())?;
        Ok(Arc::new(dataset))
    }

    /// Whether no writer of this dataset would ever put a version under this name.
    fn is_stray(&self, junk: &ManifestLocation) -> bool {
        let naming = self.usable.last().map_or(ManifestNamingScheme::V2, |it| it.naming_scheme);
        junk.naming_scheme != naming || !(1..MAX_VERSION).contains(&junk.version)
    }

    /// The junk that [`Slots::mend`] overwrites. It deletes the rest.
    pub fn replaced(&self) -> impl Iterator<Item = &ManifestLocation> {
        self.junk.iter().filter(|junk| !self.is_stray(junk))
    }

    /// Gets rid of the junk. Below the first usable version it becomes an empty table of `schema`.
    pub async fn mend(&self, schema: &Schema) -> Result<()> {
        let strays = self.junk.iter().filter(|junk| self.is_stray(junk));
        let strays: Vec<Path> = strays.map(|junk| junk.path.clone()).collect();
        free_slots(&self.store, self.store.location(), strays).await?;
        for junk in self.replaced().collect::<Vec<_>>() {
            let below = self.usable.iter().rfind(|usable| usable.version < junk.version);
            let before = junk.version - 1;
            let bytes = if let Some(below) = below {
                let (_, bytes) = self.store.read(&below.path).await?.ok_or(Error::MissingFile)?;
                let ManifestFile { manifest, indices, .. } = ManifestFile::decode(bytes).await?;
                let restore = Operation::Restore { version: below.version };
                encode_after(before, manifest, indices, restore).await?
            } else {
                let mut manifest =
                    empty_dataset(&Arc::new(schema.into())).await?.manifest().clone();
                renumber_schema(&mut manifest.schema, schema);
                let overwrite = Operation::Overwrite {
                    fragments: Vec::new(),
                    schema: manifest.schema.clone(),
                    config_upsert_values: None,
                    initial_bases: None,
                };
                encode_after(before, manifest, Vec::new(), overwrite).await?
            };
            self.store.access.store.inner.put(&junk.path, bytes.into()).await?;
        }
        Ok(())
    }
}
