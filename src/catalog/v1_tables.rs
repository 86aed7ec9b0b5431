//! V1 tables: folders `<name>.lance` in the root that have no entry in the manifest.
//!
//! An entry takes precedence over a folder. Stock clients open root tables by folder alone, so the
//! marker files that they look for are kept consistent with the entries.

use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;

use super::Catalog;
use super::folder_names::{MAX_V1_NAME_BYTES, V1_SUFFIX, v1_name};
use super::v1_cache::Listing;
use crate::error::Result;
use crate::id::DELIMITER;
use crate::manifest::{Entry, Snapshot};
use crate::runtime::MAX_CONCURRENCY;
use crate::storage::Location;

const RESERVED_MARKER: &str = ".lance-reserved";
const DEREGISTERED_MARKER: &str = ".lance-deregistered";

/// A listing is reused for this many times as long as it took, so that listing a large root takes a
/// bounded share of the server's time.
const REUSE_FACTOR: u32 = 20;
/// A root with at most this many folders is listed again for every request.
const MAX_UNCACHED_FOLDERS: usize = 1_000;

/// The V1 table of this name, as the entry that it would have in the manifest.
pub async fn find_v1_table(
    catalog: &Catalog,
    root: &Snapshot,
    name: &str,
) -> Result<Option<Entry>> {
    let folder = format!("{name}{V1_SUFFIX}");
    let unclaimed = root.get(name).is_none() && root.table_at(&folder).is_none();
    if !unclaimed
        || name.len() > MAX_V1_NAME_BYTES
        || name.contains(DELIMITER)
        || name.contains('/')
    {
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
    if let Some(listing) = listing.as_ref().filter(|listing| arrived < listing.valid_until) {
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

    let reuse = if folders.len() > MAX_UNCACHED_FOLDERS { REUSE_FACTOR } else { 0 };
    let valid_until = began + began.elapsed() * reuse;
    Ok(listing.insert(Listing { names: names.into(), valid_until }).names.clone())
}

/// Makes the next list read the root again, after this server changed a V1 table.
pub async fn evict_v1_listing(catalog: &Catalog) {
    *catalog.v1_cache.0.lock().await = None;
}

/// Makes a root table visible to stock clients, if its folder is `<name>.lance`.
pub async fn show_folder(catalog: &Catalog, entry: &Entry, is_new: bool) -> Result<()> {
    let Some(folder) = entry.location().filter(|folder| v1_name(folder) == Some(entry.id())) else {
        return Ok(());
    };
    let location = catalog.storage.root().join(folder)?;
    if !is_new && is_deregistered(&location).await? {
        location.store().delete(location.child(DEREGISTERED_MARKER).path()).await?;
    }
    location.write_marker(RESERVED_MARKER).await
}

/// Marks a `<name>.lance` folder as deregistered, so that it does not appear as a V1 table once its
/// entry is removed or renamed.
pub async fn hide_folder(catalog: &Catalog, entry: &Entry) -> Result<()> {
    let Some(folder) = entry.location().filter(|folder| v1_name(folder).is_some()) else {
        return Ok(());
    };
    let location = catalog.storage.root().join(folder)?;
    location.store().put(location.child(DEREGISTERED_MARKER).path(), "".into()).await?;
    evict_v1_listing(catalog).await;
    Ok(())
}

async fn is_deregistered(folder: &Location) -> Result<bool> {
    match folder.store().head(folder.child(DEREGISTERED_MARKER).path()).await {
        Ok(_) => Ok(true),
        Err(object_store::Error::NotFound { .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
