//! The datasets that this replica has written lately, which upkeep looks at first.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;

use super::handle::TableHandle;
use crate::storage::Location;

/// Further datasets wait for their next write, or for the walk.
const MAX_DATASETS: usize = 65_536;

#[derive(Default)]
pub struct WrittenDatasets {
    /// The datasets written since they were last looked at, and since when.
    datasets: Mutex<HashMap<Location, (TableHandle, Instant)>>,
}

impl WrittenDatasets {
    /// Empties the set. Each dataset comes with the time of its first write.
    pub fn drain(&self) -> Vec<(TableHandle, Instant)> {
        self.datasets.lock().drain().map(|(_, written)| written).collect()
    }

    pub fn note(&self, handle: &TableHandle) {
        let mut datasets = self.datasets.lock();
        if datasets.len() < MAX_DATASETS {
            datasets
                .entry(handle.location.clone())
                .or_insert_with(|| (handle.clone(), Instant::now()));
        }
    }
}
