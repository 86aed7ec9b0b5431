//! Null columns that a dataset is yet to get: reading it as if it had them, and adding them.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchIterator, new_null_array};
use arrow::datatypes::Schema as ArrowSchema;
use lance::Dataset;
use lance::dataset::NewColumnTransform;
use lance_core::datatypes::Schema;
use lance_file::version::ConcreteFileVersion;
use lance_table::format::pb;
use prost::Message;

use super::lance_compat::{found, pinned_handler};
use super::store::DatasetStore;
use crate::cache::CacheKey;
use crate::error::{Error, Result};

const BATCH_ROWS: usize = 1024;
/// A decoded manifest takes about this many times its stored size.
const MANIFEST_GROWTH: usize = 8;

/// The columns of `schema` that follow its first `known`.
pub(super) fn added_columns(known: usize, schema: &Schema) -> ArrowSchema {
    ArrowSchema::new(
        ArrowSchema::from(schema).fields.iter().skip(known).cloned().collect::<Vec<_>>(),
    )
}

/// The same version with the last `count` columns of `schema`, to be read and never committed on.
/// Lance gives nulls for a column that no data file has.
pub async fn with_late_columns(
    store: &DatasetStore,
    dataset: &Dataset,
    schema: &Schema,
    count: usize,
) -> Result<Arc<Dataset>> {
    let late = schema.fields.iter().skip(schema.fields.len().saturating_sub(count));
    let load = async || {
        let mut manifest = dataset.manifest().clone();
        let last_id = manifest.max_field_id();
        if late.clone().all(|field| field.id > last_id) {
            manifest.schema.fields.extend(late.clone().cloned());
        } else {
            // A direct writer has used those ids, and its files must not be read under them.
            let known = schema.fields.len().saturating_sub(count);
            let columns = added_columns(known, schema);
            let columns: Vec<_> = columns.fields.iter().map(|it| it.as_ref().clone()).collect();
            manifest.schema.extend(&columns)?;
            manifest.schema.try_set_field_id(Some(last_id))?;
        }
        let encoded = pb::Manifest::from(&manifest).encode_to_vec();
        let handler = pinned_handler(Some(dataset.manifest_location().clone()), None);
        let builder = store.access.builder_at(&store.uri_of(None)).with_commit_handler(handler);
        let loaded = found(builder.with_serialized_manifest(&encoded)?.load().await)?;
        Ok((loaded.ok_or(Error::MissingFile)?, encoded.len() * MANIFEST_GROWTH))
    };
    let ids: Vec<_> = late.clone().map(|field| field.id).collect();
    let name = format!("{} {} {ids:?}", dataset.version_id(), dataset.manifest().timestamp_nanos);
    let key = CacheKey { kind: "late_columns", dataset: dataset.uri().into(), name };
    store.access.cache.get_or_load(key, load).await
}

/// Adds no file, except in the legacy file format, where every column needs one.
pub(super) async fn nulls(dataset: &Dataset, columns: ArrowSchema) -> Result<NewColumnTransform> {
    let columns = Arc::new(columns);
    if dataset.manifest().data_storage_format.version != ConcreteFileVersion::V1 {
        return Ok(NewColumnTransform::AllNulls(columns));
    }
    let rows = dataset.count_rows(None).await?;
    let schema = columns.clone();
    let batches = (0..rows).step_by(BATCH_ROWS).map(move |start| {
        let length = BATCH_ROWS.min(rows - start);
        let values = schema.fields().iter().map(|it| new_null_array(it.data_type(), length));
        RecordBatch::try_new(schema.clone(), values.collect())
    });
    Ok(NewColumnTransform::Reader(Box::new(RecordBatchIterator::new(batches, columns))))
}
