//! Opening a dataset through its confined store, and keeping it open.
//!
//! Clients commit to storage behind the server's back, so every open asks storage for the latest
//! version. What the cache saves is reading and decoding that version again.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use lance::Dataset;
use lance_table::format::Manifest;
use lance_table::io::commit::ManifestLocation;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode, PutPayload};
use tokio::sync::{Mutex, Notify, RwLock, RwLockWriteGuard};

use super::lance_compat::found;
use super::revision::RefKind;
use crate::error::{Error, Result};
use crate::format::PREPARED_FLAG;
use crate::metrics::METRICS;
use crate::storage::{LanceAccess, LanceCaches, Location};

const OPEN_TABLES: u64 = 16_384;
const INDEX_CACHE_BYTES: usize = 1 << 30;
const METADATA_CACHE_BYTES: usize = 256 << 20;

/// How often, and how long each time, an open waits for a batch to let go of the table.
const PREPARED_POLLS: usize = 20;
const PREPARED_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct DatasetCache {
    open: moka::sync::Cache<Location, Arc<DatasetStore>>,
    caches: LanceCaches,
    uri_of: Arc<dyn Fn(&Location) -> String + Send + Sync>,
}

/// The dataset at one location, which may not have been written yet.
pub struct DatasetStore {
    pub access: LanceAccess,
    latest: ArcSwapOption<Dataset>,
    /// Commits of this process take turns, which is cheaper than losing a race and rebasing.
    pub commit_lock: Mutex<()>,
    /// Taken before that, by a change that must be worked out again whenever it loses.
    pub mutation_lock: Arc<Mutex<()>>,
    /// Held by upkeep, two runs of which would rewrite the same fragments.
    pub optimize_lock: Arc<Mutex<()>>,
    /// Work that writes rows anew holds this for reading, and gives way to whoever erases them.
    rewriting: RwLock<()>,
    erasing: Notify,
}

impl DatasetCache {
    /// `uri_of` gives a location as clients know it.
    pub fn new(uri_of: impl Fn(&Location) -> String + Send + Sync + 'static) -> Self {
        Self {
            open: moka::sync::Cache::new(OPEN_TABLES),
            caches: LanceCaches::new(INDEX_CACHE_BYTES, METADATA_CACHE_BYTES),
            uri_of: Arc::new(uri_of),
        }
    }

    pub fn at(&self, location: &Location) -> Result<Arc<DatasetStore>> {
        let table = self.open.try_get_with_by_ref(location, || {
            Ok(Arc::new(DatasetStore {
                access: LanceAccess::known_as(location, (self.uri_of)(location), &self.caches)?,
                latest: ArcSwapOption::empty(),
                commit_lock: Mutex::default(),
                mutation_lock: Arc::default(),
                optimize_lock: Arc::default(),
                rewriting: RwLock::default(),
                erasing: Notify::new(),
            }))
        });
        table.map_err(Arc::unwrap_or_clone)
    }

    /// For a table that is about to be deleted.
    pub async fn forget(&self, location: &Location) {
        if let Some(table) = self.open.remove(location) {
            drop(table.stop_rewrites().await);
        }
    }
}

impl DatasetStore {
    pub fn location(&self) -> &Location {
        &self.access.location
    }

