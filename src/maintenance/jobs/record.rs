//! The job record, and the row of the jobs' manifest that holds it.
//!
//! A key's job is the row `open$<id>` until it ends, and `ended$<id>` from then on. Its id starts
//! with its creation time, so both kinds of row list oldest first. A system job is the row
//! `system$<id>`, which is removed when the work is done. Older releases read only the first two
//! prefixes, so they neither take nor fail a system job.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::task::{KeyTask, SystemTask};
use crate::auth::{Grant, Scope};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry, Kind, Snapshot};
use crate::storage::Location;

pub const ID_PREFIX: &str = "job-";
const MAX_ENDED: usize = 10_000;
/// An error can quote a value of any length.
const MAX_ERROR_CHARS: usize = 2048;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Queued,
    Running,
    Succeeded,
    Failed,
    Canceled,
}

impl Status {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Queued | Self::Running)
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

/// What a key's job is to do, and with which of the key's grants. Only its runner reads this.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub task: KeyTask,
    pub grants: Vec<Grant>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub operation: String,
    /// The id of the key that asked for it. A system job has neither a key nor a table.
    pub key: String,
    pub table: Vec<String>,
    /// Tells the table from a later one of the same name. For a system job, its namespace's folder.
    pub location: String,
    pub status: Status,
    /// Counts the starts. The runner that holds the lease is the one that made the last.
    pub attempts: u32,
    pub leased_until: Option<DateTime<Utc>>,
    /// Identifies the attempt that holds a system job's lease. `attempts` cannot, because a later
    /// job may have the same id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    /// When a system job is due, or its back-off is over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<DateTime<Utc>>,
    /// A commit to the table is under way, so it is too late to promise that there will be none.
    pub committing: bool,
    pub created_at: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    /// Figures of what has been committed.
    pub progress: BTreeMap<String, u64>,
    /// The spec's code, and the message.
    pub error: Option<(i32, String)>,
    /// What callers have set through AlterTransaction.
    pub properties: HashMap<String, String>,
}

pub fn now() -> DateTime<Utc> {
    Utc::now().trunc_subsecs(3)
}

impl Job {
    pub fn new(scope: &Scope, table: Vec<String>, location: &Location, task: &KeyTask) -> Self {
        let random = hex::encode(rand::random::<[u8; 10]>());
        let operation = match task {
            KeyTask::Backfill(_) => "Backfill",
            KeyTask::Refresh(_) => "Refresh",
        };
        let id = format!("{ID_PREFIX}{:012x}{random}", now().timestamp_millis());
        let job = Self::queued(id, operation, location.path().to_string());
        Self { key: scope.key().id.clone(), table, ..job }
    }

    pub fn system(task: &SystemTask) -> Self {
        Self::queued(task.job_id(), task.operation(), task.namespace().into())
    }

    fn queued(id: String, operation: &str, location: String) -> Self {
        Self {
            id,
            operation: operation.into(),
            key: String::new(),
            table: Vec::new(),
            location,
            status: Status::Queued,
            attempts: 0,
            leased_until: None,
            holder: None,
            not_before: None,
            committing: false,
            created_at: now(),
            ended_at: None,
            progress: BTreeMap::new(),
            error: None,
            properties: HashMap::new(),
        }
    }

    pub fn find(records: &Snapshot, id: &str) -> Result<Option<Self>> {
        let row = records.get(&open_id(id));
        let row = row.or_else(|| records.get(&ended_id(id)));
        row.map(|row| read(row, "job")).transpose()
    }

    /// The keys' jobs that wait or run, oldest first. One that cannot be read holds up no other.
    pub fn open(records: &Snapshot) -> Vec<Self> {
        let rows = records.children("open", Kind::Namespace, None);
        rows.filter_map(|row| read(row, "job").ok()).collect()
    }

    pub fn open_system(records: &Snapshot) -> impl Iterator<Item = Self> {
        records.children("system", Kind::Namespace, None).filter_map(|row| read(row, "job").ok())
    }

    /// The [`Order`] of a key's job, or the [`SystemTask`] of a system job.
    pub fn order<T: DeserializeOwned>(&self, records: &Snapshot) -> Result<T> {
        let row = records.get(&open_id(&self.id));
        let row = row.ok_or_else(|| Error::TransactionNotFound(self.id.clone()))?;
        read(row, "order")
    }

    pub fn is_leased(&self) -> bool {
        self.leased_until.is_some_and(|end| end > now())
    }

    /// The earliest time at which a runner may take the job.
    pub fn ready_at(&self) -> DateTime<Utc> {
        self.leased_until.max(self.not_before).unwrap_or(DateTime::UNIX_EPOCH)
    }

    /// Gives up a system job's lease, and has the job wait until `time`.
    pub fn requeue(&mut self, time: DateTime<Utc>) {
        self.status = Status::Queued;
        self.leased_until = None;
        self.holder = None;
        self.not_before = Some(time);
    }

    pub fn end(&mut self, status: Status) {
        self.status = status;
        self.ended_at = Some(now());
        self.leased_until = None;
        self.committing = false;
    }

    pub fn fail(&mut self, error: &Error) {
        let message = match error {
            Error::Internal(_) => {
                "internal error; the server's log has the cause under this job's id".into()
            }
            other => other.public_message().chars().take(MAX_ERROR_CHARS).collect(),
        };
        self.error = Some((error.code_and_status().0, message));
        self.end(Status::Failed);
    }

    /// Stores the job with its order, in place of any that has its id.
    pub fn add(&self, records: &mut Edit, order: &impl Serialize) -> Result<()> {
        self.put(records, Some(json(order)?))
    }

    pub fn save(&self, records: &mut Edit) -> Result<()> {
        let old = records.remove(&open_id(&self.id));
        self.put(records, old.and_then(|row| row.property("order")))
    }

    pub fn remove(records: &mut Edit, id: &str) {
        records.remove(&open_id(id));
    }

    fn put(&self, records: &mut Edit, order: Option<String>) -> Result<()> {
        let mut properties = HashMap::from([("job".to_owned(), json(self)?)]);
        let id = if self.status.is_open() {
            properties.extend(order.map(|order| ("order".to_owned(), order)));
            open_id(&self.id)
        } else {
            ended_id(&self.id)
        };
        records.put(Entry::namespace(&id).with_properties(&properties))
    }
}

/// The rows of ended jobs that are too old or too many.
pub fn expired(records: &Snapshot, retention: Duration) -> Vec<String> {
    let ended = || records.children("ended", Kind::Namespace, None);
    let excess = ended().count().saturating_sub(MAX_ENDED);
    let is_old = |row: &Entry| {
        let end = read::<Job>(row, "job").ok().and_then(|job| job.ended_at);
        end.is_none_or(|end| end + retention <= now())
    };
    ended()
        .enumerate()
        .take_while(|(position, row)| *position < excess || is_old(row))
        .map(|(_, row)| row.id().to_owned())
        .collect()
}

fn open_id(id: &str) -> String {
    if id.starts_with(ID_PREFIX) { format!("open${id}") } else { format!("system${id}") }
}

fn ended_id(id: &str) -> String {
    format!("ended${id}")
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Error::internal)
}

fn read<T: DeserializeOwned>(row: &Entry, property: &str) -> Result<T> {
    serde_json::from_str(&row.property(property).unwrap_or_default())
        .map_err(|cause| Error::internal(format!("job {} is damaged: {cause}", row.name())))
}
