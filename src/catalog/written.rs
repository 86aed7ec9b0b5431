//! The partitions that this replica has written lately, which maintenance looks at first.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;

use super::handle::TableHandle;
use crate::storage::Location;

const MAX_NOTED: usize = 4096;

#[derive(Default)]
pub struct WrittenPartitions {
    /// The partitions written since they were last looked at, and since when.
    noted: Mutex<HashMap<Location, (TableHandle, Instant)>>,
}

impl WrittenPartitions {
    /// Empties the set. Each partition comes with the time of its first write.
    pub fn drain(&self) -> Vec<(TableHandle, Instant)> {
        self.noted.lock().drain().map(|(_, noted)| noted).collect()
    }

    pub fn note(&self, handle: &TableHandle) {
        let mut noted = self.noted.lock();
        if handle.partition_of.is_some() && noted.len() < MAX_NOTED {
            noted
                .entry(handle.location.clone())
                .or_insert_with(|| (handle.clone(), Instant::now()));
        }
    }
}
