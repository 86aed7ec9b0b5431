//! Finds a table's entry in the root manifest, and checks inside a commit that it has not changed.

use super::Catalog;
use super::handle::require_unchanged;
use super::resolve::require_namespace;
use super::v1_tables::find_v1_table;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::{Edit, Entry, Kind, Snapshot};

/// The table's entry. A V1 table has none in the manifest, so one is made up for it.
pub async fn find_table(catalog: &Catalog, root: &Snapshot, id: &Id) -> Result<Option<Entry>> {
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
    find_v1_table(catalog, root, id.name()).await
}

pub async fn require_table(catalog: &Catalog, root: &Snapshot, id: &Id) -> Result<Entry> {
    find_table(catalog, root, id).await?.ok_or_else(|| Error::TableNotFound(id.to_string()))
}

/// Checks that the parent namespace of `id` exists and that no entry has that id.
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

/// Checks that `known` is still a V1 table: no entry has taken its name or its folder.
pub fn require_still_v1(root: &Snapshot, known: &Entry) -> Result<()> {
    let taken = root.get(known.id()).or_else(|| root.table_at(known.location()?));
    taken.map_or(Ok(()), |_| Err(Error::TableNotFound(known.id().into())))
}

/// Removes and returns the entry of the table that was read as `known`. `has_row` is false for a V1
/// table, which has no entry to remove.
pub fn take_entry(root: &mut Edit, known: &Entry, has_row: bool) -> Result<Entry> {
    if !has_row {
        return require_still_v1(root, known).map(|()| known.clone());
    }
    let row = require_unchanged(root, known)?.clone();
    root.remove(row.id());
    Ok(row)
}
