//! What a table id resolves to for one caller and role.
//!
//! A plain table is a list of one dataset, and a selector a list of any length. Data operations are
//! written against that list, and there is no other way to a dataset.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::logical_expr::Expr;
use datafusion::scalar::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};

use super::Catalog;
use super::handle::{Home, Part};
use super::mount::View;
use super::resolve::{Mounted, Place};
use crate::auth::{Role, Scope};
use crate::dataset::{Revision, Shard};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::maintenance::TOOK;
use crate::manifest::Entry;
use crate::partition::{Layout, Origin, Partition, Selection, Selector};
use crate::query::FAN_OUT;

/// How often a read starts over because a partition was moved while it was opening the others.
const MOST_RESTARTS: usize = 32;

#[derive(Clone)]
pub struct Target {
    pub catalog: Arc<Catalog>,
    pub id: Id,
    pub role: Role,
    extent: Extent,
    pub partitioned: Option<Partitioned>,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
enum Extent {
    /// One dataset and all of it, or a partition that does not exist yet.
    Whole(Option<Part>),
    Virtual,
}

#[derive(Clone)]
pub struct Partitioned {
    pub view: View,
    pub selection: Selection,
    /// How many segments of the id name the namespace.
    pub depth: usize,
}

impl Catalog {
    pub async fn target(self: &Arc<Self>, scope: &Scope, id: Id, role: Role) -> Result<Target> {
        match self.place(scope, &id, role).await? {
            Place::Plain(root) => {
                let held = scope.require(role, id.parent(), &id)?;
                let entry = self.require_table(&root, &id).await?;
                let extent = Extent::Whole(Some(self.plain_part(entry, held)?));
                Ok(Target { catalog: self.clone(), id, role, extent, partitioned: None })
            }
            Place::Partitioned(mounted) => self.partitioned_target(scope, id, mounted, role).await,
        }
    }

    pub async fn partitioned_target(
        self: &Arc<Self>,
        scope: &Scope,
        id: Id,
        mounted: Mounted,
        role: Role,
    ) -> Result<Target> {
        let selection = self.select(scope, &id, &mounted, role, Error::TableNotFound)?;
        self.resolve(id, role, Partitioned { view: mounted.view, selection, depth: mounted.depth })
            .await
    }

    async fn resolve(
        self: &Arc<Self>,
        id: Id,
        role: Role,
        partitioned: Partitioned,
    ) -> Result<Target> {
        let mut extent = Extent::Virtual;
        if partitioned.is_full() {
            let spec = partitioned.selection.spec(&partitioned.view.layout)?.id;
            let mut parts = self.parts(&partitioned.view, &partitioned.selection, None)?;
            let own =
                parts.iter().position(|it| it.home.as_ref().is_some_and(|it| it.spec == spec));
            let own = own.map(|position| parts.remove(position));
            if parts.is_empty() || !Box::pin(self.any_holds_rows(&parts)).await? {
                extent = Extent::Whole(own);
            }
        }
        Ok(Target { catalog: self.clone(), id, role, extent, partitioned: Some(partitioned) })
    }

    /// Rows of a namespace as a virtual table, for work that the server does on its own account.
    pub fn own_target(self: &Arc<Self>, view: View, selection: Selection) -> Target {
        let partitioned = Some(Partitioned { view, selection, depth: 0 });
        Target {
            catalog: self.clone(),
            id: Id::default(),
            role: Role::Admin,
            extent: Extent::Virtual,
            partitioned,
        }
    }

