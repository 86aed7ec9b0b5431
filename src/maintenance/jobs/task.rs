//! The kinds of work that a job can stand for, as they are stored.

use std::num::{NonZeroU64, NonZeroUsize};

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "operation")]
pub enum Task {
    Backfill(BackfillTask),
    Refresh(RefreshTask),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BackfillTask {
    pub branch: Option<String>,
    pub column: String,
    pub filter: Option<String>,
    /// The job ends once it has rewritten this many fragments.
    pub most_fragments: Option<NonZeroUsize>,
    pub fragments_per_commit: Option<NonZeroUsize>,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct RefreshTask {
    /// The version to read of the query's only table.
    pub source_version: Option<NonZeroU64>,
    pub rows_per_fragment: Option<NonZeroUsize>,
}
