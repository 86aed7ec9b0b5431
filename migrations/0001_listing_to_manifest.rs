//! Gives each V1 table, a folder `<name>.lance` in the root, a row in the manifest.
//!
//! No file moves, so clients that list the root go on finding their tables.

use crate::catalog::{self, Catalog};
use crate::error::Result;
use crate::manifest::Entry;

pub async fn run(catalog: &Catalog, dry_run: bool) -> Result<Vec<String>> {
    let root = catalog.manifest().latest().await?;
    let names = catalog::list_v1_tables(catalog, &root).await?;
    let changes = names.iter().map(|name| format!("a row for the table {name:?}")).collect();
    if dry_run || names.is_empty() {
        return Ok(changes);
    }
    let commit = catalog.manifest().commit(move |edit| {
        for name in names.iter() {
            let folder = format!("{name}.lance");
            if edit.get(name).is_none() && edit.table_at(&folder).is_none() {
                edit.put(Entry::table(name, &folder))?;
            }
        }
        Ok(())
    });
    commit.await.map(|()| changes)
}
