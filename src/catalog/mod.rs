//! Turning a caller and an id into an authorized target; the life of namespaces and tables.
//!
//! Every public method takes a [`Scope`](crate::auth::Scope) and checks it before it reveals or
//! changes anything. A dataset is reached only through a [`Target`].

mod adoption;
mod batch;
mod browse;
mod changes;
mod check;
mod columns;
mod deletions;
mod describe;
mod folders;
mod forget;
mod history;
mod indexes;
mod insert;
pub mod jobs;
mod journal;
mod listing;
mod locations;
mod migrations;
mod mount;
mod namespaces;
mod outlet;
mod part;
mod partitions;
mod place;
mod publish;
mod reads;
mod removal;
mod repartition;
mod reshape;
mod routed;
mod snapshots;
mod sweeper;
mod tables;
mod target;
mod tasks;
mod upkeep;
mod versions;

use std::collections::HashMap;
use std::sync::Arc;

pub use batch::Batch;
pub use browse::PartitionInfo;
pub use check::{Finding, Problem};
pub use columns::Changed;
pub use deletions::CredentialLife;
pub use describe::Details;
pub use namespaces::DropBehavior;
pub use part::Part;
pub use reads::Reading;
pub use tables::Removed;
pub use target::Target;
pub use upkeep::UpkeepOptions;

use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::manifest::{Entry, Manifest, ManifestOptions};
use crate::partition::FilterText;
use crate::storage::{Location, Storage};
use crate::table::Tables;

/// Every replica keeps every row's properties in memory.
const LARGEST_PROPERTIES: usize = 64 << 10;

const CHECKED_VERSIONS: u64 = 65_536;
const OWN_PROPERTIES: &str = "pennon.";

pub type Properties = HashMap<String, String>;

/// What to do when the thing to be created exists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CreateMode {
    Create,
    ExistOk,
    Overwrite,
}

pub struct Catalog {
    storage: Storage,
    root: Arc<mount::Mount>,
    mounts: mount::Mounts,
    folders: folders::Folders,
    deletions: deletions::Deletions,
    tables: Tables,
    limits: Limits,
    read_only: bool,
    upkeep: upkeep::Upkeep,
    /// Whether a version of a partition, known by its time, has no row that passes a filter.
    without_rows: moka::future::Cache<(Location, u128, Option<FilterText>), bool>,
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
            root: Arc::new(mount::Mount::new(storage.root().clone(), options.clone())?),
            mounts: mount::Mounts::new(storage.root().clone(), options.clone()),
            folders: folders::Folders::default(),
            deletions: deletions::Deletions::new(&storage, options, credentials)?,
            tables,
            storage,
            limits,
            read_only: options.read_only,
            upkeep: upkeep::Upkeep::new(upkeep),
            without_rows: moka::future::Cache::new(CHECKED_VERSIONS),
        })
    }

    fn manifest(&self) -> &Manifest {
        &self.root.manifest
    }

    /// Succeeds if the root can be read right now.
    pub async fn check_ready(&self) -> Result<()> {
        self.manifest().latest().await.map(drop)
    }
}

/// Refuses large properties, and those through which Pennon itself marks rows.
fn check_properties(properties: &Properties) -> Result<()> {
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
fn shown_properties(row: &Entry) -> Properties {
    let mut properties = row.properties();
    properties.retain(|key, _| !key.starts_with(OWN_PROPERTIES));
    properties
}
