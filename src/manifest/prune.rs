//! Deletes old versions, and the files that only they need.
//!
//! A version is noted as a *mark*. One retention window later, on this process's own clock, all
//! that is older than the mark goes. So no version is deleted within a window of being replaced,
//! and no two clocks are ever compared. Pruning runs only in the wake of this process's commits.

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
use super::file_names::written_for;
use super::folder::{DATA_DIR, Folder, Tag, parse_version};
use super::tracker::{Tracker, View};
use crate::error::Result;

/// Stock clients list the versions, in place of probing for the next, while a key with this prefix
/// is in the config. Without an `interval` beside it, it makes no Lance writer clean up.
const AUTO_CLEANUP: &str = "lance.auto_cleanup.older_than";
/// The first version of the unbroken run that has had [`AUTO_CLEANUP`].
const ANNOUNCED_SINCE: &str = "pennon.pruning_announced_since";
/// The first version that Pennon wrote. Those before it are left alone.
const FIRST_VERSION: &str = "pennon.first_version";

const SWEPT_DIRS: [&str; 4] = [DATA_DIR, DELETIONS_DIR, "_indices", "_transactions"];
const REFS_DIR: &str = "_refs";
const VERSION_HINT: &str = "latest_version_hint.json";
const SWEEPS_PER_WINDOW: u32 = 4;
const READS_AT_ONCE: usize = 8;

/// Sets the config of a new version, which holds that of the version before.
pub(super) fn announce_pruning(next: &mut LanceManifest, retention: Duration) {
    let number = next.version.to_string();
    if announced_since(next).is_none() {
        // Nobody can be waiting for version 1 with a probe.
        let since = if next.version == 1 { "0" } else { &number };
        next.config.insert(ANNOUNCED_SINCE.into(), since.into());
    }
    let window = || humantime::format_duration(retention).to_string();
    let config = &mut next.config;
    config.entry(AUTO_CLEANUP.into()).or_insert_with(window);
    config.entry(FIRST_VERSION.into()).or_insert(number);
}

fn announced_since(version: &LanceManifest) -> Option<u64> {
    version.config.get(AUTO_CLEANUP)?;
    version.config.get(ANNOUNCED_SINCE)?.parse().ok()
}

/// A stock writer erases [`AUTO_CLEANUP`]. An idle stock client that holds such a version looks
/// only for the next one, for ever, and would commit in its place if it were gone. So a version's
/// file is deleted only if the version before it had the key.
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
        let sweeper = Sweeper {
            folder: tracker.folder.clone(),
            tracker,
            marks: VecDeque::new(),
            strays: HashMap::new(),
            examined: 0,
        };
        Self { wake, _task: AbortOnDropHandle::new(tokio::spawn(sweeper.run(woken))) }
    }

    /// Says that there may be something new to prune.
    pub fn wake(&self) {
        self.wake.send_replace(());
    }
}

/// A version that existed at some moment.
struct Mark {
    at: Instant,
    stored: LanceManifest,
    path: Path,
    tag: Tag,
}

/// A file that no version was seen to need, and whose name does not say which one might.
#[derive(Clone, Copy)]
enum Stray {
    SeenAt(Instant),
    /// A writer has a window to commit a file. After that, one last attempt can be in flight.
    DecidedBy(u64),
}

struct Sweeper {
    tracker: Arc<Tracker>,
    folder: Folder,
    marks: VecDeque<Mark>,
    strays: HashMap<Path, Stray>,
    /// Versions up to here were read once, and those that remain have to stay.
    examined: u64,
}

impl Sweeper {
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

