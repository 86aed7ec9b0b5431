//! Keys: what a partition field computes from columns, and what a selector fixes.

use std::sync::Arc;

use arrow::array::{ArrayRef, NullArray, RecordBatch};
use arrow::compute::{cast, cast_with_options};
use arrow::datatypes::DataType;
use datafusion::scalar::ScalarValue;
use lance_core::datatypes::Field;

use super::transform::{Transform, plain_type};
use crate::dataset::STRICT;
use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub sources: Arc<[Source]>,
    pub transform: Transform,
    pub result_type: DataType,
}

/// A top-level column. One that was dropped has no name, and reads as null.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Source {
    pub id: i32,
    pub name: Option<String>,
    pub data_type: DataType,
}

impl Source {
    pub(super) fn of(column: &Field) -> Self {
        let data_type = plain_type(&column.data_type()).clone();
        Self { id: column.id, name: Some(column.name.clone()), data_type }
    }

    pub(super) fn dropped(id: i32) -> Self {
        Self { id, name: None, data_type: DataType::Null }
    }
}

impl Key {
    pub(super) fn new(sources: Vec<Source>, transform: Transform) -> Result<Self> {
        let inputs: Vec<_> = sources.iter().map(|source| &source.data_type).collect();
        let result_type = transform.result_type(&inputs).ok_or_else(|| {
            let show = |source: &Source| {
                format!("{:?} ({})", source.name.as_deref().unwrap_or("?"), source.data_type)
            };
            Error::invalid(format!(
                "{} does not take the columns [{}], or gives no value that a selector can name; \
                 choose another transform or column",
                transform.name(),
                sources.iter().map(show).collect::<Vec<_>>().join(", ")
            ))
        })?;
        Ok(Self { sources: sources.into(), transform, result_type })
    }

    /// The key that is a column's own value.
    pub(super) fn of_column(column: &Field) -> Self {
        let source = Source::of(column);
        let result_type = source.data_type.clone();
        Self { sources: [source].into(), transform: Transform::Identity, result_type }
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().filter_map(|source| source.name.as_deref())
    }

    /// The column whose own value this is.
    pub(super) fn plain_column(&self) -> Option<&str> {
        self.columns().next().filter(|_| self.transform == Transform::Identity)
    }

    /// Whether two keys compute the same, though one may have been made for a narrower type.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.sources == other.sources && self.transform == other.transform
    }

    pub(super) fn evaluate(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let column = |source: &Source| match &source.name {
            Some(name) => {
                Ok(cast(batch.column(batch.schema_ref().index_of(name)?), &source.data_type)?)
            }
            None => Ok(Arc::new(NullArray::new(batch.num_rows())) as ArrayRef),
        };
        self.apply(&self.sources.iter().map(column).collect::<Result<Vec<_>>>()?)
    }

    /// The key's value where its columns have the values that `cell` gives, if that is known.
    pub(super) fn value_where<'a>(
        &self,
        cell: impl Fn(&str) -> Option<&'a ScalarValue>,
    ) -> Option<ScalarValue> {
        let column = |source: &Source| {
            let value = source.name.as_deref().map_or(Some(&ScalarValue::Null), &cell)?;
            cast_with_options(&value.to_array().ok()?, &source.data_type, &STRICT).ok()
        };
        // A dropped column is null from then on, but a partition keeps the value that it had.
        self.columns().next()?;
        let columns = self.sources.iter().map(column).collect::<Option<Vec<_>>>()?;
        ScalarValue::try_from_array(&self.apply(&columns).ok()?, 0).ok()
    }

    fn apply(&self, columns: &[ArrayRef]) -> Result<ArrayRef> {
        cast_with_options(&self.transform.apply(columns)?, &self.result_type, &STRICT).map_err(
            |_| {
                Error::invalid(format!(
                    "a row's partition value does not fit {}, the type of its partition field",
                    self.result_type
                ))
            },
        )
    }
}