    /// Each version of a partition is searched once for each selection.
    async fn any_holds_rows(&self, parts: &[Part]) -> Result<bool> {
        for part in parts {
            let Some(shard) = part.read(&Revision::default()).await? else { continue };
            let filter =
                part.filter.as_ref().zip(part.layout()).map(|(it, layout)| it.to_text(layout));
            let key = (
                part.location.clone(),
                shard.dataset.manifest().timestamp_nanos,
                filter.transpose()?,
            );
            let is_empty = self.without_rows.try_get_with(key, Box::pin(shard.is_empty())).await;
            if !is_empty.map_err(Arc::unwrap_or_clone)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn plain_part(&self, entry: Entry, role: Role) -> Result<Part> {
        Ok(Part {
            location: self.location_of(self.storage.root(), &entry)?,
            entry,
            role: Some(role),
            filter: None,
            home: None,
            tables: self.tables.clone(),
        })
    }

    pub fn partition_part(
        &self,
        view: &View,
        selection: &Selection,
        partition: &Partition,
    ) -> Result<Part> {
        Ok(Part {
            entry: partition.entry.clone(),
            location: self.location_of(view.manifest.root(), partition.entry)?,
            role: selection.role_in(partition.spec, &partition.values),
            filter: selection.filter_in(partition),
            home: Some(Home {
                view: view.clone(),
                spec: partition.spec.id,
                values: partition.values.clone(),
            }),
            tables: self.tables.clone(),
        })
    }

    pub fn parts(
        &self,
        view: &View,
        selection: &Selection,
        filter: Option<&Expr>,
    ) -> Result<Vec<Part>> {
        let found = selection.partitions(&view.layout, &view.snapshot, filter)?;
        found.iter().map(|partition| self.partition_part(view, selection, partition)).collect()
    }

    pub fn all_parts(&self, view: &View) -> Result<Vec<Part>> {
        self.parts(view, &Selection::unrestricted(Selector::default()), None)
    }
}

impl Partitioned {
    fn is_full(&self) -> bool {
        self.selection.spec(&self.view.layout).is_ok_and(|spec| {
            self.selection
                .only_partition(spec)
                .is_ok_and(|it| self.selection.takes_all_of(spec, &it))
        })
    }

    /// The values of the one partition that a full selector names, whether or not it exists.
    pub fn full(&self, id: &Id, role: Role) -> Result<Vec<ScalarValue>> {
        let spec = self.selection.spec(&self.view.layout)?;
        let values = self.selection.only_partition(spec).map_err(|open| {
            Error::invalid(format!(
                "selector for {:?} lacks {}; add that to name one partition, or work across \
                 partitions through the server",
                id.to_string(),
                open.join(" and ")
            ))
        })?;
        if self.selection.role_in(spec, &values).is_none() {
            return Err(Error::Denied(format!(
                "the partition for {:?} is wider than this key's {role} grants, so it is not \
                 handed out whole; work on its rows through the server",
                id.to_string()
            )));
        }
        if !self.selection.takes_all_of(spec, &values) {
            let fields: Vec<_> = spec.fields.iter().map(|field| field.name.as_str()).collect();
            return Err(Error::invalid(format!(
                "{:?} selects only some rows of a partition; name the partition by {}, or \
                 work on those rows through the server",
                id.to_string(),
                fields.join(" and ")
            )));
        }
        Ok(values)
    }
}

impl Target {
    /// The dataset, for operations that need exactly one and all of it.
    pub fn whole(&self) -> Result<&Part> {
        if let Extent::Whole(part) = &self.extent {
            return part.as_ref().ok_or_else(|| Error::TableNotFound(self.id.to_string()));
        }
        let partitioned = self.partitioned()?;
        partitioned.full(&self.id, self.role)?;
        Err(Error::invalid(format!(
            "rows of {:?} also lie in a partition of an older spec; query through the server, \
             repartition, or name one spec, such as v{}",
            self.id.to_string(),
            partitioned.view.layout.newest.id
        )))
    }

    /// Whether the id names rows across partitions, or within one, rather than a dataset.
    pub fn is_virtual(&self) -> bool {
        matches!(self.extent, Extent::Virtual)
    }

    /// The same rows under the same layout, with the partitions and pins of now.
    pub async fn refreshed(&self) -> Result<Self> {
        let mut partitioned = self.partitioned()?.clone();
        partitioned.view.snapshot = partitioned.view.manifest.latest().await?;
        self.catalog.resolve(self.id.clone(), self.role, partitioned).await
    }

    /// The same rows as a virtual table, in whichever spec they lie.
    #[must_use]
    pub fn across_specs(&self) -> Self {
        let widen = |it: Partitioned| Partitioned { selection: it.selection.across_specs(), ..it };
        Self {
            extent: Extent::Virtual,
            partitioned: self.partitioned.clone().map(widen),
            ..self.clone()
        }
    }

    pub fn layout(&self) -> Option<&Arc<Layout>> {
        self.partitioned.as_ref().map(|partitioned| &partitioned.view.layout)
    }

    pub fn selection(&self) -> Option<&Selection> {
        self.partitioned.as_ref().map(|partitioned| &partitioned.selection)
    }

    pub fn partitioned(&self) -> Result<&Partitioned> {
        self.partitioned.as_ref().ok_or_else(|| {
            Error::invalid(format!(
                "{:?} is a plain table; name a partitioned namespace",
                self.id.to_string()
            ))
        })
    }

    /// The namespace, for a change that reaches all of it.
    pub fn entire(&self, what: &str) -> Result<&Partitioned> {
        let partitioned = self.partitioned()?;
        if partitioned.selection.takes_everything() && partitioned.selection.asked().spec.is_none()
        {
            return Ok(partitioned);
        }
        if partitioned.selection.asked().is_empty() && partitioned.selection.asked().spec.is_none()
        {
            return Err(Error::Denied(format!(
                "{what} for the whole namespace, so it takes a grant with no selector"
            )));
        }
        Err(Error::invalid(format!(
            "{what} for the whole partitioned namespace; send this to its own id, with no selector"
        )))
    }

    /// The datasets that can hold selected rows which pass `filter`.
    pub fn parts(&self, filter: Option<&Expr>) -> Result<Vec<Part>> {
        if let Extent::Whole(part) = &self.extent {
            return Ok(Vec::from_iter(part.clone()));
        }
        let Partitioned { view, selection, .. } = self.partitioned()?;
        self.catalog.parts(view, selection, filter)
    }

    /// The datasets, for an operation that cannot keep to some of their rows.
    pub fn whole_parts(&self) -> Result<Vec<Part>> {
        if !self.is_virtual() {
            return Ok(vec![self.whole()?.clone()]);
        }
        let parts = self.parts(None)?;
        if parts.iter().any(|part| part.role.is_none()) {
            return Err(Error::Denied(format!(
                "this works on whole partitions, and one of {:?} is wider than this key's {} grants",
                self.id.to_string(),
                self.role
            )));
        }
        if parts.iter().any(|part| part.filter.is_some()) {
            return Err(Error::invalid(format!(
                "this works on whole partitions, and {:?} selects only some rows of one; name \
                 partitions by their fields, or name one spec",
                self.id.to_string()
            )));
        }
        Ok(parts)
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

    /// Opens the written datasets among [`Target::parts`], with each row in exactly one of them.
    pub async fn open(&self, filter: Option<&Expr>) -> Result<Vec<(Part, Shard)>> {
        let mut parts = self.parts(filter)?;
        for _ in 0..MOST_RESTARTS {
            let read = |part: Part| async move {
                Ok(part.read(&Revision::default()).await?.map(|shard| (part, shard)))
            };
            let older: Vec<_> = parts
                .iter()
                .filter(|it| it.is_of_older_spec())
                .map(|it| it.entry.clone())
                .collect();
            let opened = across(parts, read).await;
            let Some(Partitioned { view, selection, .. }) =
                self.partitioned.as_ref().filter(|_| self.is_virtual() && !older.is_empty())
            else {
                return Ok(opened?.into_iter().flatten().collect());
            };
            let snapshot = view.manifest.latest().await?;
            if older.iter().all(|row| snapshot.get(row.id()).is_some()) {
                return without_moved_rows(opened?.into_iter().flatten().collect());
            }
            if !view.layout.is_current(snapshot.metadata())? {
                return Err(Error::reshaping());
            }
            parts = self.catalog.parts(&View { snapshot, ..view.clone() }, selection, filter)?;
        }
        Err(Error::sealed())
    }
}

/// Hides the rows of a partition that is being moved which their new partitions already have.
fn without_moved_rows(mut opened: Vec<(Part, Shard)>) -> Result<Vec<(Part, Shard)>> {
    let took = |(part, shard): &(Part, Shard)| {
        let home = part.home.as_ref().filter(|_| !part.is_of_older_spec())?;
        Some((shard.dataset.config().get(TOOK)?.clone(), home.values.clone()))
    };
    let takers: Vec<_> = opened.iter().filter_map(took).collect();
    for (part, shard) in opened.iter_mut().filter(|(part, _)| part.is_of_older_spec()) {
        let own = takers.iter().filter(|(source, _)| source == part.entry.id());
        let taken: HashSet<_> = own.map(|(_, values)| values.clone()).collect();
        if let Some(home) = part.home.as_ref().filter(|_| !taken.is_empty()) {
            let origin = Origin::new(home.view.layout.clone(), home.spec, &home.values)?;
            shard.mask = Some(Arc::new(origin.rest(taken, part.filter.clone())));
        }
    }
    Ok(opened)
}

/// Runs work on several items at a time, and gives the results in order or the first failure.
pub async fn across<I, T, F>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> F,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<T>>,
{
    let tasks: Vec<_> = items.into_iter().map(|item| Box::pin(work(item))).collect();
    stream::iter(tasks).buffered(FAN_OUT).try_collect().await
}

/// Runs every task to its end, so that none is still writing when its failure is cleaned up.
pub async fn each_to_its_end<F: Future>(tasks: Vec<F>) -> Vec<F::Output> {
    stream::iter(tasks).buffered(FAN_OUT).collect().await
}
