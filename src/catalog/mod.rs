//! Turning a caller and an id into an authorized target; the life of namespaces and tables.
//!
//! Every public method takes a [`Scope`](crate::auth::Scope) and checks it before it reveals or
//! changes anything. A dataset is reached only through a [`Target`].

mod adoption;
mod browse;
mod drop;
mod handle;
mod listing;
mod locations;
mod mount;
mod namespaces;
mod partitions;
mod resolve;
mod tables;
mod target;
mod tombstones;
mod v1_tables;

pub use adoption::is_anchor;
pub use browse::PartitionInfo;
pub use drop::postponed;
pub use handle::{
    Part, READ_VERSION, RESHAPED, UNPUBLISHED, only_declared, read_version, reshaped, unpublished,
};
pub use locations::{Claim, fresh_folder};
pub use mount::{MOUNT, View, is_mounted};
pub use namespaces::DropBehavior;
pub use resolve::Place;
pub use tables::{Removed, require_free, require_unchanged, take_row};
pub use target::{Partitioned, Target, across, each_to_its_end};
pub use tombstones::{CredentialLife, Deletion, GRACE, is_drawn_at_random};
pub use v1_tables::v1_name;

use std::collections::HashMap;
use std::sync::Arc;

use self::mount::{Mount, Mounts};
use self::tombstones::{CredentialLife, Deletions};
use self::v1_tables::Folders;
use crate::dataset::Tables;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::maintenance::{Upkeep, UpkeepOptions};
use crate::manifest::{Entry, Manifest, ManifestOptions};
use crate::partition::FilterText;
use crate::storage::{Location, Storage};

/// Every replica keeps every row's properties in memory.
const LARGEST_PROPERTIES: usize = 64 << 10;

const CHECKED_VERSIONS: u64 = 65_536;
pub const OWN_PROPERTIES: &str = "pennon.";

pub type Properties = HashMap<String, String>;

/// What to do when the thing to be created exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CreateMode {
    Create,
    ExistOk,
    Overwrite,
}

pub struct Catalog {
    pub storage: Storage,
    pub root: Arc<Mount>,
    pub mounts: Mounts,
    pub folders: Folders,
    pub deletions: Deletions,
    pub tables: Tables,
    pub limits: Limits,
    pub read_only: bool,
    pub upkeep: Upkeep,
    /// Whether a version of a partition, known by its time, has no row that passes a filter.
    pub without_rows: moka::future::Cache<(Location, u128, Option<FilterText>), bool>,
}

impl Catalog {
    pub fn new(
        storage: Storage,
        options: &ManifestOptions,
        credentials: CredentialLife,
        tables: Tables,
        limits: Limits,
        upkeep: UpkeepOptions,
    ) -> Result<Self> {
        Ok(Self {
            root: Arc::new(Mount::new(storage.root().clone(), options.clone())?),
            mounts: Mounts::new(storage.root().clone(), options.clone()),
            folders: Folders::default(),
            deletions: Deletions::new(&storage, options, credentials)?,
            tables,
            storage,
            limits,
            read_only: options.read_only,
            upkeep: Upkeep::new(upkeep),
            without_rows: moka::future::Cache::new(CHECKED_VERSIONS),
        })
    }

    pub fn manifest(&self) -> &Manifest {
        &self.root.manifest
    }

    /// Succeeds if the root can be read right now.
    pub async fn check_ready(&self) -> Result<()> {
        self.manifest().latest().await.map(drop)
    }
}

/// Refuses large properties, and those through which Pennon itself marks rows.
pub fn check_properties(properties: &Properties) -> Result<()> {
    if properties.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > LARGEST_PROPERTIES
    {
        return Err(Error::invalid(
            "properties may take up to 64 KiB; keep larger values in the table",
        ));
    }
    match properties.keys().find(|key| key.starts_with(OWN_PROPERTIES)) {
        Some(key) => Err(Error::invalid(format!(
            "properties that start with `pennon.` are reserved; rename {key:?}"
        ))),
        None => Ok(()),
    }
}

/// A table's properties without Pennon's own, such as a view's query and its maker's grants.
pub fn shown_properties(row: &Entry) -> Properties {
    let mut properties = row.properties();
    properties.retain(|key, _| !key.starts_with(OWN_PROPERTIES));
    properties
}
