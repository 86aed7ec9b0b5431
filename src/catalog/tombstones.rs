//! The record of folders that await deletion, kept in a manifest under `_pennon/`.
//!
//! A folder is recorded before its table's row is removed, so a crash in between leaves a record to
//! discard or to finish, and never files that nothing knows of. The record outlasts the credentials
//! vended for the folder: until then the name is not used again, and then it is swept once more.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use sha2::{Digest, Sha256};

use super::folder_names::is_drawn_at_random;
use crate::error::Result;
use crate::format::TOMBSTONES_DIR;
use crate::manifest::{Entry, Manifest, ManifestOptions, Snapshot};
use crate::storage::Storage;

/// The time that a drop, or a write that was under way during it, is given to finish.
pub const GRACE: Duration = Duration::from_secs(20);

/// How long a client can go on using what DescribeTable gave it.
#[derive(Debug, Clone, Copy)]
pub enum CredentialLife {
    /// Nothing is vended.
    None,
    /// Until this long after, but never on a folder that holds no table.
    WhileTableLives(Duration),
    /// Until this long after, come what may.
    Fixed(Duration),
}

pub struct Tombstones {
    records: Manifest,
    credentials: CredentialLife,
}

/// One folder, by its location as the root manifest would store it.
#[derive(Debug, Clone)]
pub struct Tombstone {
    pub location: String,
    /// Whether the files have been deleted once already.
    pub emptied: bool,
    record: Entry,
}

impl Tombstone {
    fn read(record: &Entry) -> Self {
        Self {
            location: record.location().unwrap_or_default().to_owned(),
            emptied: is_emptied(record),
            record: record.clone(),
        }
    }

    /// Whether the folder can come to hold a table again, as one with a random name cannot.
    pub fn may_be_reused(&self) -> bool {
        !is_drawn_at_random(&self.location)
    }
}

fn record_id(location: &str) -> String {
    hex::encode(Sha256::digest(location).iter().take(16).copied().collect::<Vec<_>>())
}

fn record(location: &str, emptied: bool, due_in: Duration) -> Entry {
    let due = Utc::now()
        .timestamp_micros()
        .saturating_add(due_in.as_micros().try_into().unwrap_or(i64::MAX));
    let properties = [("due", due.to_string()), ("emptied", emptied.to_string())];
    let properties = HashMap::from(properties.map(|(key, value)| (key.to_owned(), value)));
    // Each drop has a record of its own, so that one that fails cannot discard that of another.
    // The `-` sorts it before an emptied record of the same folder, for lookups by location.
    let id =
        if emptied { record_id(location) } else { format!("-{}", uuid::Uuid::new_v4().simple()) };
    Entry::table(&id, location).with_properties(&properties)
}

fn is_emptied(record: &Entry) -> bool {
    record.property("emptied").is_some_and(|emptied| emptied == "true")
}

impl Tombstones {
    pub fn new(
        storage: &Storage,
        options: &ManifestOptions,
        credentials: CredentialLife,
    ) -> Result<Self> {
        let records = Manifest::new(storage.state(TOMBSTONES_DIR), options.clone())?;
        Ok(Self { records, credentials })
    }

    /// The records, as table rows at the locations that they hold back.
    pub async fn pending(&self) -> Result<Arc<Snapshot>> {
        self.records.latest().await
    }

    pub async fn is_being_emptied(&self, location: &str) -> Result<bool> {
        let pending = self.records.snapshot().await?;
        Ok(pending.table_at(location).is_some_and(|record| !is_emptied(record)))
    }

    pub async fn still_holds(&self, tombstone: &Tombstone) -> Result<bool> {
        Ok(self.pending().await?.get(tombstone.record.id()) == Some(&tombstone.record))
    }

    pub async fn add(&self, locations: impl Iterator<Item = String>) -> Result<Vec<Tombstone>> {
        let records: Vec<_> = locations.map(|location| record(&location, false, GRACE)).collect();
        self.apply(
            records.iter().map(|record| (record.id().into(), Some(record.clone()))).collect(),
        )
        .await?;
        Ok(records.iter().map(Tombstone::read).collect())
    }

    /// Notes that folders are empty, and keeps their records for as long as that may change.
    pub async fn mark_emptied(&self, tombstones: Vec<Tombstone>) -> Result<()> {
        let hold = |location: &str| match self.credentials {
            CredentialLife::None | CredentialLife::WhileTableLives(_)
                if is_drawn_at_random(location) =>
            {
                Some(GRACE)
            }
            CredentialLife::None => None,
            CredentialLife::WhileTableLives(life) | CredentialLife::Fixed(life) => {
                Some(life + GRACE)
            }
        };
        let next = |tombstone: &Tombstone| {
            let emptied =
                hold(&tombstone.location).map(|hold| record(&tombstone.location, true, hold));
            (tombstone.record.id().to_owned(), emptied)
        };
        self.apply(tombstones.iter().map(next).collect()).await
    }

    /// Removes records, but not one that a later drop of the same folder has replaced.
    pub async fn discard(&self, tombstones: Vec<Tombstone>) -> Result<()> {
        if tombstones.is_empty() {
            return Ok(());
        }
        let commit = self.records.commit(move |edit| {
            for Tombstone { record, .. } in &tombstones {
                if edit.get(record.id()) == Some(record) {
                    edit.remove(record.id());
                }
            }
            Ok(())
        });
        commit.await
    }

    async fn apply(&self, changes: Vec<(String, Option<Entry>)>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let commit = self.records.commit(move |edit| {
            for (id, record) in &changes {
                edit.remove(id);
                record.clone().map(|record| edit.put(record)).transpose()?;
            }
            Ok(())
        });
        commit.await
    }

    pub async fn unemptied(&self) -> Result<Vec<Tombstone>> {
        let pending = self.pending().await?;
        let fresh = pending.descendants("", None).take_while(|record| !is_emptied(record));
        Ok(fresh.map(Tombstone::read).collect())
    }

    pub async fn due(&self) -> Result<Vec<Tombstone>> {
        let (pending, now) = (self.pending().await?, Utc::now().timestamp_micros());
        let due = move || {
            let is_due = |record: &&Entry| {
                record
                    .property("due")
                    .and_then(|due| due.parse::<i64>().ok())
                    .is_none_or(|due| due <= now)
            };
            pending.descendants("", None).filter(is_due).map(Tombstone::read).collect()
        };
        Ok(tokio::task::spawn_blocking(due).await?)
    }
}
