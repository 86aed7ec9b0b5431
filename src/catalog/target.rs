//! What a table id resolves to for one caller and role.
//!
//! A plain table is a list of one dataset, and a selector a list of any length. Data operations are
//! written against that list, and there is no other way to a dataset.

use std::sync::Arc;

use datafusion::scalar::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance_core::datatypes::Schema;

use super::Catalog;
use super::mount::View;
use super::place::{Mounted, Place};
use crate::auth::{Role, Scope, denied};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::Entry;
use crate::partition::{Layout, Partition, RowFilter, Selection};
use crate::storage::Location;
use crate::table::{self, Filter, Revision, RowMask, Table, Tables, schema};

/// How many partitions one request works on at a time.
pub(super) const FAN_OUT: usize = 16;

pub struct Target {
    pub(super) catalog: Arc<Catalog>,
    pub(super) id: Id,
    pub(super) role: Role,
    pub(super) parts: Vec<Part>,
    pub(super) partitioned: Option<Partitioned>,
}

pub(super) struct Partitioned {
    pub view: View,
    pub selection: Selection,
}

/// One dataset of a target.
#[derive(Clone)]
pub struct Part {
    pub(super) entry: Entry,
    pub(super) location: Location,
    /// The caller's role over every row, or `None` if the dataset is wider than the grant.
    pub(super) role: Option<Role>,
    /// What the selected rows pass, unless all rows are selected.
    pub(super) filter: Option<RowFilter>,
    /// The namespace's layout, if this is a partition.
    pub(super) layout: Option<Arc<Layout>>,
    pub(super) tables: Tables,
}

impl Catalog {
    pub async fn target(self: &Arc<Self>, scope: &Scope, id: Id, role: Role) -> Result<Target> {
        match self.place(scope, &id, role).await? {
            Place::Plain(root) => {
                let held = scope.require(role, id.parent(), &id)?;
                let entry = self.require_table(&root, &id).await?;
                Ok(Target {
                    parts: vec![self.plain_part(entry, held)?],
                    catalog: self.clone(),
                    partitioned: None,
                    id,
                    role,
                })
            }
            Place::Partitioned(mounted) => self.partitioned_target(scope, id, mounted, role),
        }
    }

    pub(super) fn partitioned_target(
        self: &Arc<Self>,
        scope: &Scope,
        id: Id,
        mounted: Mounted,
        role: Role,
    ) -> Result<Target> {
        let selection = self.select(scope, &id, &mounted, role, Error::TableNotFound)?;
        let view = mounted.view;
        let found = selection.partitions(&view.layout, &view.snapshot)?;
        let parts = found.iter().map(|partition| self.partition_part(&view, &selection, partition));
        Ok(Target {
            parts: parts.collect::<Result<_>>()?,
            catalog: self.clone(),
            partitioned: Some(Partitioned { view, selection }),
            id,
            role,
        })
    }

    pub(super) fn plain_part(&self, entry: Entry, role: Role) -> Result<Part> {
        Ok(Part {
            location: self.location_of(self.storage.root(), &entry)?,
            entry,
            role: Some(role),
            filter: None,
            layout: None,
            tables: self.tables.clone(),
        })
    }

    pub(super) fn partition_part(
        &self,
        view: &View,
        selection: &Selection,
        partition: &Partition,
    ) -> Result<Part> {
        let takes_writes =
            partition.spec.id == view.layout.newest.id && pinned(partition.entry).is_latest();
        let role = selection.role_in(partition.spec, &partition.values);
        Ok(Part {
            entry: partition.entry.clone(),
            location: self.location_of(view.manifest.root(), partition.entry)?,
            role: role.map(|role| if takes_writes { role } else { Role::Reader }),
            filter: selection.filter_in(partition),
            layout: Some(view.layout.clone()),
            tables: self.tables.clone(),
        })
    }
}

impl Partitioned {
    /// The values of the one partition that a full selector names, whether or not it exists.
    pub fn full(&self, id: &Id, role: Role) -> Result<Vec<ScalarValue>> {
        let spec = self.selection.spec(&self.view.layout)?;
        let name = id.to_string();
        let values = self.selection.only_partition(spec).map_err(|open| {
            Error::invalid(format!(
                "selector for {name:?} lacks {}; add that to name one partition, or work across \
                 partitions through the server with insert and count_rows",
                open.join(" and ")
            ))
        })?;
        if self.selection.role_in(spec, &values).is_none() {
            return Err(Error::Denied(format!(
                "the partition for {name:?} is wider than this key's {role} grants, so it is not \
                 handed out whole; work on its rows through the server"
            )));
        }
        if !self.selection.takes_all_of(spec, &values) {
            let fields: Vec<_> = spec.fields.iter().map(|field| field.name.as_str()).collect();
            return Err(Error::invalid(format!(
                "{name:?} selects only some rows of a partition; name the partition by {}, or \
                 work on those rows through the server",
                fields.join(" and ")
            )));
        }
        Ok(values)
    }
}

