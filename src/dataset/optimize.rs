//! Keeping one dataset fast: compaction, indexes that follow its rows, and pruning of old versions.

use std::collections::HashSet;
use std::time::Duration;

use chrono::Utc;
use lance::Dataset;
use lance::dataset::cleanup::{CleanupPolicy, cleanup_old_versions};
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::optimize::OptimizeOptions;
use lance_table::format::Fragment;
use serde::Serialize;

use super::indexes::{NewIndex, index_names};
use super::masked::READ_AHEAD_BYTES;
use super::store::DatasetStore;
use super::versions::list_versions;
use crate::error::Result;

/// Background upkeep waits for this many small fragments, since a rewrite costs more than a few.
const MAX_SMALL_FRAGMENTS: usize = 8;
/// A fragment is rewritten when it has this many more deleted rows than live ones.
const MAX_DELETED_ROWS: usize = 1000;
/// Upkeep waits for this many rows outside an index, or for a tenth of the dataset if that is more.
const MAX_UNINDEXED_ROWS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Only what has become worth its cost.
    Due,
    Everything,
}

/// What upkeep did.
#[derive(Debug, Clone, Copy, Default, Serialize, utoipa::ToSchema)]
pub struct Optimized {
    pub fragments_removed: usize,
    pub fragments_added: usize,
    pub indexes_updated: usize,
    pub versions_removed: u64,
    pub bytes_removed: u64,
}

impl std::iter::Sum for Optimized {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            fragments_removed: a.fragments_removed + b.fragments_removed,
            fragments_added: a.fragments_added + b.fragments_added,
            indexes_updated: a.indexes_updated + b.indexes_updated,
            versions_removed: a.versions_removed + b.versions_removed,
            bytes_removed: a.bytes_removed + b.bytes_removed,
        })
    }
}

/// What a version needs.
pub struct OptimizePlan {
    /// The fragments to leave alone, if any are to be compacted.
    compact_but: Option<Vec<u32>>,
    behind: Vec<String>,
    missing: Vec<NewIndex>,
}

impl OptimizePlan {
    pub async fn of(dataset: &Dataset, wanted: &[NewIndex], effort: Effort) -> Result<Self> {
        let rows: usize = dataset.iter_fragments().map(live_rows).sum();
        let present = index_names(dataset).await?;
        let mut behind = Vec::new();
        for name in &present {
            let outside: usize =
                dataset.unindexed_fragments(name).await?.iter().map(live_rows).sum();
            if outside >= if effort == Effort::Due { MAX_UNINDEXED_ROWS.max(rows / 10) } else { 1 }
            {
                behind.push(name.clone());
            }
        }
        let is_missing = |index: &&NewIndex| !present.contains(&index.name) && index.suits(rows);
        let compact_but = match effort {
            Effort::Due => settled_fragments(dataset.fragments()),
            Effort::Everything => Some(Vec::new()),
        };
        Ok(Self {
            compact_but,
            behind,
            missing: wanted.iter().filter(is_missing).cloned().collect(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.compact_but.is_none() && self.behind.is_empty() && self.missing.is_empty()
    }

    pub async fn run(self, dataset: &mut Dataset) -> Result<Optimized> {
        let mut done = Optimized {
            indexes_updated: self.behind.len() + self.missing.len(),
            ..Optimized::default()
        };
        // Lance joins only fragments that the same indexes cover, so those are updated first.
        if !self.behind.is_empty() {
            dataset.optimize_indices(&OptimizeOptions::merge(1).index_names(self.behind)).await?;
        }
        if let Some(excluded_fragment_ids) = self.compact_but {
            let options = CompactionOptions { excluded_fragment_ids, ..compaction() };
            let metrics = Box::pin(compact_files(dataset, options, None)).await?;
            (done.fragments_removed, done.fragments_added) =
                (metrics.fragments_removed, metrics.fragments_added);
        }
        for index in self.missing {
            index.build(dataset, false).await?;
        }
        Ok(done)
    }
}

pub fn compaction() -> CompactionOptions {
    CompactionOptions {
        num_threads: Some(1),
        io_buffer_size: Some(READ_AHEAD_BYTES),
        ..CompactionOptions::default()
    }
}

pub fn live_rows(fragment: &Fragment) -> usize {
    fragment.num_rows().or(fragment.physical_rows).unwrap_or(0)
}

/// The fragments that are large beside the newer ones together, so that a row is rewritten only a
/// logarithmic number of times. `None` if the rest are too few to be worth it.
fn settled_fragments(fragments: &[Fragment]) -> Option<Vec<u32>> {
    let mut by_size: Vec<_> = fragments.iter().collect();
    by_size.sort_by_key(|fragment| std::cmp::Reverse(live_rows(fragment)));
    let mut rest: usize = fragments.iter().map(live_rows).sum();
    let is_wasteful =
        |it: &Fragment| it.physical_rows.unwrap_or(0) > live_rows(it) * 2 + MAX_DELETED_ROWS;
    let large = by_size.iter().take_while(|fragment| {
        rest -= live_rows(fragment);
        live_rows(fragment) > rest || live_rows(fragment) >= compaction().target_rows_per_fragment
    });
    let settled: HashSet<u64> = large.filter(|it| !is_wasteful(it)).map(|it| it.id).collect();
    let is_due =
        fragments.len() - settled.len() >= MAX_SMALL_FRAGMENTS || fragments.iter().any(is_wasteful);
    is_due.then(|| settled.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

/// Deletes the versions before `current` that were replaced longer than `retention` ago, and
/// the files that only they need. Tagged versions stay.
pub async fn prune(
    store: &DatasetStore,
    current: &Dataset,
    retention: Duration,
) -> Result<Optimized> {
    let cutoff = Utc::now()
        .timestamp_millis()
        .saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX));
    let versions = list_versions(store, None).await?;
    let old = versions
        .iter()
        .take_while(|it| it.timestamp_millis <= cutoff && it.number <= current.version_id());
    match old.skip(1).last() {
        Some(first_kept) => prune_before(current, first_kept.number).await,
        None => Ok(Optimized::default()),
    }
}

pub async fn prune_before(dataset: &Dataset, version: u64) -> Result<Optimized> {
    let policy = CleanupPolicy {
        before_version: Some(version),
        error_if_tagged_old_versions: false,
        ..CleanupPolicy::default()
    };
    let removed = Box::pin(cleanup_old_versions(dataset, policy)).await?;
    Ok(Optimized {
        versions_removed: removed.old_versions,
        bytes_removed: removed.bytes_removed,
        ..Optimized::default()
    })
}
