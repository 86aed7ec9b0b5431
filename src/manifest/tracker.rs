//! Tracks the head: the latest version, and when it was last confirmed to be the latest.
//!
//! Version N is the latest if N+1 is absent, unless N+1 was pruned. No version is pruned within the
//! retention window of its commit, so probing for N+1 is sound during a *lease*: three quarters of
//! a window from the last confirmation of N. After the lease, the versions are listed again.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::TryStreamExt;
use futures::future::{ready, try_join};
use lance_table::io::commit::VERSIONS_DIR;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::file_names::intended_version;
use super::folder::{DATA_DIR, ETag, Folder, VersionFile};
use super::load::load;
use super::version::Version;
use crate::error::{Error, Result};

/// How often a probe also checks that the folder was not deleted or replaced.
const VERIFY_INTERVAL: Duration = Duration::from_secs(1);

/// A time on both the monotonic and the system clock. Neither is safe alone: the first stops while
/// the machine is suspended, and the second can be set back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    /// The greater of the ages by the two clocks.
    pub fn age(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }

    fn is_after(self, other: Self) -> bool {
        self.0 > other.0
    }
}

/// The latest version as this process last saw it.
#[derive(Clone)]
pub(super) struct HeadView {
    pub version: Arc<Version>,
    /// The ETag of the version file.
    pub e_tag: ETag,
    /// No later version existed at this moment.
    pub confirmed_at: Moment,
    /// The version's file still existed at this moment.
    verified_at: Moment,
}

impl HeadView {
    pub fn new(version: Arc<Version>, e_tag: ETag, confirmed_at: Moment) -> Self {
        Self { version, e_tag, confirmed_at, verified_at: confirmed_at }
    }
}

pub(super) struct Tracker {
    pub folder: Folder,
    pub retention: Duration,
    view: Mutex<Option<HeadView>>,
    /// The version that this process is committing. A probe that finds it need not load it.
    in_flight: Mutex<Option<(Bytes, Arc<Version>)>>,
    /// Lets one task load at a time. It holds the last failure, which waiting tasks share.
    catching_up: tokio::sync::Mutex<Option<(Moment, Error)>>,
}

impl Tracker {
    pub fn new(folder: Folder, retention: Duration) -> Self {
        Self {
            folder,
            retention,
            view: Mutex::default(),
            in_flight: Mutex::default(),
            catching_up: tokio::sync::Mutex::default(),
        }
    }

    pub fn view(&self) -> Option<HeadView> {
        self.view.lock().clone()
    }

    /// Whether nothing that was written after `since` can have been pruned yet.
    pub fn within_lease(&self, since: Moment) -> bool {
        since.age() < self.retention / 4 * 3
    }

    pub fn set_in_flight(&self, commit: Option<(Bytes, Arc<Version>)>) {
        *self.in_flight.lock() = commit;
    }

    /// Stores `learned`, which was found starting from `base`, and returns the resulting head. If
    /// two calls race, the higher version wins. A lower version replaces only its own `base`, which
    /// happens when the folder was deleted or replaced.
    pub fn publish(&self, base: Option<&Arc<Version>>, mut learned: HeadView) -> HeadView {
        let mut slot = self.view.lock();
        if let Some(current) = &*slot {
            let confirmed_at = current.confirmed_at.max(learned.confirmed_at);
            let undisturbed = base.is_some_and(|base| Arc::ptr_eq(base, &current.version));
            if !undisturbed && learned.version.number() <= current.version.number() {
                learned = current.clone();
            }
            learned.confirmed_at = confirmed_at;
        }
        let replaced = slot.replace(learned.clone());
        // Freeing the old version can take a while, and readers wait for this lock.
        drop(slot);
        drop(replaced);
        learned
    }

    /// A view that holds every commit made before this call.
    pub async fn refresh(&self) -> Result<HeadView> {
        let began = Moment::now();
        let Some(mut view) = self.view().filter(|view| self.can_probe(view)) else {
            return self.catch_up(began, None).await;
        };
        let base = view.version.clone();
        let next = self.folder.get_version(base.naming, base.number() + 1);
        let (next, still_stored) = if view.verified_at.age() < VERIFY_INTERVAL {
            (next.await?, true)
        } else {
            view.verified_at = began;
            try_join(next, self.is_still_stored(&view)).await?
        };
        if !still_stored || !self.can_probe(&view) {
            return self.catch_up(began, None).await;
        }
        if next.is_some() {
            return self.catch_up(began, next).await;
        }
        view.confirmed_at = began;
        Ok(self.publish(Some(&base), view))
    }

    /// As [`Tracker::refresh`], for when the version in memory may no longer be in storage.
    pub async fn relist(&self) -> Result<HeadView> {
        self.catch_up(Moment::now(), None).await
    }

    /// Whether the file of this version is still the one that was read.
    pub async fn is_still_stored(&self, view: &HeadView) -> Result<bool> {
        let version = &view.version;
        if version.number() == 0 {
            return Ok(true);
        }
        let path = self.folder.version_path(version.naming, version.number());
        self.folder.still_has(&path, &view.e_tag).await
    }

    /// Probing needs a valid lease, and an existing version to show the naming scheme.
    fn can_probe(&self, view: &HeadView) -> bool {
        view.version.number() > 0 && self.within_lease(view.confirmed_at)
    }

