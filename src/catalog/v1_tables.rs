//! V1 tables: folders `<name>.lance` in the root that have no row in the manifest.
//!
//! A row always wins over a folder. Stock clients open root tables by folder alone, so the marker
//! files that they look for are kept in step with the rows.

use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use tokio::sync::Mutex;

use super::Catalog;
use super::locations::is_safe_in_path;
use crate::error::Result;
use crate::id::{DELIMITER, Id};
use crate::manifest::{Entry, Snapshot};
use crate::query::FAN_OUT;
use crate::storage::Location;

const RESERVED: &str = ".lance-reserved";
const DEREGISTERED: &str = ".lance-deregistered";
const SUFFIX: &str = ".lance";
/// A file name takes 255 bytes on most file systems.
const LONGEST_NAME: usize = 255 - SUFFIX.len();

/// Listing a root takes as long as it has folders. So a listing is reused for this many times as
/// long as it took: a small root is always current, and a large one costs a fixed share of time.
const REUSE_FACTOR: u32 = 20;
/// A listing of no more folders than this is never reused.
const ALWAYS_LIST_UP_TO: usize = 1_000;

#[derive(Default)]
pub struct Folders(Mutex<Option<Listing>>);

struct Listing {
    names: Arc<[String]>,
    /// It answers requests that arrived before this moment.
    good_until: Instant,
}

pub fn v1_name(folder: &str) -> Option<&str> {
    folder.strip_suffix(SUFFIX).filter(|name| !name.is_empty() && !name.contains(['/', '$']))
}

/// The folder by which a stock client would look for this table, if it is safe to use.
pub fn v1_folder(id: &Id) -> Option<String> {
    let name = id.name();
    let usable =
        id.parent().is_empty() && name.len() <= LONGEST_NAME && name.chars().all(is_safe_in_path);
    usable.then(|| format!("{name}{SUFFIX}"))
}

impl Catalog {
    /// The V1 table of this name, as the row that it would have.
    pub async fn folder_table(&self, root: &Snapshot, name: &str) -> Result<Option<Entry>> {
        let folder = format!("{name}{SUFFIX}");
        let unclaimed = root.get(name).is_none() && root.table_at(&folder).is_none();
        if !unclaimed || name.len() > LONGEST_NAME || name.contains(DELIMITER) || name.contains('/')
        {
            return Ok(None);
        }
        let Ok(location) = self.storage.root().join(&folder) else {
            return Ok(None);
        };
        let live = location.has_files().await?
            && !is_deregistered(&location).await?
            && !self.deletions.is_being_emptied(&folder).await?;
        Ok(live.then(|| Entry::table(name, &folder)))
    }

    /// The V1 tables, in order of name.
    pub async fn folder_tables(&self, root: &Snapshot) -> Result<Arc<[String]>> {
        let arrived = Instant::now();
        let mut listing = self.folders.0.lock().await;
        if let Some(listing) = listing.as_ref().filter(|listing| arrived < listing.good_until) {
            return Ok(listing.names.clone());
        }
        let began = Instant::now();
        let location = self.storage.root();
        let folders =
            location.store().list_with_delimiter(Some(location.path())).await?.common_prefixes;
        let candidates = folders.iter().filter_map(|folder| v1_name(folder.filename()?));
        let checks: Vec<_> = candidates
            .filter(|name| root.get(name).is_none())
            .map(|name| self.folder_table(root, name))
            .collect();
        let tables: Vec<_> = stream::iter(checks).buffer_unordered(FAN_OUT).try_collect().await?;
        let mut names: Vec<String> =
            tables.iter().flatten().map(|table| table.id().to_owned()).collect();
        names.sort();

        let reuse = if folders.len() > ALWAYS_LIST_UP_TO { REUSE_FACTOR } else { 0 };
        let good_until = began + began.elapsed() * reuse;
        Ok(listing.insert(Listing { names: names.into(), good_until }).names.clone())
    }

    /// Makes the next list read the root again, after this server changed a V1 table.
    pub async fn forget_folders(&self) {
        *self.folders.0.lock().await = None;
    }

    /// Shows a root table to stock clients, if it is in the folder that they would look in.
    pub async fn show_folder(&self, entry: &Entry, is_new: bool) -> Result<()> {
        let Some(folder) = entry.location().filter(|folder| v1_name(folder) == Some(entry.id()))
        else {
            return Ok(());
        };
        let location = self.storage.root().join(folder)?;
        if !is_new && is_deregistered(&location).await? {
            location.store().delete(location.child(DEREGISTERED).path()).await?;
        }
        location.leave_marker(RESERVED).await
    }

    /// Keeps a folder from passing for a table once the row that named it is gone or renamed.
    pub async fn hide_folder(&self, entry: &Entry) -> Result<()> {
        let Some(folder) = entry.location().filter(|folder| v1_name(folder).is_some()) else {
            return Ok(());
        };
        let location = self.storage.root().join(folder)?;
        location.store().put(location.child(DEREGISTERED).path(), "".into()).await?;
        self.forget_folders().await;
        Ok(())
    }
}

async fn is_deregistered(folder: &Location) -> Result<bool> {
    match folder.store().head(folder.child(DEREGISTERED).path()).await {
        Ok(_) => Ok(true),
        Err(object_store::Error::NotFound { .. }) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
