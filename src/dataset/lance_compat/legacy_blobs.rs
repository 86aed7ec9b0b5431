//! Lance's default file version refuses a column that has the older blob marker.
//!
//! A dataset with such a column is therefore created in the last file version that takes it.

use arrow::datatypes::Schema;
use lance_core::datatypes::{Field, Schema as StoredSchema};
use lance_file::version::LanceFileVersion;

/// The file version for a new dataset of this schema, unless the default will do.
pub fn file_version_for(schema: &Schema) -> Option<LanceFileVersion> {
    let is_legacy_blob = |field: &Field| field.is_blob() && !field.is_blob_v2();
    let stored = StoredSchema::try_from(schema).ok()?;
    stored.fields_pre_order().any(is_legacy_blob).then_some(LanceFileVersion::V2_1)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::RecordBatchIterator;
    use arrow::datatypes::{DataType, Field};

    use super::*;

    #[tokio::test]
    async fn lance_still_refuses_the_older_marker_by_default() {
        let marker = [(lance_arrow::BLOB_META_KEY.to_owned(), "true".to_owned())];
        let blob = Field::new("file", DataType::LargeBinary, true).with_metadata(marker.into());
        let schema = Arc::new(Schema::new(vec![blob]));
        let no_rows = RecordBatchIterator::new([], schema.clone());
        assert!(Box::pin(lance::Dataset::write(no_rows, "memory://", None)).await.is_err());
        assert_eq!(file_version_for(&schema), Some(LanceFileVersion::V2_1));
    }
}
