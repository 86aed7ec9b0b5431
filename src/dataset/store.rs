//! The dataset at one location: its confined store, its latest version and its commit lock.
//!
//! Clients commit to storage behind the server's back, so every open asks storage for the head.
//! What is kept here saves reading and decoding that version again.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use lance::Dataset;
use lance::session::Session;
use lance_table::format::{Fragment, Manifest};
use lance_table::io::commit::ManifestLocation;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode};
use tokio::sync::{Mutex, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::head::HeadFinder;
use super::lance_compat::{VersionSink, found, pinned_handler};
use super::manifest_checks::CommitConditions;
use super::manifest_file::ManifestFile;
use super::pacing::Pacing;
use super::receipts::Receipt;
use super::revision::RefKind;
use super::safeguard::Safeguard;
use crate::error::{Error, Result};
use crate::format::PREPARED_FLAG;
use crate::metrics::METRICS;
use crate::retry::Retry;
use crate::runtime::catch_panic;
use crate::storage::{LanceAccess, Location};
use crate::tally::StorageTally;

pub const MAX_MANIFEST_BYTES: u64 = 256 << 20;

/// How often, and how long each time, an open waits for a batch to settle a prepared version.
const PREPARED_POLLS: usize = 20;
const PREPARED_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The storage client retries by itself, so these come on top of its own.
const PUT_ATTEMPTS: u32 = 3;
/// The size of the index cache, and of the metadata cache, of a copy that Lance works on.
const WORKING_CACHE_BYTES: usize = 32 << 20;

/// How long the collector waits for slow writers.
#[derive(Debug, Clone, Copy)]
pub struct CollectorOptions {
    /// How long a replaced version's slot stays occupied. It must be the same on every replica.
    pub slot_lease: Duration,
    /// How long a file that no version names is left for the write that may yet commit it.
    pub orphan_grace: Duration,
    #[cfg(test)]
    pub without: Option<Safeguard>,
}

impl CollectorOptions {
    pub fn new(orphan_grace: Duration) -> Self {
        Self {
            slot_lease: Duration::from_mins(5),
            orphan_grace,
            #[cfg(test)]
            without: None,
        }
    }
}

/// The dataset may not have been written yet.
pub struct DatasetStore {
    pub access: LanceAccess,
    pub options: CollectorOptions,
    heads: HeadFinder,
    latest: ArcSwapOption<Dataset>,
    freshness: parking_lot::Mutex<Freshness>,
    pub(super) commit_lock: Arc<Mutex<Pacing>>,
    /// Appends that wait for the commit lock. `--max-requests` bounds them.
    pub(super) appends: parking_lot::Mutex<Vec<WaitingAppend>>,
    /// Held by a compaction or an erasure, two of which would rewrite the same fragments.
    pub optimize_lock: Arc<Mutex<()>>,
    rewrites: parking_lot::Mutex<(CancellationToken, TaskTracker)>,
}

#[derive(Default)]
struct Freshness {
    /// The version that a probe last found to be the head, and when that probe began.
    confirmed: Option<(Weak<Dataset>, Instant)>,
    /// When this process last put a version, and its number.
    committed_at: Option<Instant>,
    last_put: u64,
}

pub(super) struct WaitingAppend {
    pub base: Arc<Dataset>,
    /// A partition's folder is never used again after a drop, but a plain table's can be.
    pub is_partition: bool,
    pub fragments: Vec<Fragment>,
    pub conditions: CommitConditions,
    pub receipt: Option<Receipt>,
    pub tally: StorageTally,
    pub reply: oneshot::Sender<Result<Arc<Dataset>>>,
}

/// The outcome of [`DatasetStore::put_if_absent`].
pub enum Put {
    /// The file holds these bytes, under this ETag.
    Stored(Option<String>),
    /// It holds others. Unless the put said so `at_once`, an earlier try may have landed there.
    Taken { at_once: bool },
}

impl DatasetStore {
    pub(super) fn new(access: LanceAccess, options: CollectorOptions) -> Self {
        Self {
            access,
            options,
            heads: HeadFinder::new(options.slot_lease),
            latest: ArcSwapOption::empty(),
            freshness: parking_lot::Mutex::default(),
            commit_lock: Arc::default(),
            appends: parking_lot::Mutex::default(),
            optimize_lock: Arc::default(),
            rewrites: parking_lot::Mutex::default(),
        }
    }

    pub fn location(&self) -> &Location {
        &self.access.location
    }

    /// The folder that holds the files of a branch.
    pub fn branch_folder(&self, branch: Option<&str>) -> Result<Location> {
        match branch {
            Some(name) => self.location().child("tree").join(name),
            None => Ok(self.location().clone()),
        }
    }

    /// The URI of that folder, as clients know it.
    pub fn uri_of(&self, branch: Option<&str>) -> String {
        let uri = &self.access.uri;
        branch.map_or_else(|| uri.clone(), |name| format!("{uri}/tree/{name}"))
    }

    #[cfg(not(test))]
    #[expect(clippy::unused_self, reason = "only the simulation switches a safeguard off")]
    pub fn keeps(&self, _: Safeguard) -> bool {
        true
    }

    #[cfg(test)]
    pub fn keeps(&self, safeguard: Safeguard) -> bool {
        self.options.without != Some(safeguard)
    }

    /// Registers a change that copies rows. It must stop when the token is cancelled.
    pub(super) fn begin_rewrite(&self) -> (CancellationToken, TaskTrackerToken) {
        let rewrites = self.rewrites.lock();
        (rewrites.0.clone(), rewrites.1.token())
    }

    /// Stops this process's rewrites, and waits until they have deleted their files.
    pub async fn cancel_rewrites(&self) {
        let (cancel, running) = std::mem::take(&mut *self.rewrites.lock());
        cancel.cancel();
        running.close();
        running.wait().await;
    }

    /// Whether a version has been committed, which is not so for a table that is only declared.
    pub async fn is_written(&self) -> Result<bool> {
        Ok(self.find_head(None).await?.is_some())
    }

    pub async fn require_branch(&self, branch: Option<&str>) -> Result<()> {
        match branch {
            Some(name) if self.find_head(branch).await?.is_none() => {
                Err(RefKind::Branch.not_found(name))
            }
            _ => Ok(()),
        }
    }

    /// The newest manifest of a branch.
    pub async fn find_head(&self, branch: Option<&str>) -> Result<Option<ManifestLocation>> {
        self.heads.find(&self.access, &self.branch_folder(branch)?).await
    }

    /// The latest version of the main branch, if there is one.
    pub async fn latest(&self) -> Result<Option<Arc<Dataset>>> {
        self.latest_of(None).await
    }

    /// The latest version of a branch. If a batch has prepared it, this waits a little for the
    /// batch's outcome.
    pub async fn latest_of(&self, branch: Option<&str>) -> Result<Option<Arc<Dataset>>> {
        for _ in 0..PREPARED_POLLS {
            match self.load_head(branch).await? {
                Some(dataset) if is_prepared(dataset.manifest()) => {
                    tokio::time::sleep(PREPARED_POLL_INTERVAL).await;
                }
                settled => return Ok(settled),
            }
        }
        self.load_head(branch).await
    }

    /// The head of the main branch, unless there is any trouble in finding it. Storage is not asked
    /// if it has said so within `max_age`.
    pub async fn confirm_latest(&self, max_age: Duration) -> Option<Arc<Dataset>> {
        if let Some((head, _)) = self.confirmed_within(max_age) {
            METRICS.record_cache_lookup("datasets", true);
            return Some(head);
        }
        self.load_head(None).await.ok()?.filter(|head| !is_prepared(head.manifest()))
    }

    /// The head of the main branch and when storage was asked for it, if that was within `max_age`
    /// and this process has neither made nor seen a version since.
    pub(super) fn confirmed_within(&self, max_age: Duration) -> Option<(Arc<Dataset>, Instant)> {
        let kept = self.latest.load_full().filter(|kept| !is_prepared(kept.manifest()))?;
        let freshness = self.freshness.lock();
        let (head, at) = freshness.confirmed.as_ref()?;
        let is_recent = Some(*at) > freshness.committed_at && at.elapsed() < max_age;
        (is_recent && head.as_ptr() == Arc::as_ptr(&kept)).then_some((kept, *at))
    }

    /// The newest version that this process has made or seen, if that is in memory.
    pub fn last_known(&self) -> Option<Arc<Dataset>> {
        let last_put = self.freshness.lock().last_put;
        self.latest.load_full().filter(|kept| kept.version_id() >= last_put)
    }

    pub(super) fn note_commit(&self, version: u64) {
        let mut freshness = self.freshness.lock();
        (freshness.committed_at, freshness.last_put) = (Some(Instant::now()), version);
    }

    async fn load_head(&self, branch: Option<&str>) -> Result<Option<Arc<Dataset>>> {
        let began = Instant::now();
        let head = self.find_and_load(branch).await?;
        if branch.is_none() {
            self.freshness.lock().confirmed = head.as_ref().map(|it| (Arc::downgrade(it), began));
        }
        Ok(head)
    }

    async fn find_and_load(&self, branch: Option<&str>) -> Result<Option<Arc<Dataset>>> {
        let cached = self.latest.load_full().filter(|_| branch.is_none());
        METRICS.record_cache_lookup("datasets", cached.is_some());
        let mut missing = None;
        while let Some(head) = self.find_head(branch).await? {
            if cached.as_ref().is_some_and(|cached| is_version(cached, &head)) {
                return Ok(cached);
            }
            let version = head.version;
            match Box::pin(self.load(branch, head, None)).await {
                // It was replaced and deleted since the listing, or its table was dropped.
                Err(Error::MissingFile) if missing != Some(version) => missing = Some(version),
                loaded => return self.keep(loaded?).map(Some),
            }
        }
        Ok(None)
    }

    /// Loads one version. Lance commits on it go to `sink`, and fail if there is none.
    pub(super) async fn load(
        &self,
        branch: Option<&str>,
        version: ManifestLocation,
        sink: Option<Arc<dyn VersionSink>>,
    ) -> Result<Dataset> {
        let number = version.version;
        let path = version.path.clone();
        let damaged = || Error::InvalidState(format!("version {number} cannot be read"));
        if version.size > Some(MAX_MANIFEST_BYTES) {
            return Err(damaged());
        }
        let mut builder = self.access.builder_at(&self.uri_of(branch));
        if sink.is_some() {
            // Lance reads its commit back, which is then in no file. The shared cache may drop it.
            let stores = self.access.session.store_registry();
            let session = Session::new(WORKING_CACHE_BYTES, WORKING_CACHE_BYTES, stores);
            builder = builder.with_session(Arc::new(session));
        }
        let builder = builder.with_commit_handler(pinned_handler(Some(version), sink));
        let load = async { found(builder.load().await)?.ok_or(Error::MissingFile) };
        let failure = match catch_panic(load).await {
            Ok(dataset) if dataset.version_id() == number => return Ok(dataset),
            Ok(_) => return Err(damaged()),
            Err(error) if error.is_damage() || matches!(error, Error::Unsupported(_)) => {
                return Err(error);
            }
            Err(error) => error,
        };
        // Lance reports junk in many ways, and an empty file as an outage.
        let (_, bytes) = self.read(&path).await?.ok_or(Error::MissingFile)?;
        Err(if ManifestFile::decode(bytes).await.is_ok() { failure } else { damaged() })
    }

    /// Checks a dataset that was loaded or committed, and remembers it if it is the newest seen.
    pub(super) fn keep(&self, dataset: Dataset) -> Result<Arc<Dataset>> {
        self.confine(dataset.manifest())?;
        let dataset = Arc::new(dataset);
        if dataset.manifest().branch.is_none() {
            let is_newer = |kept: &Arc<Dataset>| {
                kept.manifest().timestamp_nanos > dataset.manifest().timestamp_nanos
            };
            if !self.latest.load().as_ref().is_some_and(is_newer) {
                self.latest.store(Some(dataset.clone()));
            }
        }
        Ok(dataset)
    }

    /// Refuses a manifest that borrows files from elsewhere, before even its row count is used.
    pub fn confine(&self, manifest: &Manifest) -> Result<()> {
        let mut bases = manifest.base_paths.values();
        bases.try_for_each(|base| self.access.confine(&base.path))
    }

    /// Writes a file unless there is one. A put whose reply was lost finds itself in the way when it
    /// is retried, so a file with the same bytes counts as stored. If the outcome cannot be learned,
    /// the error is [`Error::Unavailable`].
    pub(super) async fn put_if_absent(&self, path: &Path, bytes: Bytes) -> Result<Put> {
        use object_store::Error::{AlreadyExists, Precondition};

        self.location().require_conditional_writes().await?;
        let objects = &self.access.store.inner;
        let mut retry = Retry::attempts(PUT_ATTEMPTS);
        let mut at_once = true;
        loop {
            let began = Instant::now();
            let put = objects.put_opts(path, bytes.clone().into(), PutMode::Create.into());
            let failure = match put.await {
                Ok(stored) => return Ok(Put::Stored(stored.e_tag)),
                Err(AlreadyExists { .. } | Precondition { .. }) => match self.read(path).await {
                    Ok(Some((file, found)))
                        if found == bytes && self.keeps(Safeguard::OutcomeLookup) =>
                    {
                        return Ok(Put::Stored(file.e_tag));
                    }
                    Ok(Some(_)) => {
                        at_once &= began.elapsed() < self.options.slot_lease / 2;
                        return Ok(Put::Taken { at_once });
                    }
                    // S3 also refuses a put while another to the same key is under way.
                    Ok(None) => format!("{path} is taken and cannot be read"),
                    Err(cause) => cause.to_string(),
                },
                Err(cause) => cause.to_string(),
            };
            at_once = false;
            retry.pause(Error::Unavailable(failure)).await?;
        }
    }

    /// Reads a manifest, or a file of at most that size.
    pub(super) async fn read(&self, path: &Path) -> Result<Option<(ObjectMeta, Bytes)>> {
        let Some(file) = found(self.access.store.inner.get(path).await.map_err(Into::into))? else {
            return Ok(None);
        };
        if file.meta.size > MAX_MANIFEST_BYTES {
            return Err(Error::invalid("a manifest may take up to 256 MiB; compact the table"));
        }
        Ok(Some((file.meta.clone(), file.bytes().await?)))
    }
}

fn is_version(dataset: &Dataset, stored: &ManifestLocation) -> bool {
    let known = dataset.manifest_location();
    known.version == stored.version && known.e_tag == stored.e_tag
}

pub fn is_prepared(manifest: &Manifest) -> bool {
    manifest.writer_feature_flags & PREPARED_FLAG != 0
}