    fn mark(&mut self, view: &View) {
        let version = &view.version;
        self.marks.push_back(Mark {
            at: Instant::now(),
            stored: version.stored.clone(),
            path: self.folder.version_path(version.naming, version.number()),
            tag: view.tag.clone(),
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
        if !self.folder.still_has(&mark.path, &mark.tag).await? {
            return Ok(());
        }
        let mut needed = vec![mark.stored.clone(), latest.stored.clone()];
        for number in self.pinned().await? {
            versions.retain(|path| parse_version(path).is_none_or(|(_, n)| n != number));
            let path = self.folder.version_path(latest.naming, number);
            needed.extend(self.read_version(&path).await?);
        }
        let (old_versions, examined) = self.old_versions(versions, &mark.stored).await?;
        self.folder.delete(old_versions).await?;
        self.examined = examined;

        let kept: HashSet<Path> = needed.iter().flat_map(|v| self.folder.files_of(v)).collect();
        // Which index and transaction files a version needs is not worked out.
        let only_data = needed.len() > 2 || !needed.iter().all(is_self_contained);
        let (data, deletions) = (self.folder.path(DATA_DIR), self.folder.path(DELETIONS_DIR));
        files.retain(|path| {
            let is_data = path.prefix_matches(&data) || path.prefix_matches(&deletions);
            !kept.contains(path) && (is_data || !only_data)
        });
        let unused = self.unused(files, mark, began, latest.number());
        self.folder.delete(unused).await
    }

    /// The version files to delete, and how far that leaves the versions examined.
    async fn old_versions(
        &self,
        listed: Vec<Path>,
        mark: &LanceManifest,
    ) -> Result<(Vec<Path>, u64)> {
        let first = mark.config.get(FIRST_VERSION).and_then(|n| n.parse().ok());
        let (Some(since), Some(first)) = (announced_since(mark), first) else {
            return Ok((Vec::new(), self.examined));
        };
        let (mut old, mut doubtful) = (Vec::new(), Vec::new());
        for path in listed {
            match parse_version(&path) {
                Some((_, number)) if number >= mark.version || number < first => {}
                Some((_, number)) if number > since => old.push(path),
                Some((_, number)) if number > self.examined => doubtful.push(path),
                // Lance probes upward from a stock writer's hint, and would stop at the first gap.
                None if path.filename() == Some(VERSION_HINT) => {
                    self.folder.delete(vec![path]).await?;
                }
                _ => {}
            }
        }
        let verdicts = stream::iter(doubtful).map(|path| async {
            let version = self.read_version(&path).await?;
            Result::<_>::Ok(version.is_some_and(|v| is_prunable(&v)).then_some(path))
        });
        let verdicts: Vec<_> = verdicts.buffered(READS_AT_ONCE).try_collect().await?;
        old.extend(verdicts.into_iter().flatten());
        Ok((old, since))
    }

    /// Of the files that neither the mark nor the latest version needs, those that none ever will.
    fn unused(&mut self, files: Vec<Path>, mark: &Mark, began: Instant, latest: u64) -> Vec<Path> {
        let earlier = std::mem::take(&mut self.strays);
        let mut unused = Vec::new();
        for path in files {
            let stray = match (written_for(&path), earlier.get(&path)) {
                (Some(version), _) if version > mark.stored.version => continue,
                (Some(version), _) => Stray::DecidedBy(version),
                (None, Some(&Stray::SeenAt(at))) if began >= at + self.tracker.retention => {
                    Stray::DecidedBy(latest + 1)
                }
                (None, Some(&stray)) => stray,
                (None, None) => Stray::SeenAt(Instant::now()),
            };
            match stray {
                Stray::DecidedBy(version) if version <= mark.stored.version => unused.push(path),
                _ => drop(self.strays.insert(path, stray)),
            }
        }
        unused
    }

    /// The versions that Lance tags and branches refer to.
    async fn pinned(&self) -> Result<Vec<u64>> {
        let mut pinned = Vec::new();
        let mut refs = self.folder.list(REFS_DIR);
        while let Some(path) = refs.try_next().await? {
            if let Some((bytes, _)) = self.folder.get(&path).await? {
                let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
                let number = |key| json.get(key)?.as_u64();
                pinned.extend(number("version").or_else(|| number("parentVersion")));
            }
        }
        Ok(pinned)
    }

    async fn read_version(&self, path: &Path) -> Result<Option<LanceManifest>> {
        let found = self.folder.get(path).await?;
        Ok(found.and_then(|(bytes, _)| decode_manifest(&bytes).ok()))
    }
}

fn is_self_contained(version: &LanceManifest) -> bool {
    version.index_section.is_none() && version.transaction_file.is_none()
}
