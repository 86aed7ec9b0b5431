//! The catalog's storage: the `__manifest` table of a Lance directory catalog.
//!
//! Reads and commits are linearizable across all processes that share the folder, an acknowledged
//! commit is durable, and a read never writes. `docs/manifest.md` describes the protocol.
//!
//! A read goes through `probes` to `tracker`, which finds the latest version, and `load`, which
//! turns it into a [`Snapshot`]. A change is queued to `committer`, encoded by `pending` and
//! written by `attempt`. `compact` merges fragments, and `prune` deletes old versions.
//!
//! A "stock" client or writer is Lance's own `DirectoryNamespace`, which may share the folder.

mod attempt;
mod codec;
mod columns;
mod committer;
mod compact;
mod edit;
mod entry;
mod file_names;
mod folder;
mod fragment;
mod header;
mod load;
mod lock;
mod pending;
mod probes;
mod prune;
mod purge;
#[cfg(test)]
mod simulation;
mod snapshot;
#[cfg(test)]
mod tests;
mod tracker;
mod version;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use edit::Edit;
pub use entry::{Entry, Kind};
pub use snapshot::Snapshot;

use self::committer::Queue;
use self::folder::Folder;
use self::probes::Probes;
use self::purge::Unpurged;
use self::tracker::Tracker;
use crate::error::{Error, Result};
use crate::storage::Location;

/// The folder of a root that holds its manifest.
pub const MANIFEST_DIR: &str = "__manifest";

#[derive(Clone, Debug)]
pub struct ManifestOptions {
    pub read_only: bool,
    /// How old the answer of [`Manifest::snapshot`] may be.
    pub max_staleness: Duration,
    /// How long a replaced version is kept. All processes on a root must agree on it.
    pub retention: Duration,
}

impl Default for ManifestOptions {
    fn default() -> Self {
        Self {
            read_only: false,
            max_staleness: Duration::ZERO,
            // Long enough for a stock writer to rewrite a large catalog, and short enough that the
            // versions of a root under full load stay in the tens of thousands.
            retention: Duration::from_mins(1),
        }
    }
}

/// A handle to one manifest. While idle it makes no request, and its background tasks stop when
/// the last clone is dropped.
#[derive(Clone)]
pub struct Manifest(Arc<Shared>);

struct Shared {
    root: Location,
    options: ManifestOptions,
    seed: u64,
    tracker: Arc<Tracker>,
    probes: Arc<Probes>,
    /// Started by the first commit.
    queue: OnceLock<Queue>,
}

impl Manifest {
    /// The manifest in the folder `root`. This does no I/O. An absent manifest reads as an empty
    /// one at version 0, and the first commit creates it.
    pub fn new(root: Location, options: ManifestOptions) -> Result<Self> {
        Self::seeded(root, options, rand::random())
    }

    fn seeded(root: Location, options: ManifestOptions, seed: u64) -> Result<Self> {
        if options.retention.is_zero() {
            return Err(Error::invalid("a manifest's retention must be above zero"));
        }
        let folder = Folder::new(root.child(MANIFEST_DIR));
        let tracker = Arc::new(Tracker::new(folder, options.retention));
        Ok(Self(Arc::new(Shared {
            root,
            options,
            seed,
            probes: Arc::new(Probes::new(tracker.clone())),
            tracker,
            queue: OnceLock::new(),
        })))
    }

    pub fn root(&self) -> &Location {
        &self.0.root
    }

    /// A snapshot with every commit that was acknowledged more than `max_staleness` ago.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>> {
        let limit = self.0.options.max_staleness;
        if !limit.is_zero()
            && let Some(view) = self.0.tracker.view()
        {
            let age = view.confirmed_at.age();
            if age < limit {
                if age >= limit / 2 {
                    self.0.probes.refresh_ahead();
                }
                return Ok(view.version.snapshot.clone());
            }
        }
        self.latest().await
    }

    /// A snapshot with every commit that was acknowledged before this call, by any process.
    pub async fn latest(&self) -> Result<Arc<Snapshot>> {
        self.0.probes.latest().await
    }

    /// The snapshot in memory, however old. `None` before the first load.
    pub fn cached(&self) -> Option<Arc<Snapshot>> {
        Some(self.0.tracker.view()?.version.snapshot.clone())
    }

    /// Sees to it that purged rows leave the files, even if the process that removed them is gone.
    pub async fn resume_purge(&self) -> Result<()> {
        let view = self.0.tracker.view();
        if view.is_some_and(|view| !Unpurged::of(&view.version.stored).is_empty()) {
            self.commit(|_| Ok(())).await?;
        }
        Ok(())
    }

    /// Applies `change` to the latest snapshot, atomically and durably.
    ///
    /// `change` may run several times, and only its last run counts. If it fails, none of its edits
    /// are kept. After [`Error::Unavailable`] the change may or may not have been committed.
    pub async fn commit<T: Send + 'static>(
        &self,
        change: impl FnMut(&mut Edit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = &self.0;
        if shared.options.read_only {
            return Err(Error::Denied(
                "this server runs with --read-only; send changes to one that does not".into(),
            ));
        }
        let start = || Queue::start(shared.tracker.clone(), shared.seed);
        shared.queue.get_or_init(start).submit(change).await
    }
}

impl std::fmt::Debug for Manifest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Manifest({})", self.0.root)
    }
}
