//! What a partition's values in the manifest say about its rows, whatever its files hold.

use lance_core::datatypes::Schema;

use super::selection::{RowFilter, Selection};
use super::spec::Field;
use super::tree::Partition;
use crate::dataset::Constants;

impl Partition<'_> {
    /// The values of the identity-partitioned columns, for a version with this schema. An old
    /// version may lack one of them, or have another column under its id if it was adopted.
    pub fn constants(&self, schema: &Schema) -> Constants {
        let constant = |(field, value): (&Field, &datafusion::scalar::ScalarValue)| {
            let name = field.key.identity_column()?;
            let column =
                schema.field_by_id(field.key.sources.first()?.id).filter(|it| it.name == name)?;
            let value = value.cast_to(&column.data_type()).ok()?;
            (column.nullable || !value.is_null()).then(|| (column.name.clone(), value))
        };
        self.spec.fields.iter().zip(&self.values).filter_map(constant).collect()
    }

    /// The rows that have this partition's values for the keys that are computed from columns.
    pub fn placement(&self) -> Option<RowFilter> {
        Selection::of(self).rows().clone().of_columns().of_transforms()
    }
}
