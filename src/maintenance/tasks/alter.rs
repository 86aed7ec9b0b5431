//! The task that changes the schema of every partition of a namespace, all or nothing.
//!
//! Each partition takes the change as one commit that notes the version before. Readers step back
//! to that version until the manifest gets the new schema, and a failure restores it.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance_core::datatypes::Schema;

use crate::catalog::{
    self, AlterSchema, Catalog, NamespaceView, TableHandle, Task, is_altering, last_alter,
};
use crate::data;
use crate::dataset::{self, Operation, Proposal, Restore, Revision, SchemaOperation};
use crate::error::{Error, Result};
use crate::format::RESHAPED_KEY;
use crate::manifest::Kind;
use crate::partition::Layout;
use crate::runtime::join_all_without_cancelling;

pub async fn run_alter_task(
    catalog: &Arc<Catalog>,
    mut view: NamespaceView,
    task: AlterSchema,
) -> Result<()> {
    let next = Arc::new(Layout::read(&task.next)?);
    let mut done = HashSet::new();
    let id = task.id.clone();
    let is_mine = move |task: &Task| matches!(task, Task::AlterSchema(it) if it.id == id);
    while Task::of(&view.snapshot)?.as_ref().is_some_and(&is_mine) {
        let mut handles = catalog::all_handles(catalog, &view)?;
        handles.retain(|handle| !done.contains(handle.entry.id()));
        let changes =
            handles.iter().map(|handle| Box::pin(alter_partition(handle, &task, &next.schema)));
        let outcome = join_all_without_cancelling(changes.collect())
            .await
            .into_iter()
            .collect::<Result<()>>();
        match outcome {
            Ok(()) => done.extend(handles.iter().map(|handle| handle.entry.id().to_owned())),
            // These failures pass, so the task stays for a runner to resume.
            Err(error @ (Error::Unavailable(_) | Error::Conflict(_) | Error::Throttled(_))) => {
                return Err(error);
            }
            Err(refusal) => {
                view.manifest.commit(move |edit| Task::end(edit, &is_mine)).await?;
                let handles = catalog::all_handles(catalog, &view.refreshed().await?)?;
                join_all_without_cancelling(
                    handles.iter().map(|handle| Box::pin(roll_back_alter(handle))).collect(),
                )
                .await;
                return Err(refusal);
            }
        }
        let next = next.clone();
        let done = done.clone();
        let is_mine = is_mine.clone();
        let finish = view.manifest.commit(move |edit| {
            let is_complete = edit.all(Kind::Table).all(|row| done.contains(row.id()));
            if is_complete && Task::end(edit, &is_mine)? {
                next.record(edit)?;
            }
            Ok(())
        });
        finish.await?;
        view = view.refreshed().await?;
    }
    Ok(())
}

async fn alter_partition(handle: &TableHandle, task: &AlterSchema, schema: &Schema) -> Result<()> {
    data::ensure_first_version(handle).await?;
    roll_back_alter(handle).await?;
    let mut change = SchemaOperation::new(handle.store()?, &task.change);
    change.planned = Some(schema);
    let mut alter = AlterPartition { handle, task_id: &task.id, schema, change };
    let outcome = data::commit_any_schema(handle, &mut alter).await;
    alter.change.finish(&outcome).await;
    outcome.map(drop)
}

/// One partition's commit of a change of schema, unless it has taken that change already.
struct AlterPartition<'a> {
    handle: &'a TableHandle,
    task_id: &'a str,
    /// The namespace's schema after the change.
    schema: &'a Schema,
    change: SchemaOperation<'a>,
}

#[async_trait]
impl Operation for AlterPartition<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let is_unchanged =
            |head: &&Arc<Dataset>| last_alter(head).is_none_or(|(id, _)| id != self.task_id);
        let Some(head) = head.filter(is_unchanged) else { return Ok(None) };
        // Asked after the head was read. A slow runner must not repeat a task that another has
        // ended, and a later task's commit would take the slot.
        let now = self.handle.partition()?.0.manifest.latest().await?;
        if !is_altering(&now, self.task_id)? {
            return Ok(None);
        }
        self.handle.require_schema(head)?;
        dataset::require_merged_wal(&*self.handle.store()?, head).await?;
        let Some(mut proposal) = self.change.prepare(Some(head)).await? else { return Ok(None) };
        let conditions = &mut proposal.conditions;
        conditions.schema = Some(self.schema.clone());
        conditions.renumbers = true;
        conditions
            .notes
            .insert(RESHAPED_KEY.into(), format!("{} {}", self.task_id, head.version_id()));
        Ok(Some(proposal))
    }
}

/// Takes back a change of schema that reached this partition and was then given up.
pub async fn roll_back_alter(handle: &TableHandle) -> Result<()> {
    if handle.head().await?.is_none_or(|head| handle.require_schema(&head).is_ok()) {
        return Ok(());
    }
    data::commit_any_schema(handle, &mut RollBack(handle)).await.map(drop)
}

struct RollBack<'a>(&'a TableHandle);

#[async_trait]
impl Operation for RollBack<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let handle = self.0;
        let changed = head.filter(|head| handle.require_schema(head).is_err());
        let Some((id, before)) = changed.and_then(|head| last_alter(head)) else {
            return Ok(None);
        };
        let view = handle.partition()?.0;
        let now = view.manifest.latest().await?;
        if is_altering(&now, id)? || !view.layout.is_current(now.metadata())? {
            return Ok(None);
        }
        handle.require_schema(&*handle.written(&Revision::at(before)).await?)?;
        let schema = handle.required_schema().cloned();
        Restore { store: handle.store()?, version: before, schema }.prepare(head).await
    }
}
