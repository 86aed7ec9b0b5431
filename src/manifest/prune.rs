//! Garbage collection for the manifest: deletes old versions, and the files that only they need.
//!
//! The task *marks* the current version, and one retention window later *sweeps* all that is older
//! than the mark. So no version is deleted within a window of being replaced. The window is timed
//! on this process's clock alone, and pruning runs only after this process has committed.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, StreamExt, TryStreamExt};
use lance_table::format::Manifest as LanceManifest;
use lance_table::io::commit::VERSIONS_DIR;
use lance_table::io::deletion::DELETIONS_DIR;
use object_store::path::Path;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::codec::decode_manifest;
use super::file_names::intended_version;
use super::folder::{DATA_DIR, ETag, Folder, parse_version};
use super::tracker::{HeadView, Tracker};
use crate::error::Result;
use crate::format::{FIRST_VERSION_KEY, PRUNING_ANNOUNCED_SINCE_KEY};

/// Lance workaround: a stock client finds new versions by probing for N+1, which fails once N+1 is
/// pruned. It lists them instead while the config has a `lance.auto_cleanup.` key. This key alone
/// starts no cleanup, as Lance also needs `lance.auto_cleanup.interval` for that.
const AUTO_CLEANUP: &str = "lance.auto_cleanup.older_than";

const SWEPT_DIRS: [&str; 4] = [DATA_DIR, DELETIONS_DIR, "_indices", "_transactions"];
const REFS_DIR: &str = "_refs";
const VERSION_HINT: &str = "latest_version_hint.json";
const SWEEPS_PER_WINDOW: u32 = 4;
const MAX_CONCURRENT_READS: usize = 8;

/// Adds the pruning keys to the config that `next` inherited from the version before it.
pub(super) fn announce_pruning(next: &mut LanceManifest, retention: Duration) {
    let number = next.version.to_string();
    if announced_since(next).is_none() {
        // No client probes for version 1, so it is prunable from the start.
        let since = if next.version == 1 { "0" } else { &number };
        next.config.insert(PRUNING_ANNOUNCED_SINCE_KEY.into(), since.into());
    }
    let window = || humantime::format_duration(retention).to_string();
    let config = &mut next.config;
    config.entry(AUTO_CLEANUP.into()).or_insert_with(window);
    config.entry(FIRST_VERSION_KEY.into()).or_insert(number);
}

fn announced_since(version: &LanceManifest) -> Option<u64> {
    version.config.get(AUTO_CLEANUP)?;
    version.config.get(PRUNING_ANNOUNCED_SINCE_KEY)?.parse().ok()
}

/// Lance workaround: a stock writer erases [`AUTO_CLEANUP`]. An idle stock client that holds such a
/// version probes only for the next one, and would commit in its place if it were gone. So a
/// version file is deleted only if the version before it had the key.
fn is_prunable(version: &LanceManifest) -> bool {
    announced_since(version).is_some_and(|since| since < version.version)
}

/// The handle of the background task, which stops when this is dropped.
pub(super) struct Pruner {
    wake: watch::Sender<()>,
    _task: AbortOnDropHandle<()>,
}

impl Pruner {
    pub fn start(tracker: Arc<Tracker>) -> Self {
        let (wake, woken) = watch::channel(());
        let task = PruneTask {
            folder: tracker.folder.clone(),
            tracker,
            marks: VecDeque::new(),
            unreferenced: HashMap::new(),
            examined: 0,
        };
        Self { wake, _task: AbortOnDropHandle::new(tokio::spawn(task.run(woken))) }
    }

    /// Says that there may be something new to prune.
    pub fn wake(&self) {
        self.wake.send_replace(());
    }
}

/// The version that was current at `at`. One retention window later, all before it can be deleted.
struct Mark {
    at: Instant,
    stored: LanceManifest,
    path: Path,
    e_tag: ETag,
}

/// What is known of a file that no kept version refers to.
#[derive(Clone, Copy)]
enum Unreferenced {
    /// When it was first listed. Its name does not say which version it was written for.
    SeenAt(Instant),
    /// The last version that could adopt the file. A writer has one retention window to commit it,
    /// after which one last attempt can still be in flight.
    DecidedBy(u64),
}

struct PruneTask {
    tracker: Arc<Tracker>,
    folder: Folder,
    marks: VecDeque<Mark>,
    unreferenced: HashMap<Path, Unreferenced>,
    /// Versions up to this one were checked with [`is_prunable`], and need not be read again.
    examined: u64,
}

impl PruneTask {
    async fn run(mut self, mut woken: watch::Receiver<()>) {
        let window = self.tracker.retention;
        while woken.changed().await.is_ok() {
            let mut busy = true;
            while busy || !self.marks.is_empty() {
                sleep(window / SWEEPS_PER_WINDOW).await;
                if busy && let Some(view) = self.tracker.view() {
                    self.mark(&view);
                }
                let due = self.marks.partition_point(|m| m.at.elapsed() >= window);
                let newest_due = self.marks.drain(..due).next_back();
                if let Some(mark) = newest_due
                    && let Err(cause) = self.sweep(&mark).await
                {
                    tracing::warn!(manifest = %self.folder.location, %cause, "pruning failed");
                }
                busy = woken.has_changed().unwrap_or(false);
                woken.mark_unchanged();
            }
        }
    }

