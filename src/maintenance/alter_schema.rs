//! The request that changes a schema: one commit for a table, and a task for a partitioned
//! namespace.

use lance_core::datatypes::Schema;

use super::tasks::run_task;
use crate::catalog::{self, AlterSchema, Target, Task};
use crate::data::{self, AlteredSchema};
use crate::dataset::{CommitInfo, Revision, SchemaChange};
use crate::error::{Error, Result};
use crate::partition::Layout;
use crate::runtime::spawn_on_own_thread;

/// Changes the schema of a table or of a whole namespace, even if the caller stops waiting.
pub async fn alter_schema(
    target: Target,
    branch: Revision,
    change: SchemaChange,
) -> Result<AlteredSchema> {
    let alter = async move {
        if target.partitioned.is_none() || (!target.is_virtual() && change.is_metadata()) {
            return data::alter_table_schema(target.single_handle()?, &branch, &change).await;
        }
        target.whole_namespace("columns change")?;
        if !branch.is_latest() {
            target.single_handle()?;
        }
        let commit = CommitInfo { version: target.nominal_version(), transaction_id: None };
        Ok(AlteredSchema { commit, schema: alter_namespace_schema(&target, change).await? })
    };
    spawn_on_own_thread(alter).await?
}

/// Returns the new schema.
async fn alter_namespace_schema(target: &Target, change: SchemaChange) -> Result<Schema> {
    let view = &target.whole_namespace("columns change")?.view;
    let schema = change.outcome(&view.layout.schema, view.layout.last_field_id()).await?;
    let next = view.layout.with_altered_schema(&change, schema.clone())?.to_metadata()?;
    let expected = Layout::read(&next)?;
    let id = uuid::Uuid::new_v4().simple().to_string();
    run_task(&target.catalog, view, Task::AlterSchema(AlterSchema { id, change, next })).await?;
    let now = view.refreshed().await?;
    if !expected.is_current(now.snapshot.metadata())? {
        return Err(Error::conflict(
            "another replica ended this change; describe the table, and try again",
        ));
    }
    for handle in catalog::all_handles(&target.catalog, &now)? {
        if catalog::has_missed_changes(&handle.entry) {
            target.request.skipped.insert(&handle.label());
        }
    }
    Ok(schema)
}
