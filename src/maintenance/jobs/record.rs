//! A job as it is stored: the row `open$<id>` until it ends, and `ended$<id>` from then on.
//!
//! Ids sort by the time of their making, so both kinds of row list oldest first.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::task::Task;
use crate::auth::{Grant, Scope};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry, Kind, Snapshot};
use crate::storage::Location;

pub const ID_PREFIX: &str = "job-";
const MAX_ENDED: usize = 10_000;
/// An error can quote a value of any length.
const LONGEST_ERROR: usize = 2048;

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

/// What a job is to do, and with which of its key's grants. Only whoever runs it reads this.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub task: Task,
    pub grants: Vec<Grant>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub operation: String,
    /// The id of the key that asked for it.
    pub key: String,
    pub table: Vec<String>,
    /// Tells the table from a later one of the same name.
    pub location: String,
    pub status: Status,
    /// Counts the starts. The runner that holds the lease is the one that made the last.
    pub attempts: u32,
    pub leased_until: Option<DateTime<Utc>>,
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
    pub fn new(scope: &Scope, table: Vec<String>, location: &Location, task: &Task) -> Self {
        let (created_at, random) = (now(), hex::encode(rand::random::<[u8; 10]>()));
        let operation = match task {
            Task::Backfill(_) => "Backfill",
            Task::Refresh(_) => "Refresh",
        };
        Self {
            id: format!("{ID_PREFIX}{:012x}{random}", created_at.timestamp_millis()),
            operation: operation.into(),
            key: scope.key().id.clone(),
            table,
            location: location.path().to_string(),
            status: Status::Queued,
            attempts: 0,
            leased_until: None,
            committing: false,
            created_at,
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

    /// The jobs that wait or run, oldest first. One that cannot be read holds up no other.
    pub fn open(records: &Snapshot) -> Vec<Self> {
        let rows = records.children("open", Kind::Namespace, None);
        rows.filter_map(|row| read(row, "job").ok()).collect()
    }

    pub fn order(&self, records: &Snapshot) -> Result<Order> {
        let row = records.get(&open_id(&self.id));
        let row = row.ok_or_else(|| Error::TransactionNotFound(self.id.clone()))?;
        read(row, "order")
    }

    pub fn is_leased(&self) -> bool {
        self.leased_until.is_some_and(|end| end > now())
    }

    pub fn end(&mut self, status: Status) {
        (self.status, self.ended_at) = (status, Some(now()));
        (self.leased_until, self.committing) = (None, false);
    }

    pub fn fail(&mut self, error: &Error) {
        let message = match error {
            Error::Internal(_) => {
                "internal error; the server's log has the cause under this job's id".into()
            }
            other => other.public_message().chars().take(LONGEST_ERROR).collect(),
        };
        self.error = Some((error.code_and_status().0, message));
        self.end(Status::Failed);
    }

    pub fn add(&self, records: &mut Edit, order: &Order) -> Result<()> {
        self.put(records, Some(json(order)?))
    }

    pub fn save(&self, records: &mut Edit) -> Result<()> {
        let old = records.remove(&open_id(&self.id));
        self.put(records, old.and_then(|row| row.property("order")))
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
    format!("open${id}")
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
