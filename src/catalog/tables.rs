//! The life of a table's row: declare, register, rename, deregister and drop.

use std::sync::Arc;

use super::handle::Part;
use super::locations::{Claim, fresh_folder};
use super::resolve::{Place, require_namespace};
use super::v1_tables::v1_folder;
use super::{Catalog, CreateMode, Properties, check_properties, shown_properties};
use crate::auth::{Role, Scope};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::{Edit, Entry, Kind, Snapshot};
use crate::storage::Location;

/// What is left to say of a table that is gone.
#[derive(Default)]
pub struct Removed {
    pub location: Option<Location>,
    pub properties: Properties,
}

impl Catalog {
    /// The table's row, or the one that a V1 folder would have.
    pub async fn find_table(&self, root: &Snapshot, id: &Id) -> Result<Option<Entry>> {
        if id.is_root() {
            return Err(Error::invalid("this id is the root namespace; add the name of a table"));
        }
        if let Some(row) = root.get(&id.object_id()?) {
            return Ok((row.kind() == Kind::Table).then(|| row.clone()));
        }
        require_namespace(root, id.parent())?;
        if !id.parent().is_empty() {
            return Ok(None);
        }
        self.folder_table(root, id.name()).await
    }

    pub async fn require_table(&self, root: &Snapshot, id: &Id) -> Result<Entry> {
        self.find_table(root, id).await?.ok_or_else(|| Error::TableNotFound(id.to_string()))
    }

    /// Reserves a name and a location, for the client to write.
    pub async fn declare_table(
        self: &Arc<Self>,
        scope: &Scope,
        id: Id,
        location: Option<&str>,
        properties: Properties,
    ) -> Result<Part> {
        check_properties(&properties)?;
        let root = match self.place(scope, &id, Role::Writer).await? {
            Place::Plain(root) => root,
            Place::Partitioned(mounted) => {
                let target = self.partitioned_target(scope, id, mounted, Role::Writer).await?;
                if location.is_some() {
                    return Err(Error::invalid(
                        "the server chooses where a partition lives; leave location out",
                    ));
                }
                return target.declare_partition(&properties).await;
            }
        };
        let role = scope.require(Role::Writer, id.parent(), &id)?;
        self.limits.check_name(id.name())?;
        let object_id = id.object_id()?;
        let named = match location {
            Some(_) => None,
            None => self.unused_v1_folder(&id).await?,
        };
        // An unused folder holds no V1 table, and the commit looks at the rows.
        if named.is_none() && self.find_table(&root, &id).await?.is_some() {
            return Err(Error::TableExists(object_id));
        }
        let row = Entry::table(&object_id, &fresh_folder(&object_id)).with_properties(&properties);
        let row = match location {
            Some(text) => {
                let claim = self.claim(scope, &id, text).await?;
                self.put_claimed(id, row, claim, CreateMode::Create).await?
            }
            None => self.add_table(&id, row, named).await?,
        };
        self.plain_part(row, role)
    }

    /// For a root table, `<name>.lance` if that folder has no files and had none lately.
    pub async fn unused_v1_folder(&self, id: &Id) -> Result<Option<String>> {
        let Some(folder) = v1_folder(id) else {
            return Ok(None);
        };
        let location = self.storage.root().join(&folder)?;
        let (pending, occupied) = tokio::try_join!(self.deletions.pending(), location.has_files())?;
        Ok((!occupied && pending.table_at(&folder).is_none()).then_some(folder))
    }

    /// Adds the row of a new table. It goes to the folder `named`, which
    /// [`Catalog::unused_v1_folder`] gave, instead of its own location if no other row has that.
    pub async fn add_table(&self, id: &Id, row: Entry, named: Option<String>) -> Result<Entry> {
        let (id, drawn) = (id.clone(), row.clone());
        let add = self.manifest().commit(move |root| {
            require_free(root, &id)?;
            let named = named
                .as_deref()
                .filter(|folder| root.table_at(folder).or(root.table_below(folder)).is_none());
            let row =
                named.map_or_else(|| drawn.clone(), |folder| drawn.clone().with_location(folder));
            root.put(row.clone()).map(|()| row)
        });
        let added = add.await?;
        if added.location() == row.location() {
            return Ok(added);
        }
        // Between the check and the commit, a namesake may have been both created and dropped.
        if self.deletions.pending().await?.table_at(added.location().unwrap_or_default()).is_some()
        {
            let moved = self.manifest().commit(move |root| {
                require_unchanged(root, &added)?;
                root.put(row.clone()).map(|()| row.clone())
            });
            return moved.await;
        }
        self.show_folder(&added, true).await?;
        Ok(added)
    }

