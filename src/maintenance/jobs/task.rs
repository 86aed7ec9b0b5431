//! The kinds of work that a job can stand for, as they are stored.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The work of a job that a key asked for.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "operation")]
pub enum KeyTask {
    Backfill(BackfillTask),
    Refresh(RefreshTask),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BackfillTask {
    pub branch: Option<String>,
    pub column: String,
    pub filter: Option<String>,
    /// The job ends once it has rewritten this many fragments.
    #[serde(rename = "most_fragments")]
    pub max_fragments: Option<NonZeroUsize>,
    pub fragments_per_commit: Option<NonZeroUsize>,
}

#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct RefreshTask {
    /// The version to read of the query's only table.
    pub source_version: Option<NonZeroU64>,
    pub rows_per_fragment: Option<NonZeroUsize>,
}

/// The work of a system job. `namespace` is a folder of the root, and a partition is named by the
/// id of its manifest entry.
///
/// The first three say only where to look. What is to be done, and how far it has come, is the
/// namespace's own [`Task`](crate::catalog::Task).
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "operation")]
pub enum SystemTask {
    Alter {
        namespace: String,
    },
    Repartition {
        namespace: String,
    },
    Erase {
        namespace: String,
    },
    /// Erases whatever rows have been deleted from these partitions.
    Purge {
        namespace: String,
        partitions: Vec<String>,
    },
    /// Deletes a partition's uncommitted files at each multiple of `interval`, up to `last_due`.
    Sweep {
        namespace: String,
        partition: String,
        interval: Duration,
        last_due: DateTime<Utc>,
    },
}

impl SystemTask {
    pub fn operation(&self) -> &'static str {
        match self {
            Self::Alter { .. } => "Alter",
            Self::Repartition { .. } => "Repartition",
            Self::Erase { .. } => "Erase",
            Self::Purge { .. } => "Purge",
            Self::Sweep { .. } => "Sweep",
        }
    }

    pub fn namespace(&self) -> &str {
        match self {
            Self::Alter { namespace }
            | Self::Repartition { namespace }
            | Self::Erase { namespace }
            | Self::Purge { namespace, .. }
            | Self::Sweep { namespace, .. } => namespace,
        }
    }

    /// Tasks that merge into one job have the same id.
    pub fn job_id(&self) -> String {
        match self {
            Self::Purge { namespace, partitions } => {
                derived_id("purge", namespace, &partitions.join(","))
            }
            Self::Sweep { namespace, partition, .. } => sweep_id(namespace, partition),
            _ => derived_id("task", self.namespace(), ""),
        }
    }
}

pub fn sweep_id(namespace: &str, partition: &str) -> String {
    derived_id("sweep", namespace, partition)
}

pub fn is_sweep_id(id: &str) -> bool {
    id.starts_with("sweep-")
}

fn derived_id(kind: &str, namespace: &str, partition: &str) -> String {
    format!("{kind}-{}", hex::encode(Sha256::digest(format!("{namespace}/{partition}"))))
}
