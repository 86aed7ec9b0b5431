//! Opening a dataset through its confined store, and keeping it open.
//!
//! Clients commit to storage behind the server's back, so every open asks storage for the latest
//! version. What the cache saves is reading and decoding that version again.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use lance::Dataset;
use lance::dataset::refs::Ref;
use lance_table::io::commit::ManifestLocation;
use tokio::sync::{Mutex, Notify, RwLock, RwLockWriteGuard};

use super::prepared::is_held;
use super::refs::RefKind;
use crate::error::{Error, Result};
use crate::metrics::METRICS;
use crate::storage::{LanceAccess, LanceCaches, Location};

const OPEN_TABLES: u64 = 16_384;
const INDEX_CACHE_BYTES: usize = 1 << 30;
const METADATA_CACHE_BYTES: usize = 256 << 20;

/// How often, and how long each time, an open waits for a batch to let go of the table.
const HELD_WAITS: usize = 20;
const HELD_WAIT: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Tables {
    open: moka::sync::Cache<Location, Arc<Table>>,
    caches: LanceCaches,
    uri_of: Arc<dyn Fn(&Location) -> String + Send + Sync>,
}

/// The dataset at one location, which may not have been written yet.
pub struct Table {
    pub access: LanceAccess,
    latest: ArcSwapOption<Dataset>,
    /// Commits of this process take turns, which is cheaper than losing a race and rebasing.
    pub commit_turn: Mutex<()>,
    /// Taken before that, by a change that must be worked out again whenever it loses.
    pub change_turn: Arc<Mutex<()>>,
    /// Held by upkeep, two runs of which would rewrite the same fragments.
    pub upkeep_turn: Arc<Mutex<()>>,
    /// Work that writes rows anew holds this for reading, and gives way to whoever erases them.
    rewriting: RwLock<()>,
    erasing: Notify,
}

/// Which state of a table to read. The default is the latest version of the main branch.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Revision {
    pub branch: Option<String>,
    pub version: Option<u64>,
    pub tag: Option<String>,
}

impl Revision {
    pub fn new(branch: Option<&str>, version: Option<i64>, tag: Option<&str>) -> Result<Self> {
        if tag.is_some() && (branch.is_some() || version.is_some()) {
            return Err(Error::invalid("give either tag, or version and branch"));
        }
        let branch = branch.filter(|name| *name != "main");
        branch.map(|name| RefKind::Branch.check(name)).transpose()?;
        tag.map(|name| RefKind::Tag.check(name)).transpose()?;
        let version = version.map(u64::try_from).transpose();
        Ok(Self {
            branch: branch.map(str::to_owned),
            version: version.map_err(|_| Error::invalid("version must not be negative"))?,
            tag: tag.map(str::to_owned),
        })
    }

    pub fn on_branch(branch: Option<&str>) -> Result<Self> {
        Self::new(branch, None, None)
    }

    pub fn at(version: u64) -> Self {
        Self { version: Some(version), ..Self::default() }
    }

    pub fn is_latest(&self) -> bool {
        *self == Self::default()
    }

    pub fn not_found(&self) -> Error {
        match self {
            Self { tag: Some(tag), .. } => RefKind::Tag.not_found(tag),
            Self { version: Some(version), .. } => {
                Error::VersionNotFound(format!("the table has no version {version}"))
            }
            Self { branch: Some(branch), .. } => RefKind::Branch.not_found(branch),
            _ => Error::VersionNotFound("the table is declared and has no version yet".into()),
        }
    }
}

impl Tables {
    /// `uri_of` gives a location as clients know it.
    pub fn new(uri_of: impl Fn(&Location) -> String + Send + Sync + 'static) -> Self {
        Self {
            open: moka::sync::Cache::new(OPEN_TABLES),
            caches: LanceCaches::new(INDEX_CACHE_BYTES, METADATA_CACHE_BYTES),
            uri_of: Arc::new(uri_of),
        }
    }

    pub fn at(&self, location: &Location) -> Result<Arc<Table>> {
        let table = self.open.try_get_with_by_ref(location, || {
            Ok(Arc::new(Table {
                access: LanceAccess::known_as(location, (self.uri_of)(location), &self.caches)?,
                latest: ArcSwapOption::empty(),
                commit_turn: Mutex::default(),
                change_turn: Arc::default(),
                upkeep_turn: Arc::default(),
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

impl Table {
    pub fn location(&self) -> &Location {
        &self.access.location
    }

    /// Runs a compaction or an index build, which would otherwise write erased rows back.
    pub async fn rewrite<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _running = self.rewriting.read().await;
        tokio::select! {
            outcome = work => outcome,
            () = self.erasing.notified() => {
                Err(Error::Conflict("rows of the table were erased meanwhile; try again".into()))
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
        for _ in 0..HELD_WAITS {
            match self.newest().await? {
                Some(dataset) if is_held(dataset.manifest()) => tokio::time::sleep(HELD_WAIT).await,
                settled => return Ok(settled),
            }
        }
        self.newest().await
    }

    async fn newest(&self) -> Result<Option<Arc<Dataset>>> {
        let cached = self.latest.load_full();
        METRICS.look_up("datasets", cached.is_some());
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

    /// The state asked for. Only the latest state of an unwritten table is `None`.
    pub async fn open(&self, revision: &Revision) -> Result<Option<Arc<Dataset>>> {
        let latest = self.latest().await?;
        if revision.is_latest() {
            return Ok(latest);
        }
        if latest.as_ref().is_some_and(|it| *revision == Revision::at(it.version_id())) {
            return Ok(latest);
        }
        let reference = match &revision.tag {
            Some(name) => {
                let tag = self.tag(name).await?;
                Ref::Version(tag.branch, Some(tag.version))
            }
            None => Ref::Version(revision.branch.clone(), revision.version),
        };
        let latest = latest.ok_or_else(|| revision.not_found())?;
        let dataset = found(Box::pin(latest.checkout_version(reference)).await)?;
        match dataset {
            Some(dataset) => self.keep(dataset).map(Some),
            None => Err(self.why_missing(revision).await),
        }
    }

    /// The error for a revision that is not there: its branch may be what is missing.
    pub async fn why_missing(&self, revision: &Revision) -> Error {
        let branch = self.require_branch(revision.branch.as_deref()).await;
        branch.err().unwrap_or_else(|| revision.not_found())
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
}

/// Turns each of Lance's ways of saying "not there" into `None`.
pub fn found<T>(outcome: lance::Result<T>) -> Result<Option<T>> {
    use lance::Error::{DatasetNotFound, NotFound, RefNotFound, VersionNotFound};
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(
            DatasetNotFound { .. } | NotFound { .. } | RefNotFound { .. } | VersionNotFound { .. },
        ) => Ok(None),
        Err(error) => Err(error.into()),
    }
}