    async fn put_claimed(
        &self,
        id: Id,
        row: Entry,
        claim: Claim,
        mode: CreateMode,
    ) -> Result<Entry> {
        let row = row.with_location(&claim.stored);
        let put = self.manifest().commit(move |root| {
            if mode == CreateMode::Overwrite
                && root.get(row.id()).is_some_and(|old| old.kind() == Kind::Table)
            {
                root.remove(row.id());
            }
            require_free(root, &id)?;
            claim.check(root)?;
            root.put(row.clone()).map(|()| row.clone())
        });
        let row = put.await?;
        self.show_folder(&row, false).await?;
        Ok(row)
    }

    /// Gives a name to a dataset that is already in storage.
    pub async fn register_table(
        self: &Arc<Self>,
        scope: &Scope,
        id: Id,
        location: &str,
        mode: CreateMode,
        properties: Properties,
    ) -> Result<Part> {
        check_properties(&properties)?;
        if let Place::Partitioned(mounted) = self.place(scope, &id, Role::Admin).await? {
            let target = self.partitioned_target(scope, id, mounted, Role::Admin).await?;
            return Box::pin(target.adopt(scope, location, properties)).await;
        }
        let root = self.root_for_row_change(scope, &id, "registered").await?;
        self.limits.check_name(id.name())?;
        let old = self.find_table(&root, &id).await?;
        let claim = self.claim(scope, &id, location).await?;
        let row = Entry::table(&id.to_string(), &claim.stored).with_properties(&properties);
        // Registering a V1 table at its own folder just gives it a row.
        let old =
            old.filter(|old| root.get(old.id()).is_some() || old.location() != row.location());
        if old.is_some() && mode != CreateMode::Overwrite {
            return Err(Error::TableExists(id.to_string()));
        }
        if let Some(old) = &old {
            self.require_no_deletion(old).await?;
        }
        let part = self.plain_part(row.clone(), Role::Admin)?;
        if part.table()?.latest().await?.is_none() {
            return Err(Error::invalid(format!(
                "there is no Lance dataset at {location:?}; write one first, or declare the table"
            )));
        }
        let row = self.put_claimed(id, row, claim, mode).await?;
        if let Some(old) = old.filter(|old| old.location() != row.location()) {
            self.hide_folder(&old).await?;
        }
        Ok(part)
    }

    /// Changes a table's id. Its files stay where they are.
    pub async fn rename_table(&self, scope: &Scope, id: &Id, new_id: Id) -> Result<()> {
        let root = self.root_for_row_change(scope, id, "renamed").await?;
        scope.require(Role::Admin, new_id.parent(), &new_id)?;
        self.limits.check_name(new_id.name())?;
        let old = self.require_table(&root, id).await?;
        if self.find_table(&root, &new_id).await?.is_some() {
            return Err(Error::TableExists(new_id.to_string()));
        }
        let (has_row, known) = (root.get(old.id()).is_some(), old.clone());
        let rename = self.manifest().commit(move |root| {
            let current = take_row(root, &known, has_row)?;
            require_free(root, &new_id)?;
            let renamed = current.with_id(&new_id.to_string());
            root.put(renamed.clone()).map(|()| renamed)
        });
        let renamed = rename.await?;
        self.hide_folder(&old).await?;
        self.show_folder(&renamed, false).await
    }

