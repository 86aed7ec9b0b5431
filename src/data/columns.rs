//! Changing the schema of one dataset. `maintenance/` changes that of a whole namespace.

use std::collections::HashMap;

use lance_core::datatypes::Schema;

use super::commit::{commit, open_for_change};
use crate::catalog::{Properties, TableHandle};
use crate::dataset::{CommitInfo, Revision, SchemaChange, SchemaOperation, field_at};
use crate::error::{Conflict, Error, Result};

/// The commit of a change of schema, and the schema after it.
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
    let base = open_for_change(handle, branch).await?;
    let mut operation = SchemaOperation::new(handle.store()?, change);
    let outcome = match operation.stage_early(base.clone()).await {
        // These leave nothing staged, and the committer then has it staged on the head.
        Ok(()) | Err(Error::MissingFile | Error::Conflict(Conflict::StaleBase)) => {
            commit(handle, branch, &mut operation).await
        }
        Err(error) => Err(error),
    };
    operation.finish(&outcome).await;
    let version = outcome?.unwrap_or(base);
    Ok(AlteredSchema { commit: CommitInfo::of(&version).await, schema: version.schema().clone() })
}