    /// Finds and loads the latest version: onward from `next`, or else by listing.
    async fn catch_up(&self, asked: Moment, next: Option<VersionFile>) -> Result<HeadView> {
        let mut last_failure = self.catching_up.lock().await;
        let view = self.view();
        // While this task waited, the previous holder of the lock may have loaded it, or failed to.
        if let Some(view) = view.as_ref().filter(|view| view.verified_at.is_after(asked)) {
            return Ok(view.clone());
        }
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| at.is_after(asked)) {
            return Err(error.clone());
        }
        let outcome = self.advance(view, next).await;
        *last_failure = outcome.as_ref().err().map(|e| (Moment::now(), e.clone()));
        outcome
    }

    async fn advance(&self, view: Option<HeadView>, next: Option<VersionFile>) -> Result<HeadView> {
        let began = Moment::now();
        let base = view.as_ref().map(|view| &view.version);
        let mut latest = None;
        if let (Some(view), Some(next)) = (&view, next) {
            let found = self.search_from(view, next).await?;
            if self.can_probe(view) {
                if found.is_none() {
                    let same = HeadView::new(view.version.clone(), view.e_tag.clone(), began);
                    return Ok(self.publish(base, same));
                }
                latest = found;
            }
        }
        if latest.is_none() {
            latest = self.read_latest_listed().await?;
        }
        if latest.is_none() && self.had_versions(base).await? {
            // The first versions may have been committed since that listing.
            let lost = || {
                let cause = "it has data files and no version; restore it, or delete it whole";
                self.folder.report_damage(&self.folder.path(VERSIONS_DIR), &cause)
            };
            latest = Some(self.read_latest_listed().await?.ok_or_else(lost)?);
        }
        let learned = match (latest, &view) {
            (None, Some(view)) if view.version.number() == 0 => {
                HeadView::new(view.version.clone(), ETag::default(), began)
            }
            (None, _) => HeadView::new(Arc::new(Version::absent()?), ETag::default(), began),
            (Some(file), _) => {
                HeadView::new(self.open(base, &file, began).await?, file.e_tag, began)
            }
        };
        Ok(self.publish(base, learned))
    }

    /// Whether data files show that a folder without versions once had some. If it passed for
    /// empty, commits would start over and pruning would delete what is left of the catalog.
    async fn had_versions(&self, known: Option<&Arc<Version>>) -> Result<bool> {
        let needed = known.map(|version| self.folder.files_of(&version.stored));
        if needed.as_ref().is_some_and(Vec::is_empty) {
            return Ok(false);
        }
        let is_proof = |path: Path| match &needed {
            Some(needed) => ready(needed.contains(&path)),
            // A file for version 1 may be left from a first commit that failed.
            None => ready(intended_version(&path).is_some_and(|version| version > 1)),
        };
        self.folder.list(DATA_DIR).try_any(is_proof).await
    }

    /// The last of the unbroken run of versions after `view`, if there is any. The steps double
    /// and then halve, so a replica that is far behind a fast writer still gets there.
    async fn search_from(&self, view: &HeadView, next: VersionFile) -> Result<Option<VersionFile>> {
        let naming = view.version.naming;
        let start = view.version.number();
        let mut latest = Some(next).filter(|next| next.number > start);
        let mut absent = None;
        loop {
            let present = latest.as_ref().map_or(start, |file| file.number);
            let number = match absent {
                None => present + ((present - start) / 2).max(1),
                Some(absent) if absent == present + 1 => return Ok(latest),
                Some(absent) => present.midpoint(absent),
            };
            match self.folder.get_version(naming, number).await? {
                Some(file) => latest = Some(file),
                None => absent = Some(number),
            }
        }
    }

    async fn read_latest_listed(&self) -> Result<Option<VersionFile>> {
        let began = Moment::now();
        // A second try, in case the folder was being deleted during the first.
        for _ in 0..2 {
            let listed = self.folder.list_latest().await?;
            if !self.within_lease(began) {
                break;
            }
            let Some((naming, number)) = listed else {
                return Ok(None);
            };
            if let Some(file) = self.folder.get_version(naming, number).await? {
                return Ok(Some(file));
            }
        }
        Err(pruned_while_reading())
    }

    async fn open(
        &self,
        base: Option<&Arc<Version>>,
        file: &VersionFile,
        began: Moment,
    ) -> Result<Arc<Version>> {
        let in_flight = self.in_flight.lock().clone();
        if let Some((_, ours)) = in_flight.filter(|(bytes, _)| *bytes == file.bytes) {
            return Ok(ours);
        }
        let from = match base {
            Some(base) => base.clone(),
            None => Arc::new(Version::absent()?),
        };
        match load(&self.folder, from, file).await {
            Ok(version) => Ok(Arc::new(version)),
            // What looks like damage may be pruning by now.
            Err(Error::InvalidState(_) | Error::MissingFile) if !self.within_lease(began) => {
                Err(pruned_while_reading())
            }
            Err(error) => Err(error),
        }
    }
}

fn pruned_while_reading() -> Error {
    Error::Unavailable("versions of __manifest were removed faster than they could be read".into())
}
