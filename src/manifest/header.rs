//! The part of a version that is not rows: schema, table metadata and feature flags.
//!
//! A manifest that Pennon cannot read or write safely is refused here.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema as ArrowSchema, SchemaRef};
use lance_core::datatypes::{LANCE_UNENFORCED_PRIMARY_KEY_POSITION, Schema};
use lance_file::version::ConcreteFileVersion;
use lance_table::feature_flags::{ensure_can_read_manifest, ensure_can_write_manifest};
use lance_table::format::Manifest as LanceManifest;

use super::entry::Entry;
use crate::error::{Error, Result};
use crate::format::{FORMAT_VERSION_KEY, NEWEST_FORMAT};

pub(super) const OBJECT_ID: &str = "object_id";
pub(super) const OBJECT_TYPE: &str = "object_type";
pub(super) const LOCATION: &str = "location";
pub(super) const METADATA: &str = "metadata";
pub(super) const CORE_COLUMNS: [&str; 4] = [OBJECT_ID, OBJECT_TYPE, LOCATION, METADATA];

const READER_FLAGS: &str = "lance.namespace.manifest.reader_feature_flags";
const WRITER_FLAGS: &str = "lance.namespace.manifest.writer_feature_flags";

const RESERVED_KEYS: [&str; 3] = [READER_FLAGS, WRITER_FLAGS, FORMAT_VERSION_KEY];

/// A manifest has the lowest format that can express it, so that older releases can go on using it.
const FIRST_FORMAT: u64 = 1;
/// A writer feature flag that stock writers do not know, so they refuse to write the manifest.
const PENNON_WRITERS_ONLY: u64 = 1 << 62;

#[derive(Clone, Debug)]
pub(super) struct Header {
    pub schema: Schema,
    pub arrow: SchemaRef,
    /// The table metadata without [`RESERVED_KEYS`].
    pub metadata: HashMap<String, String>,
    pub format: u64,
    writer_flags: u64,
    /// Files may still hold the ids of dropped columns, so a new column starts above this.
    max_field_id: i32,
}

impl Header {
    /// The header of a new manifest, with the schema that stock writers give theirs.
    pub fn initial() -> Result<Self> {
        let primary_key = [(LANCE_UNENFORCED_PRIMARY_KEY_POSITION.into(), "0".into())];
        let base_object = Field::new(OBJECT_ID, DataType::Utf8, true);
        let arrow = ArrowSchema::new(vec![
            Field::new(OBJECT_ID, DataType::Utf8, false).with_metadata(primary_key.into()),
            Field::new(OBJECT_TYPE, DataType::Utf8, false),
            Field::new(LOCATION, DataType::Utf8, true),
            Field::new(METADATA, DataType::Utf8, true),
            Field::new_list("base_objects", base_object, true),
        ]);
        Ok(Self {
            schema: Schema::try_from(&arrow)?,
            arrow: Arc::new(arrow),
            metadata: HashMap::new(),
            format: FIRST_FORMAT,
            writer_flags: 0,
            max_field_id: -1,
        })
    }

    pub fn read(manifest: &LanceManifest) -> Result<Self> {
        let format = metadata_number(manifest, FORMAT_VERSION_KEY)?;
        if format > NEWEST_FORMAT {
            return Err(Error::Unsupported(format!(
                "the catalog is stored in format {format} and this Pennon knows format \
                 {NEWEST_FORMAT}; upgrade Pennon"
            )));
        }
        let flags = metadata_number(manifest, READER_FLAGS)?;
        if flags != 0 {
            return Err(unknown_feature(&format!("reader feature flags {flags}")));
        }
        ensure_can_read_manifest(manifest)?;
        let has_overlays = manifest.fragments.iter().any(|f| !f.overlays.is_empty());
        if has_overlays || !manifest.base_paths.is_empty() {
            return Err(unknown_feature("overlay files or base paths"));
        }
        if manifest.data_storage_format.version == ConcreteFileVersion::V1 {
            return Err(unknown_feature("Lance's legacy file format"));
        }
        let arrow = ArrowSchema::from(&manifest.schema);
        if let Some(name) = CORE_COLUMNS.iter().find(|c| arrow.index_of(c).is_err()) {
            return Err(Error::InvalidState(format!(
                "__manifest has no column {name}, so it is not a directory catalog"
            )));
        }
        let mut metadata = manifest.table_metadata.clone();
        metadata.retain(|key, _| !RESERVED_KEYS.contains(&key.as_str()));
        Ok(Self {
            schema: manifest.schema.clone(),
            arrow: Arc::new(arrow),
            metadata,
            format: format.max(FIRST_FORMAT),
            writer_flags: metadata_number(manifest, WRITER_FLAGS)?,
            max_field_id: manifest.max_field_id(),
        })
    }

