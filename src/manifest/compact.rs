//! Compaction: keeps the fragments few, so that a commit costs the same in a catalog of any size.
//!
//! Fragments fall into size tiers that grow by a factor of four, and four of one tier are merged. A
//! commit merges the small tiers into the data file that it writes anyway. Larger merges are
//! written in the background and included in the next commit. Neither needs a version of its own
//! while there are writes, so contention cannot starve compaction.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::entry::Entry;
use super::folder::Folder;
use super::fragment::Fragment;
use super::header::Header;
use super::tracker::Moment;
use super::version::Version;
use crate::error::Result;

const FAN_IN: usize = 4;
/// Up to this many rows, rewriting a fragment costs less than a file of its own.
const TINY_ROWS: u64 = 64;
/// Up to this many rows, rewriting a fragment costs less than a deletion file.
const MAX_REWRITE_ROWS: u64 = 256;
/// Smaller fragments are merged by a commit itself.
const MAX_INLINE_ROWS: u64 = 1024;
/// Larger fragments are not merged, because other replicas' reads wait while they load the result.
const MAX_MERGE_SOURCE_ROWS: u64 = 128 * 1024;

fn tier(rows: u64) -> u32 {
    rows.max(1).ilog(FAN_IN as u64)
}

/// Moves the rows of small fragments into `rows`, which the commit is about to write.
pub(super) fn merge_small_fragments(fragments: &mut Vec<Fragment>, rows: &mut Vec<Entry>) {
    let mut absorb = |rows: &mut Vec<Entry>, at_least, wanted: &dyn Fn(&Fragment) -> bool| {
        let enough = fragments.iter().filter(|f| wanted(f)).count() >= at_least;
        if enough {
            for fragment in fragments.extract_if(.., |f| wanted(f)) {
                rows.extend(fragment.live().cloned());
            }
        }
        enough
    };
    absorb(rows, 1, &|f| {
        f.live_rows() == 0 || (f.needs_deletion_file() && f.live_rows() <= MAX_REWRITE_ROWS)
    });
    if rows.is_empty() {
        return;
    }
    absorb(rows, 1, &|f| f.live_rows() < TINY_ROWS);
    loop {
        let ours = tier(rows.len() as u64);
        let is_peer = |f: &Fragment| f.live_rows() < MAX_INLINE_ROWS && tier(f.live_rows()) <= ours;
        if !absorb(rows, FAN_IN - 1, &is_peer) {
            return;
        }
    }
}

/// The fragments to merge in the background next, if any.
pub(super) fn plan(fragments: &[Fragment]) -> Option<Vec<Fragment>> {
    let crowded = (tier(MAX_INLINE_ROWS)..=tier(MAX_MERGE_SOURCE_ROWS)).find_map(|level| {
        let mut rows = 0;
        let members: Vec<&Fragment> = (fragments.iter())
            .filter(|f| f.live_rows() < MAX_MERGE_SOURCE_ROWS && tier(f.live_rows()) == level)
            .take_while(|f| {
                rows += f.live_rows();
                rows <= MAX_MERGE_SOURCE_ROWS * FAN_IN as u64
            })
            .collect();
        (members.len() >= FAN_IN).then_some(members)
    });
    let mostly_deleted = || {
        let wasteful = |f: &&Fragment| f.deleted.len() > f.live_rows().max(MAX_REWRITE_ROWS);
        fragments.iter().find(wasteful).map(|f| vec![f])
    };
    let chosen = crowded.or_else(mostly_deleted)?;
    Some(chosen.into_iter().cloned().collect())
}

/// A stored file with the live rows of several fragments, which no version refers to yet.
pub(super) struct Merge {
    pub sources: Vec<Fragment>,
    header: Arc<Header>,
    merged: Fragment,
    /// When the file was written. One retention window later, pruning may delete it as an orphan.
    pub began: Moment,
}

impl Merge {
    pub async fn write(folder: Folder, of: Arc<Version>, sources: Vec<Fragment>) -> Result<Self> {
        let name = format!("{}.lance", uuid::Uuid::new_v4().simple());
        let path = folder.data_path(&name);
        let encoding = spawn_blocking(move || {
            let rows = sources.iter().flat_map(Fragment::live).cloned().collect();
            let header = of.snapshot.header.clone();
            let encoded = Fragment::encode(name, &header, of.file_format(), rows);
            encoded.map(|encoded| (sources, header, encoded))
        });
        let (sources, header, (merged, bytes)) = encoding.await??;
        let began = Moment::now();
        folder.put(&path, bytes).await?;
        Ok(Self { sources, header, merged, began })
    }

    /// Takes the sources out of `fragments` and returns what replaces them, less the rows that were
    /// deleted meanwhile. Gives `None` and changes nothing if another writer got to them first.
    pub fn apply(&self, header: &Header, fragments: &mut Vec<Fragment>) -> Option<Fragment> {
        let mut merged = self.merged.clone();
        for source in &self.sources {
            let now = fragments.iter().find(|f| f.has_same_files(&source.stored))?;
            if !source.deleted.is_subset(&now.deleted) {
                return None;
            }
            for offset in &*now.deleted - &*source.deleted {
                let row = source.at(offset)?;
                // If the id is stored twice, there is no telling which copy was deleted.
                if merged.find(row).count() != 1 {
                    return None;
                }
                merged.delete(row);
            }
        }
        if !header.extends(&self.header) {
            return None;
        }
        fragments.retain(|f| !self.sources.iter().any(|s| s.has_same_files(&f.stored)));
        Some(merged)
    }
}
