//! Changes to a table's schema. A partition keeps its namespace's columns; its metadata is its own.

use std::collections::HashMap;

use lance_core::datatypes::Schema;

use crate::catalog::{Properties, Target};
use crate::dataset::{Commit, Revision, SchemaChange, field_at};
use crate::error::Result;
use crate::maintenance::off_runtime;

/// What a change of schema made.
pub struct Changed {
    pub commit: Commit,
    schema: Schema,
}

impl Target {
    /// Runs to its end even if the caller stops waiting.
    pub async fn change_schema(self, branch: Revision, change: SchemaChange) -> Result<Changed> {
        off_runtime(async move { self.change_schema_here(&branch, change).await }).await?
    }

    async fn change_schema_here(&self, branch: &Revision, change: SchemaChange) -> Result<Changed> {
        if self.partitioned.is_some() && (self.is_virtual() || !change.is_metadata()) {
            self.entire("columns change")?;
            if !branch.is_latest() {
                self.whole()?;
            }
            let commit = Commit { version: self.nominal_version(), transaction_id: None };
            return Ok(Changed { commit, schema: self.reshape(change).await? });
        }
        let (part, change) = (self.whole()?, &change);
        if self.partitioned.is_some() {
            let apply = |mut dataset: lance::Dataset| async move {
                change.apply(&mut dataset).await?;
                let schema = dataset.schema().clone();
                Ok((dataset, schema))
            };
            return part
                .alter(branch, apply)
                .await
                .map(|(commit, schema)| Changed { commit, schema });
        }
        part.to_change(branch).await?;
        let dataset = part.table()?.change_schema(branch, change).await?;
        Ok(Changed { commit: Commit::of(&dataset).await, schema: dataset.schema().clone() })
    }
}

impl Changed {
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
