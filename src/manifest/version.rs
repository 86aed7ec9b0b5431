//! One loaded version of a manifest: Lance's stored form, its fragments and its [`Snapshot`].

use std::collections::HashMap;
use std::sync::Arc;

use lance_file::version::ConcreteFileVersion;
use lance_table::format::{DataStorageFormat, Manifest as LanceManifest};
use lance_table::io::commit::ManifestNamingScheme;

use super::fragment::Fragment;
use super::header::Header;
use super::snapshot::Snapshot;
use crate::error::Result;

/// The file format of a new manifest. Every Lance release that has directory catalogs reads it,
/// and it is the cheapest to encode for the few rows of a commit.
const NEW_FILE_FORMAT: ConcreteFileVersion = ConcreteFileVersion::V2_0;

pub(super) struct Version {
    pub snapshot: Arc<Snapshot>,
    pub stored: LanceManifest,
    pub naming: ManifestNamingScheme,
    pub fragments: Vec<Fragment>,
}

impl Version {
    /// Version 0, which stands for a manifest that does not exist.
    pub fn absent() -> Result<Self> {
        let header = Header::initial()?;
        let format = DataStorageFormat::new(NEW_FILE_FORMAT);
        let schema = header.schema.clone();
        let mut stored = LanceManifest::new(schema, Arc::default(), format, HashMap::new());
        stored.version = 0;
        Ok(Self {
            snapshot: Arc::new(Snapshot::empty(Arc::new(header))),
            stored,
            naming: ManifestNamingScheme::V2,
            fragments: Vec::new(),
        })
    }

    pub fn number(&self) -> u64 {
        self.stored.version
    }

    pub fn file_format(&self) -> ConcreteFileVersion {
        self.stored.data_storage_format.version
    }
}
