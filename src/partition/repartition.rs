//! Where the rows of an older spec's partition go in the newest.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{and, cast};
use datafusion::logical_expr::Expr;
use datafusion::scalar::ScalarValue;

use super::layout::Layout;
use super::route::groups;
use super::selection::RowFilter;
use super::selector::Selector;
use crate::dataset::RowMask;
use crate::error::{Error, Result};

/// A partition that is being moved. The manifest's values say whose its rows are, whatever a
/// direct writer put into them.
#[derive(Clone)]
pub struct Origin {
    layout: Arc<Layout>,
    own: Selector,
}

impl Origin {
    pub fn new(layout: Arc<Layout>, spec: u32, values: &[ScalarValue]) -> Result<Self> {
        Ok(Self { own: Selector::of_values(layout.spec(spec)?, values).of_columns(), layout })
    }

    /// The rows with the key columns that the partition fixes set to its values.
    fn claimed(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let (schema, mut columns, rows) = batch.clone().into_parts();
        for (field, column) in schema.fields().iter().zip(&mut columns) {
            if let Some(value) = self.own.cell(field.name()) {
                *column = cast(&value.to_array_of_size(rows)?, field.data_type())?;
            }
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }

    /// The rows as they are to be written. Fails if one would leave its owner.
    pub fn rows(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let batch = self.claimed(batch)?;
        if self.own.matches(&batch)?.has_false() {
            return Err(Error::InvalidState(
                "a direct write left rows in it that its values do not cover; delete those first"
                    .into(),
            ));
        }
        Ok(batch)
    }

    /// The rows that pass `filter` and belong to none of the partitions that have `taken` theirs.
    pub fn rest(self, taken: HashSet<Vec<ScalarValue>>, filter: Option<RowFilter>) -> impl RowMask {
        Rest { origin: self, taken, filter }
    }
}

struct Rest {
    origin: Origin,
    taken: HashSet<Vec<ScalarValue>>,
    filter: Option<RowFilter>,
}

impl RowMask for Rest {
    fn columns(&self) -> Vec<&str> {
        let tested = self.filter.iter().flat_map(RowMask::columns);
        self.origin.layout.newest.columns().chain(tested).collect()
    }

    fn pushdown(&self) -> Option<Expr> {
        self.filter.as_ref()?.pushdown()
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<BooleanArray> {
        let mut moved = groups(&self.origin.layout.newest, &self.origin.claimed(batch)?)?;
        moved.retain(|(values, _)| self.taken.contains(values));
        let moved: HashSet<u64> = moved.into_iter().flat_map(|(_, rows)| rows).collect();
        let stays = (0..batch.num_rows() as u64).map(|row| Some(!moved.contains(&row))).collect();
        match &self.filter {
            Some(filter) => Ok(and(&stays, &filter.evaluate(batch)?)?),
            None => Ok(stays),
        }
    }
}
