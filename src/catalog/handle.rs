//! One dataset of a target, and the version of it that a caller is to see.

use std::sync::Arc;

use datafusion::scalar::ScalarValue;
use lance::Dataset;
use lance_core::datatypes::Schema;

use super::mount::View;
use super::{Properties, shown_properties};
use crate::auth::Role;
use crate::dataset::{self, Revision, RowMask, Shard, Table, Tables};
use crate::error::{Error, Result};
use crate::id::DELIMITER;
use crate::manifest::Entry;
use crate::partition::{Layout, Partition, RowFilter};
use crate::storage::Location;

pub const READ_VERSION: &str = "read_version";
/// In a partition's config: the id of the last change of schema, and the version before it.
pub const RESHAPED: &str = "pennon.reshaped";
/// In a partition's config: the ranges of versions that atomic requests made and never published.
pub const UNPUBLISHED: &str = "pennon.unpublished";

#[derive(Clone)]
pub struct Part {
    pub entry: Entry,
    pub location: Location,
    /// The caller's role over every row, or `None` if the dataset is wider than the grant.
    pub role: Option<Role>,
    /// What the selected rows pass, unless all rows are selected.
    pub filter: Option<RowFilter>,
    pub home: Option<Home>,
    pub tables: Tables,
}

/// Where a partition lies in its namespace.
#[derive(Clone)]
pub struct Home {
    pub view: View,
    pub spec: u32,
    pub values: Vec<ScalarValue>,
}

impl Part {
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The role that credentials for this dataset may carry, if any may be given.
    pub fn role(&self) -> Option<Role> {
        self.role.map(|role| if self.takes_direct_writes() { role } else { Role::Reader })
    }

    pub fn properties(&self) -> Properties {
        shown_properties(&self.entry)
    }

    pub fn layout(&self) -> Option<&Arc<Layout>> {
        self.home.as_ref().map(|home| &home.view.layout)
    }

    /// The schema that every new version must have, if this is a partition.
    pub fn required_schema(&self) -> Option<&Schema> {
        self.layout().map(|layout| &layout.schema)
    }

    pub fn partition(&self) -> Result<(&View, Partition<'_>)> {
        let home = self.home.as_ref().ok_or_else(|| Error::internal("not a partition"))?;
        let spec = home.view.layout.spec(home.spec)?;
        Ok((&home.view, Partition { spec, values: home.values.clone(), entry: &self.entry }))
    }

    /// The segments that name this partition, as one text.
    pub fn name(&self) -> Result<String> {
        let (view, partition) = self.partition()?;
        Ok(partition.segments(&view.layout)?.join(DELIMITER))
    }

    pub fn is_atomic(&self) -> bool {
        self.layout().is_some_and(|layout| layout.settings.atomic)
    }