    /// Forgets a table and keeps its files.
    pub async fn deregister_table(&self, scope: &Scope, id: &Id) -> Result<Removed> {
        let root = self.root_for_row_change(scope, id, "deregistered").await?;
        let old = self.require_table(&root, id).await?;
        let (has_row, known) = (root.get(old.id()).is_some(), old.clone());
        self.require_no_deletion(&old).await?;
        // The marker goes first: without it, a crash after the commit would leave a V1 table.
        self.hide_folder(&old).await?;
        let row = self.manifest().commit(move |root| take_row(root, &known, has_row)).await?;
        Ok(self.removed(&row))
    }

    /// Deletes a table, or the partitions that a selector names, with all their files.
    pub async fn drop_table(self: &Arc<Self>, scope: &Scope, id: Id) -> Result<Removed> {
        let root = match self.place(scope, &id, Role::Admin).await? {
            Place::Plain(root) => root,
            Place::Partitioned(mounted) => {
                let target = self.partitioned_target(scope, id, mounted, Role::Admin).await?;
                return Box::pin(target.forget()).await;
            }
        };
        scope.require(Role::Admin, id.parent(), &id)?;
        let known = self.require_table(&root, &id).await?;
        let has_row = root.get(known.id()).is_some();
        let choose = move |root: &Snapshot| match root.get(known.id()) {
            Some(row) if row.kind() == Kind::Table => Ok(vec![row.clone()]),
            _ if has_row => Err(Error::TableNotFound(known.id().into())),
            _ => require_rowless(root, &known).map(|()| vec![known.clone()]),
        };
        let rows = self.remove(self.manifest(), choose, |_, _| Ok(())).await?;
        Ok(rows.first().map(|row| self.removed(row)).unwrap_or_default())
    }

    pub fn removed(&self, row: &Entry) -> Removed {
        Removed {
            location: self.location_of(self.storage.root(), row).ok(),
            properties: shown_properties(row),
        }
    }

    /// The root, once it is clear that `id` is a plain table's and the caller administers it.
    pub async fn root_for_row_change(
        &self,
        scope: &Scope,
        id: &Id,
        verb: &str,
    ) -> Result<Arc<Snapshot>> {
        match self.place(scope, id, Role::Admin).await? {
            Place::Plain(root) => scope.require(Role::Admin, id.parent(), id).map(|_| root),
            Place::Partitioned(mounted) => {
                self.select(scope, id, &mounted, Role::Admin, Error::TableNotFound)?;
                Err(Error::Unsupported(format!(
                    "a partition is named by its values and cannot be {verb}; insert its rows or drop it"
                )))
            }
        }
    }
}

pub fn require_free(root: &Snapshot, id: &Id) -> Result<()> {
    require_namespace(root, id.parent())?;
    match root.get(&id.to_string()).map(Entry::kind) {
        None => Ok(()),
        Some(Kind::Table) => Err(Error::TableExists(id.to_string())),
        Some(_) => Err(Error::invalid(format!(
            "a namespace has the id {:?}; choose another name for the table",
            id.to_string()
        ))),
    }
}

/// Checks that a row read before the commit still stands for the same dataset.
pub fn require_unchanged<'a>(manifest: &'a Snapshot, known: &Entry) -> Result<&'a Entry> {
    match manifest.get(known.id()) {
        Some(row) if row.location() == known.location() => Ok(row),
        Some(_) => Err(Error::Conflict(format!(
            "table {:?} was replaced meanwhile; try again",
            known.id()
        ))),
        None => Err(Error::TableNotFound(known.id().into())),
    }
}

/// Checks that no row has taken the name or the folder of a V1 table.
fn require_rowless(root: &Snapshot, known: &Entry) -> Result<()> {
    let taken = root.get(known.id()).or_else(|| root.table_at(known.location()?));
    taken.map_or(Ok(()), |_| Err(Error::TableNotFound(known.id().into())))
}

pub fn take_row(root: &mut Edit, known: &Entry, has_row: bool) -> Result<Entry> {
    if !has_row {
        return require_rowless(root, known).map(|()| known.clone());
    }
    let row = require_unchanged(root, known)?.clone();
    root.remove(row.id());
    Ok(row)
}
