//! A hash index of a merge's source rows by their key columns.

use std::collections::{HashMap, HashSet};

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::scalar::ScalarValue;

use crate::dataset::masked::column;
use crate::error::{Error, Result};

/// A key column with more distinct values than this is scanned, and not looked up with `IN`.
const MAX_LOOKUP_VALUES: usize = 1024;

pub struct KeyIndex {
    columns: Vec<String>,
    encoder: RowConverter,
    /// The offsets of the rows that have each key.
    offsets: HashMap<Box<[u8]>, Vec<u64>>,
    /// A predicate that every row with one of the keys passes, for scans and pruning.
    pub lookup: Option<Expr>,
}

impl KeyIndex {
    pub fn new(rows: &RecordBatch, columns: &[String], nulls_match: bool) -> Result<Self> {
        let keys = key_columns(rows, columns)?;
        let fields = keys.iter().map(|key| SortField::new(key.data_type().clone()));
        let encoder = RowConverter::new(fields.collect()).map_err(unusable_key)?;
        let nulls: Vec<_> = keys.iter().filter_map(Array::logical_nulls).collect();
        let mut offsets: HashMap<Box<[u8]>, Vec<u64>> = HashMap::new();
        for (offset, key) in encoder.convert_columns(&keys)?.iter().enumerate() {
            if nulls_match || nulls.iter().all(|nulls| nulls.is_valid(offset)) {
                offsets.entry(key.data().into()).or_default().push(offset as u64);
            }
        }
        let lookups = columns.iter().filter_map(|name| lookup(rows, name, nulls_match));
        Ok(Self { lookup: lookups.reduce(Expr::and), columns: columns.to_vec(), encoder, offsets })
    }

    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.columns.iter().any(|column| column == name)
    }

    /// For each row of `target`, the offsets of the source rows that have its key.
    pub fn matches(&self, target: &RecordBatch) -> Result<Vec<&[u64]>> {
        let keys = self.encoder.convert_columns(&key_columns(target, &self.columns)?);
        let keys = keys.map_err(unusable_key)?;
        let offsets = keys.iter().map(|key| self.offsets.get(key.data()));
        Ok(offsets.map(|found| found.map(Vec::as_slice).unwrap_or_default()).collect())
    }

    /// The offsets of the source rows, grouped by key.
    pub fn groups(&self) -> impl Iterator<Item = &Vec<u64>> {
        self.offsets.values()
    }
}

fn unusable_key(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("rows cannot be matched on these columns: {cause}"))
}

/// `name IN (its values in rows)`, if those are few and SQL compares them as the index does.
fn lookup(rows: &RecordBatch, name: &str, nulls_match: bool) -> Option<Expr> {
    let values = rows.column_by_name(name)?;
    if values.data_type().is_nested() || (nulls_match && values.logical_null_count() > 0) {
        return None;
    }
    let mut distinct = HashSet::new();
    for row in 0..values.len() {
        let value = ScalarValue::try_from_array(values, row).ok()?;
        if !value.is_null() && distinct.insert(value) && distinct.len() > MAX_LOOKUP_VALUES {
            return None;
        }
    }
    (!distinct.is_empty())
        .then(|| ident(name).in_list(distinct.into_iter().map(lit).collect(), false))
}

/// The key columns, with dictionaries decoded.
fn key_columns(rows: &RecordBatch, names: &[String]) -> Result<Vec<ArrayRef>> {
    let decoded = |name: &String| {
        let values = column(rows, name)?;
        match values.data_type() {
            DataType::Dictionary(_, plain) => Ok(cast(values, plain)?),
            _ => Ok(values.clone()),
        }
    };
    names.iter().map(decoded).collect()
}
