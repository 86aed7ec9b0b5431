//! One partition's commit of a change of its namespace's schema.

use std::sync::Arc;

use async_trait::async_trait;
use lance::Dataset;
use lance_core::datatypes::{Field, Schema};

use super::atomic::commit_any_schema;
use crate::catalog::{Catalog, TableHandle, last_alter};
use crate::dataset::{self, Operation, Proposal, SchemaChange, SchemaOperation};
use crate::error::{Error, Result};
use crate::format::{HAD_FIELD_KEY, OWN_COLUMNS_KEY, RESHAPED_KEY};
use crate::manifest::Snapshot;

/// Whether the partition is still to take a change, given the namespace's manifest and its own head.
type IsDue<'a> = &'a (dyn Fn(&Snapshot, &Dataset) -> Result<bool> + Sync);

/// Gives a partition the late columns of its namespace, if it lacks any.
pub async fn add_late_columns(handle: &TableHandle) -> Result<()> {
    let Some(layout) = handle.layout().filter(|layout| layout.settings.late_columns > 0) else {
        return Ok(());
    };
    let store = handle.store()?;
    if store.last_known().is_some_and(|it| handle.require_schema(&it).is_ok()) {
        return Ok(());
    }
    let head = handle.head().await?.filter(|head| !dataset::is_sealed(head.manifest()));
    let Some(head) = head else { return Ok(()) };
    let count = handle.missing_late_columns(&head);
    // A change that is under way or was given up is settled first.
    if count == 0 || handle.before_alter(&head).await?.is_some() {
        return Ok(());
    }
    let before = &layout.schema_without_last(count);
    let id = &uuid::Uuid::new_v4().simple().to_string();
    let change = &SchemaChange::nulls_between(before, &layout.schema)?;
    let alteration = AlterPartition { handle, id, change, before, after: &layout.schema };
    let is_due = |now: &Snapshot, head: &Dataset| {
        Ok(handle.missing_late_columns(head) == count && layout.is_current(now.metadata())?)
    };
    Box::pin(alteration.commit(&is_due)).await
}

/// The same for a client that is about to open the partition itself. That does not fail for it: the
/// client may have come to look at damage.
pub async fn prepare_for_client(catalog: &Catalog, handle: &TableHandle) {
    if !catalog.read_only
        && let Err(cause) = Box::pin(add_late_columns(handle)).await
    {
        tracing::warn!(%cause, "a partition is handed out without the namespace's newest columns");
    }
}

pub struct AlterPartition<'a> {
    pub handle: &'a TableHandle,
    /// The id of the task that makes the change.
    pub id: &'a str,
    pub change: &'a SchemaChange,
    /// The namespace's schema before the change, and after it.
    pub before: &'a Schema,
    pub after: &'a Schema,
}

impl AlterPartition<'_> {
    /// Commits nothing if the partition has taken the change already, or it is no longer due.
    pub async fn commit(&self, is_due: IsDue<'_>) -> Result<()> {
        let mut staged = SchemaOperation::new(self.handle.store()?, self.change);
        staged.planned = Some(self.after);
        let mut operation = AlterOperation { alteration: self, is_due, staged };
        let outcome = commit_any_schema(self.handle, &mut operation).await;
        operation.staged.finish(&outcome).await;
        outcome.map(drop)
    }

    /// The columns that a direct writer has added to `head`, which go through the change with it.
    fn own_columns(&self, head: &Dataset) -> Result<Vec<String>> {
        let fault = |fault| self.handle.named(Error::InvalidState(fault));
        let own = dataset::extra_columns(head.schema(), self.before).ok_or_else(|| {
            let difference = dataset::difference(head.schema(), self.before).unwrap_or_default();
            fault(format!("it was written with a schema of its own: {difference}"))
        })?;
        match self.after.fields.iter().find(|field| own.contains(&field.name)) {
            Some(taken) => Err(fault(format!("it has a column {:?} of its own", taken.name))),
            None => Ok(own),
        }
    }

    /// The schema after the change, followed by the `own` columns under ids that are free.
    fn outcome(&self, head: &Dataset, own: &[String]) -> Schema {
        fn renumber(field: &mut Field, parent: i32, last_id: &mut i32) {
            *last_id = last_id.saturating_add(1);
            field.id = *last_id;
            field.parent_id = parent;
            for child in &mut field.children {
                renumber(child, field.id, last_id);
            }
        }
        let mut last_id =
            head.manifest().max_field_id().max(self.after.max_field_id().unwrap_or(0));
        let mut schema = self.after.clone();
        for field in head.schema().fields.iter().filter(|field| own.contains(&field.name)) {
            let mut field = field.clone();
            renumber(&mut field, -1, &mut last_id);
            schema.fields.push(field);
        }
        schema
    }
}

struct AlterOperation<'a> {
    alteration: &'a AlterPartition<'a>,
    is_due: IsDue<'a>,
    staged: SchemaOperation<'a>,
}

#[async_trait]
impl Operation for AlterOperation<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let AlterPartition { handle, id, .. } = *self.alteration;
        let is_unchanged = |head: &&Arc<Dataset>| last_alter(head).is_none_or(|(it, _)| it != id);
        let Some(head) = head.filter(is_unchanged) else { return Ok(None) };
        // Asked after the head was read. A slow runner must not repeat a change that another has
        // finished, and a later change's commit would take the slot.
        if !(self.is_due)(&*handle.partition()?.0.manifest.latest().await?, head)? {
            return Ok(None);
        }
        let own = self.alteration.own_columns(head)?;
        dataset::require_merged_wal(&*handle.store()?, head).await?;
        let Some(mut proposal) = self.staged.prepare(Some(head)).await? else { return Ok(None) };
        let conditions = &mut proposal.conditions;
        conditions.schema = Some(self.alteration.outcome(head, &own));
        conditions.renumbers = true;
        conditions.notes.insert(RESHAPED_KEY.into(), format!("{id} {}", head.version_id()));
        if handle.layout().is_some_and(|layout| layout.settings.late_columns > 0) {
            let had = self.alteration.before.max_field_id().unwrap_or(-1);
            conditions.notes.insert(HAD_FIELD_KEY.into(), had.to_string());
        }
        if !own.is_empty() || head.config().contains_key(OWN_COLUMNS_KEY) {
            conditions.notes.insert(OWN_COLUMNS_KEY.into(), serde_json::json!(own).to_string());
        }
        Ok(Some(proposal))
    }
}