impl Target {
    /// The dataset, for operations that need exactly one and all of it.
    pub fn whole(&self) -> Result<&Part> {
        if let Some(partitioned) = &self.partitioned {
            partitioned.full(&self.id, self.role)?;
        }
        match self.parts.as_slice() {
            [] => Err(Error::TableNotFound(self.id.to_string())),
            [part] if part.filter.is_none() && part.role >= Some(self.role) => Ok(part),
            [part] if part.filter.is_none() && part.role.is_some() => Err(Error::InvalidState(
                "this partition is of an older spec or pinned to a version, and takes no writes"
                    .into(),
            )),
            [part] if part.role.is_none() => Err(denied(self.role, &self.id)),
            _ => Err(Error::invalid(format!(
                "rows of {:?} may lie in partitions of several specs; name one, such as v1, or \
                 read through the server",
                self.id.to_string()
            ))),
        }
    }

    /// Whether the id names rows across partitions, or within one, rather than a dataset.
    pub fn is_virtual(&self) -> bool {
        let several = |partitioned: &Partitioned| {
            partitioned.full(&self.id, self.role).is_err()
                || self.parts.iter().any(|part| part.filter.is_some())
                || self.parts.len() > 1
        };
        self.partitioned.as_ref().is_some_and(several)
    }

    /// A virtual table always exists, and a full selector once its partition does.
    pub async fn require_exists(&self, revision: &Revision) -> Result<()> {
        if revision.is_latest() && self.is_virtual() {
            return Ok(());
        }
        let part = self.whole()?;
        if !revision.is_latest() {
            part.open(revision).await?;
        }
        Ok(())
    }

    pub async fn count(&self, revision: &Revision, filter: Option<&Filter>) -> Result<u64> {
        if !revision.is_latest() || !self.is_virtual() {
            self.whole()?;
        }
        if let Some((partitioned, filter)) = self.partitioned.as_ref().zip(filter) {
            // A bad filter is an error even where no partition would run it.
            filter.bind(&partitioned.view.layout.arrow_schema)?;
        }
        let counts: Vec<_> = self.parts.iter().map(|part| part.count(revision, filter)).collect();
        let counts = stream::iter(counts).buffer_unordered(FAN_OUT);
        counts.try_fold(0, async |total, count| Ok(total + count)).await
    }
}

impl Part {
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The role that credentials for this dataset may carry, if any may be given.
    pub fn role(&self) -> Option<Role> {
        self.role
    }

    pub fn properties(&self) -> super::Properties {
        super::shown_properties(&self.entry)
    }

    /// The schema that every version must have, if this is a partition.
    pub fn required_schema(&self) -> Option<&Schema> {
        self.layout.as_ref().map(|layout| &layout.schema)
    }

    /// The state that the manifest tells readers to see; the latest unless it is pinned.
    pub(super) fn pinned(&self) -> Revision {
        pinned(&self.entry)
    }

    pub(super) fn table(&self) -> Result<Arc<Table>> {
        self.tables.at(&self.location)
    }

    /// Opens the dataset, which is `None` while it is only declared.
    pub(super) async fn open(&self, revision: &Revision) -> Result<Option<Arc<Dataset>>> {
        let pinned = self.pinned();
        let dataset =
            self.table()?.open(if revision.is_latest() { &pinned } else { revision }).await?;
        let schemas = dataset.as_ref().zip(self.required_schema());
        match schemas.and_then(|(dataset, required)| schema::difference(dataset.schema(), required))
        {
            None => Ok(dataset),
            Some(difference) => Err(Error::InvalidState(format!(
                "partition {:?} was written with a schema of its own: {difference}; restore or drop it",
                self.entry.id()
            ))),
        }
    }

    /// Opens a dataset that must have been written.
    pub(super) async fn written(&self, revision: &Revision) -> Result<Arc<Dataset>> {
        self.open(revision).await?.ok_or_else(only_declared)
    }

    /// The latest version of a branch, as a copy of its own for Lance to change.
    pub(super) async fn to_change(&self, branch: &Revision) -> Result<Dataset> {
        self.require_unpinned()?;
        let dataset = self.written(branch).await?;
        self.location.require_conditional_writes().await?;
        Ok(Arc::unwrap_or_clone(dataset))
    }

    pub(super) fn require_unpinned(&self) -> Result<()> {
        let refusal =
            || Error::InvalidState("this table is pinned to a version and takes no changes".into());
        self.pinned().is_latest().then_some(()).ok_or_else(refusal)
    }

    async fn count(&self, revision: &Revision, filter: Option<&Filter>) -> Result<u64> {
        self.count_in(self.open(revision).await?.as_deref(), filter).await
    }

    /// Counts the selected rows in what [`Part::open`] gave.
    pub(super) async fn count_in(
        &self,
        dataset: Option<&Dataset>,
        filter: Option<&Filter>,
    ) -> Result<u64> {
        let mask = self.filter.as_ref().map(|filter| filter as &dyn RowMask);
        match dataset {
            Some(dataset) => table::count(dataset, mask, filter).await,
            None => Ok(0),
        }
    }
}

fn pinned(entry: &Entry) -> Revision {
    let text = |column| Some(entry.column(column)?.try_as_str()??.to_owned());
    Revision {
        branch: text("read_branch"),
        version: entry
            .column("read_version")
            .and_then(|version| u64::try_from(version.clone()).ok()),
        tag: text("read_tag"),
    }
}

pub(super) fn only_declared() -> Error {
    Error::InvalidState("the table is only declared; write rows to it first".into())
}
