//! Decides how the rows of an older spec's partition move to the newest spec.
//!
//! A row never changes its owner by moving, and is never read from both its old and new partition.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::and;
use datafusion::logical_expr::Expr;
use datafusion::scalar::ScalarValue;

use super::layout::Layout;
use super::route::groups;
use super::selection::RowFilter;
use super::selector::Selector;
use crate::dataset::RowMask;
use crate::error::{Error, Result};

/// The partition that rows are moved out of.
#[derive(Clone)]
pub struct Origin {
    layout: Arc<Layout>,
    selector: Selector,
}

impl Origin {
    pub fn new(layout: Arc<Layout>, spec: u32, values: &[ScalarValue]) -> Result<Self> {
        Ok(Self { selector: Selector::of_values(layout.spec(spec)?, values).of_columns(), layout })
    }

    /// Refuses rows that do not match this partition's values, as can happen with a key such as
    /// `bucket`.
    pub fn require_own(&self, batch: &RecordBatch) -> Result<()> {
        if self.selector.matches(batch)?.has_false() {
            return Err(Error::InvalidState(
                "a direct write left rows in it that its values do not cover; delete those first"
                    .into(),
            ));
        }
        Ok(())
    }

    /// A mask for the rows that match `filter` and have not moved yet. `taken` holds the values of
    /// the new partitions that already have their rows.
    pub fn rest(self, taken: HashSet<Vec<ScalarValue>>, filter: Option<RowFilter>) -> impl RowMask {
        UnmovedRows { origin: self, taken, filter }
    }
}

struct UnmovedRows {
    origin: Origin,
    taken: HashSet<Vec<ScalarValue>>,
    filter: Option<RowFilter>,
}

impl RowMask for UnmovedRows {
    fn columns(&self) -> Vec<&str> {
        let tested = self.filter.iter().flat_map(RowMask::columns);
        self.origin.layout.newest.columns().chain(tested).collect()
    }

    fn pushdown(&self) -> Option<Expr> {
        self.filter.as_ref()?.pushdown()
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        let mut moved = groups(&self.origin.layout.newest, batch)?;
        moved.retain(|(values, _)| self.taken.contains(values));
        let moved: HashSet<u64> = moved.into_iter().flat_map(|(_, rows)| rows).collect();
        let stays = (0..batch.num_rows() as u64).map(|row| Some(!moved.contains(&row))).collect();
        match &self.filter {
            Some(filter) => Ok(and(&stays, &filter.evaluate(batch)?)?),
            None => Ok(stays),
        }
    }
}
