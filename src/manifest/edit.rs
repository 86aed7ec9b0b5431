//! The mutable view that a change works on: the latest snapshot plus its batch's earlier changes.
//!
//! A change that fails or panics is undone, and does not affect the rest of its batch.

use std::collections::HashMap;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::datatypes::DataType;

use super::entry::Entry;
use super::header::Header;
use super::snapshot::Snapshot;
use crate::error::{Error, Result};

/// A snapshot that can be changed. It shows its own changes at once.
pub struct Edit {
    snapshot: Snapshot,
    /// Every step so far. Undoing these is cheaper than keeping a snapshot for each change.
    steps: Vec<Step>,
    purges: bool,
}

enum Step {
    Inserted(Entry),
    Deleted(Entry),
}

/// The net effect of a batch.
pub(super) struct Changes {
    pub snapshot: Snapshot,
    /// Stored rows that are gone or replaced.
    pub removed: Vec<Entry>,
    pub added: Vec<Entry>,
    pub purges: bool,
}

impl Deref for Edit {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}

impl Edit {
    pub(super) fn new(snapshot: Snapshot) -> Self {
        Self { snapshot, steps: Vec::new(), purges: false }
    }

    /// Inserts the row, or replaces the one with its id.
    pub fn put(&mut self, entry: Entry) -> Result<()> {
        self.header.check(&entry)?;
        if let Some(old) = self.get_same_id(&entry).cloned() {
            self.delete(old);
        }
        self.snapshot.insert(&entry);
        self.steps.push(Step::Inserted(entry));
        Ok(())
    }

    pub fn remove(&mut self, id: &str) -> Option<Entry> {
        let old = self.get(id)?.clone();
        self.delete(old.clone());
        Some(old)
    }

    fn delete(&mut self, entry: Entry) {
        self.snapshot.delete(&entry);
        self.steps.push(Step::Deleted(entry));
    }

    /// Sets a key of the table metadata. The feature flags and format version cannot be set.
    pub fn set_metadata(&mut self, key: &str, value: &str) {
        self.change_header(|header| header.set_metadata(key, value));
    }

    pub fn remove_metadata(&mut self, key: &str) {
        self.change_header(|header| header.metadata.remove(key));
    }

    /// Has every file that still holds a removed row rewritten, so that the row is gone from storage
    /// once older versions are pruned.
    pub fn purge(&mut self) {
        self.purges = true;
    }

    /// Adds a nullable column, unless it is there with this type. No row is rewritten.
    pub fn add_column(&mut self, name: &str, data_type: DataType) -> Result<()> {
        self.change_header(|header| header.add_column(name, data_type))
    }

    /// Makes stock writers, which would drop added columns, refuse this manifest.
    pub fn exclude_stock_writers(&mut self) {
        self.change_header(Header::exclude_stock_writers);
    }

    /// Makes releases that do not know this format refuse the manifest.
    pub fn require_format(&mut self, format: u64) {
        self.change_header(|header| header.format = header.format.max(format));
    }

    fn change_header<T>(&mut self, change: impl FnOnce(&mut Header) -> T) -> T {
        let mut header = Header::clone(&self.header);
        let outcome = change(&mut header);
        self.snapshot.set_header(Arc::new(header));
        outcome
    }

    /// Runs one change of a batch. If it fails or panics, it leaves nothing behind.
    pub(super) fn apply_isolated<T>(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let steps = self.steps.len();
        let header = self.header.clone();
        let outcome = catch_unwind(AssertUnwindSafe(|| change(self)))
            .unwrap_or_else(|_| Err(Error::internal("a change to the catalog panicked")));
        if outcome.is_err() {
            for step in self.steps.drain(steps..).rev() {
                match step {
                    Step::Inserted(entry) => self.snapshot.delete(&entry),
                    Step::Deleted(entry) => self.snapshot.insert(&entry),
                }
            }
            self.snapshot.set_header(header);
        }
        outcome
    }

    pub(super) fn finish(self) -> Changes {
        // For each id, the row before the first step and after the last.
        let mut net: HashMap<&str, (Option<&Entry>, Option<&Entry>)> = HashMap::new();
        for step in &self.steps {
            match step {
                Step::Inserted(new) => net.entry(new.id()).or_default().1 = Some(new),
                Step::Deleted(old) => net.entry(old.id()).or_insert((Some(old), None)).1 = None,
            }
        }
        let mut removed = Vec::new();
        let mut added = Vec::new();
        for (before, after) in net.into_values().filter(|(before, after)| before != after) {
            removed.extend(before.cloned());
            added.extend(after.cloned());
        }
        Changes { snapshot: self.snapshot, removed, added, purges: self.purges }
    }
}