    /// Refuses to build on a version with features that a commit would have to maintain.
    pub fn check_writable(manifest: &LanceManifest) -> Result<()> {
        let flags = metadata_number(manifest, WRITER_FLAGS)? & !PENNON_WRITERS_ONLY;
        if flags != 0 {
            return Err(unknown_feature(&format!("writer feature flags {flags}")));
        }
        if manifest.uses_stable_row_ids() {
            return Err(unknown_feature("stable row ids"));
        }
        Ok(ensure_can_write_manifest(manifest)?)
    }

    /// The table metadata to store, with the format version and the writer flags.
    pub fn table_metadata(&self) -> HashMap<String, String> {
        let mut stored = self.metadata.clone();
        stored.insert(FORMAT_VERSION_KEY.into(), self.format.to_string());
        if self.writer_flags != 0 {
            stored.insert(WRITER_FLAGS.into(), self.writer_flags.to_string());
        }
        stored
    }

    /// Whether storing `other` in place of this would change nothing.
    pub fn same_as(&self, other: &Self) -> bool {
        (self.format, self.writer_flags) == (other.format, other.writer_flags)
            && self.metadata == other.metadata
            && self.arrow == other.arrow
    }

    /// Whether rows that were decoded under `earlier` mean the same under this header.
    pub fn extends(&self, earlier: &Self) -> bool {
        self.schema.fields.starts_with(&earlier.schema.fields)
    }

    pub fn set_metadata(&mut self, key: &str, value: &str) {
        if !RESERVED_KEYS.contains(&key) {
            self.metadata.insert(key.into(), value.into());
        }
    }

    pub fn exclude_stock_writers(&mut self) {
        self.writer_flags |= PENNON_WRITERS_ONLY;
    }

    pub fn add_column(&mut self, name: &str, data_type: DataType) -> Result<()> {
        let refuse = |cause: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot add column {name:?} to __manifest: {cause}"))
        };
        if let Ok(field) = self.arrow.field_with_name(name) {
            let present = field.data_type();
            if *present == data_type {
                return Ok(());
            }
            return Err(refuse(&format!("it is {present}, not {data_type}")));
        }
        let field = Field::new(name, data_type, true);
        let mut schema = self.schema.clone();
        schema
            .extend(std::slice::from_ref(&field))
            .and_then(|()| schema.try_set_field_id(Some(self.max_field_id)))
            .and_then(|()| schema.validate())
            .map_err(|cause| refuse(&Error::from(cause)))?;
        let arrow = ArrowSchema::from(&schema);
        // Another replica would otherwise read back values that differ from those written.
        if arrow.field_with_name(name)?.data_type() != field.data_type() {
            return Err(refuse(&format!("Lance has no type {}", field.data_type())));
        }
        self.schema = schema;
        self.arrow = Arc::new(arrow);
        Ok(())
    }

    /// Refuses a row that the schema cannot hold, which would fail its whole batch later.
    pub fn check(&self, entry: &Entry) -> Result<()> {
        let refuse = |cause: String| {
            let id = entry.id();
            Err(Error::invalid(format!("cannot store {id:?}: {cause}")))
        };
        for (name, value) in entry.columns() {
            let given = value.data_type();
            match self.arrow.field_with_name(name).map(Field::data_type) {
                Ok(_) if CORE_COLUMNS.contains(&&**name) => {
                    return refuse(format!("column {name} of __manifest is reserved"));
                }
                Ok(wanted) if *wanted == given => {}
                Ok(wanted) => return refuse(format!("column {name} is {wanted}, not {given}")),
                Err(_) => return refuse(format!("__manifest has no column {name}")),
            }
        }
        let lacks = |name: &str| match name {
            OBJECT_ID | OBJECT_TYPE => false,
            LOCATION => entry.location().is_none(),
            METADATA => entry.metadata().is_none(),
            other => entry.column(other).is_none(),
        };
        let mut fields = self.arrow.fields().iter();
        match fields.find(|field| !field.is_nullable() && lacks(field.name())) {
            Some(field) => refuse(format!("column {} may not be null", field.name())),
            None => Ok(()),
        }
    }
}

fn metadata_number(manifest: &LanceManifest, key: &str) -> Result<u64> {
    let Some(text) = manifest.table_metadata.get(key) else {
        return Ok(0);
    };
    text.parse().map_err(|_| unknown_feature(&format!("{key} = {text:?}")))
}

fn unknown_feature(feature: &str) -> Error {
    Error::Unsupported(format!(
        "__manifest uses {feature}, which this Pennon does not support; upgrade Pennon, or use \
         the program that wrote it"
    ))
}
