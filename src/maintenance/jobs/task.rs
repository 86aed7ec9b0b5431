//! The kinds of work that a job can stand for, as they are stored.

use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::auth::{Role, Scope};
use crate::error::Result;
use crate::id::SelectorText;
use crate::progress::Progress;

pub const WALK_ID: &str = "walk";

/// The work of a job that a key asked for.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "operation")]
pub enum KeyTask {
    Backfill(BackfillTask),
    Refresh(RefreshTask),
    Request(DeferredRequest),
}

/// A request whose caller did not wait for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeferredRequest {
    /// Its operation, such as `OptimizeTable`.
    pub name: String,
    /// What it is sent as when its turn comes.
    pub uri: String,
    pub body: String,
    /// What it was authorized for.
    pub id: Vec<String>,
    pub selector: SelectorText,
    pub role: Role,
    pub reached: Reached,
}

/// What an id led to when its request was made.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reached {
    /// The URI of its partitioned namespace.
    pub namespace: Option<String>,
    /// The URI of its one dataset, and that dataset's spec.
    pub dataset: Option<(String, Option<u32>)>,
}

/// Runs a request for a caller, and gives the figures of its reply. A higher layer supplies it.
pub type Replay = Arc<
    dyn Fn(DeferredRequest, Scope, Progress) -> BoxFuture<'static, Result<Map<String, Value>>>
        + Send
        + Sync,
>;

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
    /// Compacts and indexes a partition or, with no namespace, the plain table that has this id.
    Upkeep {
        namespace: Option<String>,
        table: String,
    },
    /// Looks at every dataset that is maintained. The job stays, and is due once in each interval.
    Walk(Lap),
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Lap {
    pub interval: Duration,
    pub retention: Duration,
    /// When the lap before this one began, if that had the same settings.
    pub last_began: Option<DateTime<Utc>>,
}

impl SystemTask {
    pub fn operation(&self) -> &'static str {
        match self {
            Self::Alter { .. } => "Alter",
            Self::Repartition { .. } => "Repartition",
            Self::Erase { .. } => "Erase",
            Self::Purge { .. } => "Purge",
            Self::Sweep { .. } => "Sweep",
            Self::Upkeep { .. } => "Upkeep",
            Self::Walk(_) => "Walk",
        }
    }

    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::Alter { namespace }
            | Self::Repartition { namespace }
            | Self::Erase { namespace }
            | Self::Purge { namespace, .. }
            | Self::Sweep { namespace, .. } => Some(namespace),
            Self::Upkeep { namespace, .. } => namespace.as_deref(),
            Self::Walk(_) => None,
        }
    }

    /// The id of the manifest entry of the one dataset that the task is about.
    pub fn table(&self) -> Option<&str> {
        match self {
            Self::Sweep { partition: table, .. } | Self::Upkeep { table, .. } => Some(table),
            Self::Purge { partitions, .. } if partitions.len() == 1 => {
                partitions.first().map(String::as_str)
            }
            _ => None,
        }
    }

    /// Tasks that merge into one job have the same id.
    pub fn job_id(&self) -> String {
        match self {
            Self::Purge { namespace, partitions } => {
                derived_id("purge", namespace, &partitions.join(","))
            }
            Self::Sweep { namespace, partition, .. } => sweep_id(namespace, partition),
            Self::Upkeep { namespace, table } => {
                derived_id("upkeep", &format!("{namespace:?}"), table)
            }
            Self::Walk(_) => WALK_ID.into(),
            _ => derived_id("task", self.namespace().unwrap_or_default(), ""),
        }
    }
}

pub fn sweep_id(namespace: &str, partition: &str) -> String {
    derived_id("sweep", namespace, partition)
}

fn derived_id(kind: &str, namespace: &str, partition: &str) -> String {
    format!("{kind}-{}", hex::encode(Sha256::digest(format!("{namespace}/{partition}"))))
}
