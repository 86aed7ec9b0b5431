//! Changes to a table's schema. A partition keeps its namespace's columns; its metadata is its own.

use std::collections::HashMap;

use lance_core::datatypes::Schema;

use super::commit::{commit_with_lance, open_for_lance};
use crate::catalog::{Properties, TableHandle};
use crate::dataset::{self, CommitInfo, Revision, SchemaChange, field_at};
use crate::error::Result;

/// What a change of schema made.
pub struct AlteredSchema {
    pub commit: CommitInfo,
    pub schema: Schema,
}

impl AlteredSchema {
    pub fn schema_metadata(&self) -> Properties {
        self.schema.metadata.clone()
    }

    /// The metadata of these fields, by their canonical paths.
    pub fn field_metadata(&self, paths: &[String]) -> Result<HashMap<String, Properties>> {
        let schema = &self.schema;
        let entry = |path: &String| {
            let field = field_at(schema, path)?;
            Ok((schema.field_path_minimal(field.id)?, field.metadata.clone()))
        };
        paths.iter().map(entry).collect()
    }
}

/// Changes the schema of a plain table, or the metadata of one partition.
pub async fn alter_table_schema(
    handle: &TableHandle,
    branch: &Revision,
    change: &SchemaChange,
) -> Result<AlteredSchema> {
    if handle.partition_of.is_some() {
        let apply = |mut dataset: lance::Dataset| async move {
            change.apply(&mut dataset).await?;
            let schema = dataset.schema().clone();
            Ok((dataset, schema))
        };
        let (commit, schema) = commit_with_lance(handle, branch, apply).await?;
        return Ok(AlteredSchema { commit, schema });
    }
    open_for_lance(handle, branch).await?;
    let dataset = dataset::change_schema(&*handle.store()?, branch, change).await?;
    Ok(AlteredSchema { commit: CommitInfo::of(&dataset).await, schema: dataset.schema().clone() })
}
