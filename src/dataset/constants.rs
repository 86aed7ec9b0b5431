//! [`Constants`]: the columns whose value the catalog fixes for a whole partition.
//!
//! Reads take these from the catalog and not from the files. So a row that a direct writer stored
//! with a null key, or with a neighbour's, still belongs to the partition that holds it.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, lit};
use datafusion::scalar::ScalarValue;

use crate::error::Result;

/// Each column's name, and its value in the column's type.
#[derive(Clone, Default)]
pub struct Constants(Arc<[(String, ScalarValue)]>);

impl FromIterator<(String, ScalarValue)> for Constants {
    fn from_iter<I: IntoIterator<Item = (String, ScalarValue)>>(columns: I) -> Self {
        Self(columns.into_iter().collect())
    }
}

impl Constants {
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    pub fn get(&self, column: &str) -> Option<&ScalarValue> {
        self.0.iter().find(|(name, _)| name == column).map(|(_, value)| value)
    }

    pub fn are_named_in(&self, expr: &Expr) -> bool {
        expr.column_refs().iter().any(|column| self.get(&column.name).is_some())
    }

    /// `expr` with a literal in place of each of these columns.
    pub fn substitute(&self, expr: &Expr) -> Result<Expr> {
        let replaced = expr.clone().transform_up(|expr| {
            let Expr::Column(column) = &expr else { return Ok(Transformed::no(expr)) };
            let literal = self.get(&column.name).cloned().map(lit);
            Ok(literal.map_or(Transformed::no(expr), Transformed::yes))
        });
        Ok(replaced?.data)
    }

    /// Overwrites these columns in a batch that has them under their own names.
    pub fn overwrite(&self, batch: RecordBatch) -> Result<RecordBatch> {
        if self.columns().all(|name| batch.column_by_name(name).is_none()) {
            return Ok(batch);
        }
        let (schema, mut columns, rows) = batch.into_parts();
        for (field, column) in schema.fields().iter().zip(&mut columns) {
            if let Some(value) = self.get(field.name()) {
                *column = cast(&value.to_array_of_size(rows)?, field.data_type())?;
            }
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }

    /// The constants among a projection's outputs, each of which is a name and its SQL.
    pub fn renamed<'a>(&self, outputs: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let constant = |(name, sql): (&str, &str)| {
            Some((name.to_owned(), self.get(sql.trim().trim_matches('`'))?.clone()))
        };
        outputs.filter_map(constant).collect()
    }
}
