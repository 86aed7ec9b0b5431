//! Changes to a table's schema. A partition keeps its namespace's columns; its metadata is its own.

use std::collections::HashMap;
use std::sync::Arc;

use lance::Dataset;

use super::Properties;
use super::jobs::off_runtime;
use super::target::Target;
use crate::error::{Error, Result};
use crate::table::{Commit, Revision, SchemaChange, field_at};

/// The version that a change of schema made.
pub struct Changed(Arc<Dataset>);

impl Target {
    /// Runs to its end even if the caller stops waiting.
    pub async fn change_schema(&self, branch: Revision, change: SchemaChange) -> Result<Changed> {
        if self.partitioned.is_some() && !change.is_metadata() {
            return Err(Error::invalid(format!(
                "{:?} lies in a partitioned namespace, whose partitions all keep its columns; \
                 create a namespace with the new schema and insert the rows there",
                self.id.to_string()
            )));
        }
        let part = self.whole()?;
        part.to_change(&branch).await?;
        let table = part.table()?;
        let work = off_runtime(async move { table.change_schema(&branch, &change).await });
        work.await?.map(Changed)
    }
}

impl Changed {
    pub fn version(&self) -> u64 {
        self.0.version_id()
    }

    pub async fn commit(&self) -> Commit {
        Commit::of(&self.0).await
    }

    pub fn schema_metadata(&self) -> Properties {
        self.0.schema().metadata.clone()
    }

    /// The metadata of these fields, by their canonical paths.
    pub fn field_metadata(&self, paths: &[String]) -> Result<HashMap<String, Properties>> {
        let schema = self.0.schema();
        let entry = |path: &String| {
            let field = field_at(schema, path)?;
            Ok((schema.field_path_minimal(field.id)?, field.metadata.clone()))
        };
        paths.iter().map(entry).collect()
    }
}
