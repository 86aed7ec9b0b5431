//! The partitions that this replica has written lately, which maintenance looks at first.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;

use super::handle::TableHandle;
use crate::storage::Location;

/// Further partitions wait for the next round of maintenance.
const MAX_PARTITIONS: usize = 4096;

#[derive(Default)]
pub struct WrittenPartitions {
    /// The partitions written since they were last looked at, and since when.
    partitions: Mutex<HashMap<Location, (TableHandle, Instant)>>,
}

impl WrittenPartitions {
    /// Empties the set. Each partition comes with the time of its first write.
    pub fn drain(&self) -> Vec<(TableHandle, Instant)> {
        self.partitions.lock().drain().map(|(_, written)| written).collect()
    }

    pub fn note(&self, handle: &TableHandle) {
        let mut partitions = self.partitions.lock();
        if handle.partition_of.is_some() && partitions.len() < MAX_PARTITIONS {
            partitions
                .entry(handle.location.clone())
                .or_insert_with(|| (handle.clone(), Instant::now()));
        }
    }
}
