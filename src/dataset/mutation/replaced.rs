//! Tracks the rows that an update or a merge replaces, while their new versions stream to storage.
//!
//! No row is replaced twice. In a table with stable row ids, its new version gets its id.

use std::sync::Arc;

use arrow::array::RecordBatch;
use lance_core::ROW_ID;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use crate::dataset::masked::{addresses, u64_column};
use crate::dataset::pending::PendingCommit;
use crate::dataset::rows::Rows;
use crate::error::{Error, Result};

#[derive(Clone)]
pub struct ReplacedRows {
    has_stable_row_ids: bool,
    addresses: Arc<Mutex<RoaringTreemap>>,
    /// The stable ids of the rows that the current write replaces, in order.
    row_ids: Arc<Mutex<Vec<u64>>>,
}

impl ReplacedRows {
    pub fn new(pending: &PendingCommit) -> Self {
        Self {
            has_stable_row_ids: pending
                .base()
                .is_some_and(|it| it.manifest().uses_stable_row_ids()),
            addresses: Arc::default(),
            row_ids: Arc::default(),
        }
    }

    /// Records scanned rows, whose new versions must come next in the stream that is being written.
    pub fn record(&self, old: &RecordBatch) -> Result<()> {
        let mut replaced = self.addresses.lock();
        if !addresses(old)?.iter().all(|address| replaced.insert(*address)) {
            return Err(Error::invalid(
                "several of the rows sent match one row of the table; send each key once",
            ));
        }
        if self.has_stable_row_ids {
            self.row_ids.lock().extend(u64_column(old, ROW_ID)?);
        }
        Ok(())
    }

    /// Writes the new versions of rows. Rows that replace none must come last.
    pub async fn write(&self, pending: &mut PendingCommit, rows: Rows) -> Result<()> {
        pending.write_updated(rows, || std::mem::take(&mut *self.row_ids.lock())).await
    }

    pub fn into_addresses(self) -> RoaringTreemap {
        std::mem::take(&mut *self.addresses.lock())
    }
}
