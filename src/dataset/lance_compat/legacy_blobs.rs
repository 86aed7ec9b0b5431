//! Lance's default file version turns a column that has the older blob marker into another type.
//!
//! A partition would then lack its namespace's schema. So a dataset with such a column is created in
//! the last file version that keeps it.

use arrow::datatypes::{DataType, Schema};
use lance_core::datatypes::{Field, Schema as StoredSchema};
use lance_file::version::LanceFileVersion;

use crate::error::{Error, Result};

fn is_legacy_blob(field: &Field) -> bool {
    field.is_blob() && !field.is_blob_v2()
}

/// The file version for a new dataset of this schema, unless the default will do.
pub fn file_version_for(schema: &Schema) -> Option<LanceFileVersion> {
    let stored = StoredSchema::try_from(schema).ok()?;
    stored.fields_pre_order().any(is_legacy_blob).then_some(LanceFileVersion::V2_1)
}

/// Refuses a schema that has the older marker beside a type which needs a newer file version.
pub fn require_one_file_version(schema: &StoredSchema) -> Result<()> {
    let is_newer = |it: &&Field| it.is_blob_v2() || matches!(it.data_type(), DataType::Map(..));
    let older = schema.fields_pre_order().find(|it| is_legacy_blob(it));
    let Some((older, newer)) = older.zip(schema.fields_pre_order().find(is_newer)) else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "Lance cannot store column {:?} beside {:?}, which has the older blob marker; declare that \
         one with lance.blob_field",
        newer.name, older.name
    )))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{LargeBinaryArray, RecordBatch, RecordBatchIterator};
    use arrow::datatypes::Field;

    use super::*;

    #[tokio::test]
    async fn lance_still_replaces_the_older_marker_by_default() {
        let marker = [(lance_arrow::BLOB_META_KEY.to_owned(), "true".to_owned())];
        let blob = Field::new("file", DataType::LargeBinary, true).with_metadata(marker.into());
        let schema = Arc::new(Schema::new(vec![blob]));
        let values = Arc::new(LargeBinaryArray::from_iter_values([b"one"]));
        let batch = RecordBatch::try_new(schema.clone(), vec![values]);
        let rows = RecordBatchIterator::new([batch], schema.clone());
        let written = Box::pin(lance::Dataset::write(rows, "memory://", None)).await.unwrap();
        assert!(written.schema().field("file").unwrap().is_blob_v2());
        assert_eq!(file_version_for(&schema), Some(LanceFileVersion::V2_1));
    }
}
