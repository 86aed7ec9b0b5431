//! V1 tables: folders `<name>.lance` in the root that have no row in the manifest.
//!
//! A row always wins over a folder. Stock clients open root tables by folder alone, so the marker
//! files that they look for are kept in step with the rows.

use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;

use super::Catalog;
use super::folder_names::{LONGEST_NAME, SUFFIX, v1_name};
use super::v1_cache::Listing;
use crate::error::Result;
use crate::id::DELIMITER;
use crate::manifest::{Entry, Snapshot};
use crate::runtime::MAX_CONCURRENCY;
use crate::storage::Location;

const RESERVED: &str = ".lance-reserved";
const DEREGISTERED: &str = ".lance-deregistered";

/// Listing a root takes as long as it has folders. So a listing is reused for this many times as
/// long as it took: a small root is always current, and a large one costs a fixed share of time.
const REUSE_FACTOR: u32 = 20;
/// A listing of no more folders than this is never reused.
const ALWAYS_LIST_UP_TO: usize = 1_000;

/// The V1 table of this name, as the row that it would have.
pub async fn find_v1_table(
    catalog: &Catalog,
    root: &Snapshot,
    name: &str,
) -> Result<Option<Entry>> {
    let folder = format!("{name}{SUFFIX}");
    let unclaimed = root.get(name).is_none() && root.table_at(&folder).is_none();
    if !unclaimed || name.len() > LONGEST_NAME || name.contains(DELIMITER) || name.contains('/') {
        return Ok(None);
    }
    let Ok(location) = catalog.storage.root().join(&folder) else {
        return Ok(None);
    };
    let live = location.has_files().await?
        && !is_deregistered(&location).await?
        && !catalog.tombstones.is_being_emptied(&folder).await?;
    Ok(live.then(|| Entry::table(name, &folder)))
}

/// The V1 tables, in order of name.
pub async fn list_v1_tables(catalog: &Catalog, root: &Snapshot) -> Result<Arc<[String]>> {
    let arrived = Instant::now();
    let mut listing = catalog.v1_cache.0.lock().await;
    if let Some(listing) = listing.as_ref().filter(|listing| arrived < listing.good_until) {
        return Ok(listing.names.clone());
    }
    let began = Instant::now();
    let location = catalog.storage.root();
    let folders =
        location.store().list_with_delimiter(Some(location.path())).await?.common_prefixes;
    let candidates = folders.iter().filter_map(|folder| v1_name(folder.filename()?));
    let checks: Vec<_> = candidates
        .filter(|name| root.get(name).is_none())
        .map(|name| find_v1_table(catalog, root, name))
        .collect();
    let tables: Vec<_> =
        stream::iter(checks).buffer_unordered(MAX_CONCURRENCY).try_collect().await?;
    let mut names: Vec<String> =
        tables.iter().flatten().map(|table| table.id().to_owned()).collect();
    names.sort();

    let reuse = if folders.len() > ALWAYS_LIST_UP_TO { REUSE_FACTOR } else { 0 };
    let good_until = began + began.elapsed() * reuse;
    Ok(listing.insert(Listing { names: names.into(), good_until }).names.clone())
}

/// Makes the next list read the root again, after this server changed a V1 table.
pub async fn evict_v1_listing(catalog: &Catalog) {
    *catalog.v1_cache.0.lock().await = None;
}

/// Shows a root table to stock clients, if it is in the folder that they would look in.
pub async fn show_folder(catalog: &Catalog, entry: &Entry, is_new: bool) -> Result<()> {
    let Some(folder) = entry.location().filter(|folder| v1_name(folder) == Some(entry.id())) else {
        return Ok(());
    };
    let location = catalog.storage.root().join(folder)?;
    if !is_new && is_deregistered(&location).await? {
        location.store().delete(location.child(DEREGISTERED).path()).await?;
    }
    location.leave_marker(RESERVED).await
}

/// Keeps a folder from passing for a table once the row that named it is gone or renamed.
pub async fn hide_folder(catalog: &Catalog, entry: &Entry) -> Result<()> {
    let Some(folder) = entry.location().filter(|folder| v1_name(folder).is_some()) else {
        return Ok(());
    };
    let location = catalog.storage.root().join(folder)?;
    location.store().put(location.child(DEREGISTERED).path(), "".into()).await?;
    evict_v1_listing(catalog).await;
    Ok(())
}

async fn is_deregistered(folder: &Location) -> Result<bool> {
    match folder.store().head(folder.child(DEREGISTERED).path()).await {
        Ok(_) => Ok(true),
        Err(object_store::Error::NotFound { .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