    fn mark(&mut self, view: &HeadView) {
        let version = &view.version;
        self.marks.push_back(Mark {
            at: Instant::now(),
            stored: version.stored.clone(),
            path: self.folder.version_path(version.naming, version.number()),
            e_tag: view.e_tag.clone(),
        });
    }

    async fn sweep(&mut self, mark: &Mark) -> Result<()> {
        let began = Instant::now();
        // This fails on a damaged manifest, whose older versions may be the way to repair it.
        let latest = self.tracker.refresh().await?.version;
        let mut versions: Vec<Path> = self.folder.list(VERSIONS_DIR).try_collect().await?;
        let mut files = Vec::new();
        for name in SWEPT_DIRS {
            files.extend(self.folder.list(name).try_collect::<Vec<_>>().await?);
        }
        // Another replica has pruned further, or the folder is no longer the one that was marked.
        if !self.folder.still_has(&mark.path, &mark.e_tag).await? {
            return Ok(());
        }
        let mut needed = vec![mark.stored.clone(), latest.stored.clone()];
        for number in self.pinned_versions().await? {
            versions.retain(|path| parse_version(path).is_none_or(|(_, n)| n != number));
            let path = self.folder.version_path(latest.naming, number);
            needed.extend(self.read_version(&path).await?);
        }
        let (prunable_versions, examined) = self.prunable_versions(versions, &mark.stored).await?;
        self.folder.delete(prunable_versions).await?;
        self.examined = examined;

        let kept: HashSet<Path> = needed.iter().flat_map(|v| self.folder.files_of(v)).collect();
        // The index and transaction files of a version are not tracked, so all of them stay while a
        // kept version might have any.
        let only_data = needed.len() > 2 || !needed.iter().all(is_self_contained);
        let data = self.folder.path(DATA_DIR);
        let deletions = self.folder.path(DELETIONS_DIR);
        files.retain(|path| {
            let is_data = path.prefix_matches(&data) || path.prefix_matches(&deletions);
            !kept.contains(path) && (is_data || !only_data)
        });
        let orphans = self.orphans(files, mark, began, latest.number());
        self.folder.delete(orphans).await
    }

    /// The version files to delete, and the new value of `examined`.
    async fn prunable_versions(
        &self,
        listed: Vec<Path>,
        mark: &LanceManifest,
    ) -> Result<(Vec<Path>, u64)> {
        let first = mark.config.get(FIRST_VERSION_KEY).and_then(|n| n.parse().ok());
        let Some((since, first)) = announced_since(mark).zip(first) else {
            return Ok((Vec::new(), self.examined));
        };
        let mut old = Vec::new();
        let mut to_check = Vec::new();
        for path in listed {
            match parse_version(&path) {
                Some((_, number)) if number >= mark.version || number < first => {}
                Some((_, number)) if number > since => old.push(path),
                Some((_, number)) if number > self.examined => to_check.push(path),
                // Lance workaround: Lance probes upward from the version in this hint file and
                // stops at the first gap, so after pruning the hint would hide the latest version.
                None if path.filename() == Some(VERSION_HINT) => {
                    self.folder.delete(vec![path]).await?;
                }
                _ => {}
            }
        }
        let verdicts = stream::iter(to_check).map(|path| async {
            let version = self.read_version(&path).await?;
            Result::<_>::Ok(version.is_some_and(|v| is_prunable(&v)).then_some(path))
        });
        let verdicts: Vec<_> = verdicts.buffered(MAX_CONCURRENT_READS).try_collect().await?;
        old.extend(verdicts.into_iter().flatten());
        Ok((old, since))
    }

    /// Picks, from unreferenced `files`, those that no version can refer to any more.
    fn orphans(&mut self, files: Vec<Path>, mark: &Mark, began: Instant, latest: u64) -> Vec<Path> {
        let earlier = std::mem::take(&mut self.unreferenced);
        let mut orphans = Vec::new();
        for path in files {
            let state = match (intended_version(&path), earlier.get(&path)) {
                (Some(version), _) if version > mark.stored.version => continue,
                (Some(version), _) => Unreferenced::DecidedBy(version),
                (None, Some(&Unreferenced::SeenAt(at))) if began >= at + self.tracker.retention => {
                    Unreferenced::DecidedBy(latest + 1)
                }
                (None, Some(&state)) => state,
                (None, None) => Unreferenced::SeenAt(Instant::now()),
            };
            match state {
                Unreferenced::DecidedBy(version) if version <= mark.stored.version => {
                    orphans.push(path);
                }
                _ => drop(self.unreferenced.insert(path, state)),
            }
        }
        orphans
    }

    /// The versions that Lance tags and branches refer to.
    async fn pinned_versions(&self) -> Result<Vec<u64>> {
        let mut pinned_versions = Vec::new();
        let mut refs = self.folder.list(REFS_DIR);
        while let Some(path) = refs.try_next().await? {
            if let Some((bytes, _)) = self.folder.get(&path).await? {
                let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
                let number = |key| json.get(key)?.as_u64();
                pinned_versions.extend(number("version").or_else(|| number("parentVersion")));
            }
        }
        Ok(pinned_versions)
    }

    async fn read_version(&self, path: &Path) -> Result<Option<LanceManifest>> {
        let found = self.folder.get(path).await?;
        Ok(found.and_then(|(bytes, _)| decode_manifest(&bytes).ok()))
    }
}

fn is_self_contained(version: &LanceManifest) -> bool {
    version.index_section.is_none() && version.transaction_file.is_none()
}
