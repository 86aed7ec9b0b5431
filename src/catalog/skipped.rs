//! The damaged partitions that one request has passed over, which its reply names.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, PartitionLabel, Result};

/// Clones share one set.
#[derive(Clone, Default)]
pub struct Skipped(Arc<Mutex<BTreeMap<String, Option<String>>>>);

impl Skipped {
    /// Returns whether the partition was not in the set yet.
    pub fn insert(&self, partition: &PartitionLabel) -> bool {
        self.0.lock().insert(partition.id.clone(), partition.name.clone()).is_none()
    }

    pub fn contains(&self, entry_id: &str) -> bool {
        self.0.lock().contains_key(entry_id)
    }

    /// Notes the partition if `outcome` says that it is damaged, and then gives `None`.
    pub fn pass_over<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(Error::Damaged(damage)) => {
                self.insert(&damage.partition);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// One item for each partition, in order: its name, if the caller may know it.
    pub fn names(&self) -> Vec<Option<String>> {
        let mut names: Vec<_> = self.0.lock().values().cloned().collect();
        names.sort();
        names
    }
}