    pub fn is_of_older_spec(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.spec != home.view.layout.newest.id)
    }

    /// The state that the manifest tells readers to see; the latest unless it is pinned.
    pub fn pinned(&self) -> Revision {
        let text = |column| Some(self.entry.column(column)?.try_as_str()??.to_owned());
        Revision {
            branch: text("read_branch"),
            version: read_version(&self.entry),
            tag: text("read_tag"),
        }
    }

    fn takes_direct_writes(&self) -> bool {
        self.pinned().is_latest() && !self.is_atomic() && !self.is_of_older_spec()
    }

    /// Refuses a change that would bypass the server's way of committing.
    pub fn require_direct_writes(&self) -> Result<()> {
        self.require_unpinned()?;
        let refusal = "this partition is of an older spec or of an atomic namespace, and takes no \
                       such writes; insert, update and delete through the server";
        self.takes_direct_writes().then_some(()).ok_or_else(|| Error::InvalidState(refusal.into()))
    }

    /// Refuses a table that another program has pinned.
    pub fn require_unpinned(&self) -> Result<()> {
        let refusal =
            || Error::InvalidState("this table is pinned to a version and takes no changes".into());
        (self.is_atomic() || self.pinned().is_latest()).then_some(()).ok_or_else(refusal)
    }

    pub fn table(&self) -> Result<Arc<Table>> {
        self.tables.at(&self.location)
    }

    /// The last published version, whatever its schema.
    pub async fn head(&self) -> Result<Option<Arc<Dataset>>> {
        match self.pinned() {
            pin if pin.is_latest() && self.is_atomic() => Ok(None),
            pin => self.table()?.open(&pin).await,
        }
    }

    /// Opens the dataset, which is `None` while it is only declared.
    pub async fn open(&self, revision: &Revision) -> Result<Option<Arc<Dataset>>> {
        if !revision.is_latest() {
            if let Some(version) = revision.version.filter(|_| revision.branch.is_none())
                && !self.published().await?(version)
            {
                return Err(revision.not_found());
            }
            return self.table()?.open(revision).await;
        }
        let Some(head) = self.head().await? else {
            return Ok(None);
        };
        let Err(refusal) = self.require_schema(&head) else {
            return Ok(Some(head));
        };
        // A change of schema shows only once it has reached every partition.
        let Some((_, before)) = reshaped(&head) else {
            return Err(refusal);
        };
        let before = self.table()?.open(&Revision::at(before)).await.ok().flatten();
        before.filter(|it| self.require_schema(it).is_ok()).map(Some).ok_or(refusal)
    }

    pub fn require_schema(&self, dataset: &Dataset) -> Result<()> {
        let required = self.required_schema();
        required.and_then(|it| dataset::difference(dataset.schema(), it)).map_or(Ok(()), |difference| {
            Err(Error::InvalidState(format!(
                "partition {:?} was written with a schema of its own: {difference}; restore or drop it",
                self.entry.id()
            )))
        })
    }

    /// A test for the versions of the main branch that readers may see.
    pub async fn published(&self) -> Result<impl Fn(u64) -> bool + use<>> {
        let (mut last, mut skipped) = (u64::MAX, Vec::new());
        if self.is_atomic() || !self.pinned().is_latest() {
            let head = self.head().await?;
            last = head.as_ref().map_or(0, |head| head.version_id());
            skipped = head.as_deref().map(unpublished).unwrap_or_default();
        }
        Ok(move |version| {
            version <= last && !skipped.iter().any(|it| (it.0..=it.1).contains(&version))
        })
    }

    /// Opens a dataset that must have been written.
    pub async fn written(&self, revision: &Revision) -> Result<Arc<Dataset>> {
        self.open(revision).await?.ok_or_else(only_declared)
    }

    /// Opens the selected rows for reading.
    pub async fn read(&self, revision: &Revision) -> Result<Option<Shard>> {
        let Some(dataset) = self.open(revision).await? else {
            return Ok(None);
        };
        if revision.is_latest() {
            self.table()?.require_merged_log(&dataset).await?;
        }
        Ok(Some(self.shard(dataset)))
    }

    pub fn mask(&self) -> Option<Arc<dyn RowMask>> {
        self.filter.clone().map(|filter| Arc::new(filter) as Arc<dyn RowMask>)
    }

    pub fn shard(&self, dataset: Arc<Dataset>) -> Shard {
        Shard { dataset, mask: self.mask() }
    }
}

pub fn read_version(entry: &Entry) -> Option<u64> {
    u64::try_from(entry.column(READ_VERSION)?.clone()).ok()
}

pub fn reshaped(dataset: &Dataset) -> Option<(&str, u64)> {
    let (id, before) = dataset.config().get(RESHAPED)?.split_once(' ')?;
    Some((id, before.parse().ok()?))
}

pub fn unpublished(dataset: &Dataset) -> Vec<(u64, u64)> {
    let noted = dataset.config().get(UNPUBLISHED);
    noted.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

pub fn only_declared() -> Error {
    Error::InvalidState("the table is only declared; write rows to it first".into())
}