    /// Runs a compaction or an index build, which would otherwise write erased rows back.
    pub async fn rewrite<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _running = self.rewriting.read().await;
        tokio::select! {
            outcome = work => outcome,
            () = self.erasing.notified() => {
                Err(Error::conflict("rows of the table were erased meanwhile; try again"))
            }
        }
    }

    /// Cancels this process's rewrites, and holds new ones back for as long as the guard lives.
    pub async fn stop_rewrites(&self) -> RwLockWriteGuard<'_, ()> {
        self.erasing.notify_waiters();
        self.rewriting.write().await
    }

    /// Whether a version has been committed, which is not so for a table that is only declared.
    pub async fn is_written(&self) -> Result<bool> {
        Ok(self.head(self.location()).await?.is_some())
    }

    /// The newest manifest of the branch whose files are in `chain`.
    pub async fn head(&self, chain: &Location) -> Result<Option<ManifestLocation>> {
        let handler = LanceAccess::commit_handler();
        found(handler.resolve_latest_location(chain.path(), &self.access.store).await)
    }

    /// The latest version of the main branch, if there is one.
    pub async fn latest(&self) -> Result<Option<Arc<Dataset>>> {
        for _ in 0..PREPARED_POLLS {
            match self.newest().await? {
                Some(dataset) if is_prepared(dataset.manifest()) => {
                    tokio::time::sleep(PREPARED_POLL_INTERVAL).await
                }
                settled => return Ok(settled),
            }
        }
        self.newest().await
    }

    async fn newest(&self) -> Result<Option<Arc<Dataset>>> {
        let cached = self.latest.load_full();
        METRICS.record_cache_lookup("datasets", cached.is_some());
        if let Some(held) = cached {
            let Some(head) = self.head(self.location()).await? else {
                return Ok(None);
            };
            let known = held.manifest_location();
            if (known.version, &known.e_tag) == (head.version, &head.e_tag) {
                return Ok(Some(held));
            }
        }
        let loaded = found(Box::pin(self.access.builder().load()).await)?;
        loaded.map(|dataset| self.keep(dataset)).transpose()
    }

    /// Vets a dataset that was loaded or committed, and remembers it if it is the newest seen.
    pub fn keep(&self, dataset: Dataset) -> Result<Arc<Dataset>> {
        self.confine(dataset.manifest())?;
        let dataset = Arc::new(dataset);
        if dataset.manifest().branch.is_none() {
            let newer = |held: &Arc<Dataset>| {
                held.manifest().timestamp_nanos > dataset.manifest().timestamp_nanos
            };
            if !self.latest.load().as_ref().is_some_and(newer) {
                self.latest.store(Some(dataset.clone()));
            }
        }
        Ok(dataset)
    }

    /// Refuses a manifest that borrows files from elsewhere, before even its row count is used.
    pub fn confine(&self, manifest: &lance_table::format::Manifest) -> Result<()> {
        let mut bases = manifest.base_paths.values();
        bases.try_for_each(|base| self.access.confine(&base.path))
    }

    /// The folder that holds the files of a branch.
    pub fn chain(&self, branch: Option<&str>) -> Result<Location> {
        match branch {
            Some(name) => self.location().child("tree").join(name),
            None => Ok(self.location().clone()),
        }
    }

    pub async fn require_branch(&self, branch: Option<&str>) -> Result<()> {
        match branch {
            Some(name) if self.head(&self.chain(branch)?).await?.is_none() => {
                Err(RefKind::Branch.not_found(name))
            }
            _ => Ok(()),
        }
    }

    /// Writes a file unless there is one, and says whether it did.
    pub async fn create(&self, path: &Path, content: impl Into<PutPayload>) -> Result<bool> {
        self.location().require_conditional_writes().await?;
        let store = &self.access.store.inner;
        match store.put_opts(path, content.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn read(&self, path: &Path) -> Result<Option<(ObjectMeta, Bytes)>> {
        let Some(file) = found(self.access.store.inner.get(path).await.map_err(Into::into))? else {
            return Ok(None);
        };
        if file.meta.size > LARGEST_MANIFEST_BYTES {
            return Err(Error::invalid("a manifest may take up to 256 MiB; compact the table"));
        }
        Ok(Some((file.meta.clone(), file.bytes().await?)))
    }
}

pub const LARGEST_MANIFEST_BYTES: u64 = 256 << 20;

pub fn is_prepared(manifest: &Manifest) -> bool {
    manifest.writer_feature_flags & PREPARED_FLAG != 0
}
