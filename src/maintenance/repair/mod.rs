//! Repair: brings a damaged partition back into use, and says what that gives up.
//!
//! [`plan`] decides without changing anything. Each step that follows is a commit or can be
//! repeated, so a repair that is cut short is completed by the next.

mod plan;
mod report;

use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use lance::Dataset;

use self::plan::Plan;
pub use self::report::Repair;
use super::prune::{RaiseFence, condemn};
use super::tasks::{catch_up, roll_back_alter};
use crate::catalog::{self, Catalog, TableHandle, Target, Task, pinned_at, require_unchanged};
use crate::data;
use crate::dataset::{
    self, Operation, PendingCommit, Proposal, Restore, Rows, SchemaChange, StagedChange, WriteMode,
};
use crate::error::{Conflict, Error, Result};
use crate::retry::Retry;
use crate::runtime::{catch_panic, run_build};

/// Repairs the target's partitions, and returns those that needed it.
pub async fn repair(target: &Target, dry_run: bool) -> Result<Vec<Repair>> {
    target.partitioned()?;
    let mut repairs = Vec::new();
    let mut batches = target.walk_whole().await?;
    while let Some(handles) = batches.try_next().await? {
        for handle in handles {
            repairs.extend(repair_partition(&target.catalog, handle, dry_run).await);
        }
    }
    Ok(repairs)
}

/// `None` if the partition is sound. A failure is part of the report, since the steps before it may
/// have given something up.
pub async fn repair_partition(
    catalog: &Arc<Catalog>,
    handle: TableHandle,
    dry_run: bool,
) -> Option<Repair> {
    let catalog = catalog.clone();
    let partition = handle.label().name.unwrap_or_default();
    let run = run_build(async move {
        let mut report = Repair::default();
        let mut retry = Retry::contended();
        let outcome = loop {
            match catch_panic(try_repair(&catalog, &handle, dry_run, &mut report)).await {
                // A writer has got in between, and its rows must be part of the plan.
                Err(stale @ Error::Conflict(Conflict::StaleBase)) => {
                    if let Err(error) = retry.pause(stale).await {
                        break Err(error);
                    }
                }
                outcome => break outcome,
            }
        };
        Ok((report, outcome))
    });
    let (report, outcome) = run.await.unwrap_or_else(|error| (Repair::default(), Err(error)));
    if let Err(cause) = &outcome {
        tracing::warn!(%cause, "a repair failed");
    }
    let error = outcome.err().map(|error| error.public_message());
    (error.is_some() || !report.actions.is_empty()).then_some(Repair { partition, error, ..report })
}

async fn try_repair(
    catalog: &Catalog,
    handle: &TableHandle,
    dry_run: bool,
    report: &mut Repair,
) -> Result<()> {
    let handle = handle.refreshed().await?;
    handle.require_unpinned()?;
    if let Some(task @ Task::AlterSchema(_)) = Task::of(&handle.partition()?.0.snapshot)? {
        return Err(task.under_way());
    }
    let Some(plan) = Box::pin(Plan::of(catalog, &handle)).await? else { return Ok(()) };
    plan.describe(report);
    if dry_run {
        return Ok(());
    }
    let handle = Box::pin(mend_manifests(&handle, &plan)).await?;
    Box::pin(choose_version(&handle, &plan)).await?;
    Box::pin(drop_indexes_and_columns(&handle, &plan)).await?;
    Box::pin(drop_fragments(&handle, &plan)).await?;
    if plan.drops_wal {
        dataset::delete_wal(&*handle.store()?).await?;
    }
    let handle = Box::pin(catch_up(&handle.refreshed().await?)).await.map_err(|error| match error {
        Error::InvalidInput(cause) | Error::SchemaMismatch(cause) => Error::InvalidState(format!(
            "its rows cannot take a change of schema that it has missed ({cause}); change or delete \
             those rows with a Lance client at its location, and repair it again"
        )),
        other => other,
    })?;
    roll_back_alter(&handle).await?;
    Box::pin(data::merge_wal(&handle)).await?;
    Box::pin(rewrite_misplaced(&handle, &plan)).await?;
    if let Some(broken) = plan.last_broken_version {
        let handle = handle.refreshed().await?;
        let raise = RaiseFence { keep_from: Some(broken + 1), orphans_before: 0, rebuilt: None };
        condemn(&handle, raise).await?.0.delete(&*handle.store()?).await?;
    }
    if plan.is_behind && !catalog::has_missed_changes(&handle.entry) {
        return Box::pin(try_repair(catalog, &handle, dry_run, report)).await;
    }
    Ok(())
}

/// Returns the handle as it is afterwards.
async fn mend_manifests(handle: &TableHandle, plan: &Plan) -> Result<TableHandle> {
    let schema = handle.required_schema().ok_or_else(|| Error::internal("not a partition"))?;
    plan.slots.mend(schema).await?;
    // An atomic partition's published manifest may be lost altogether.
    let pin = catalog::read_version(&handle.entry);
    if let Some(newest) = plan.newest.as_ref().filter(|_| handle.is_atomic())
        && handle.head().await.is_err_and(|error| matches!(error, Error::VersionNotFound(_)))
    {
        let entry = handle.entry.clone();
        let version = newest.version_id();
        let repin = handle.partition()?.0.manifest.commit(move |edit| {
            let row = require_unchanged(edit, &entry)?.clone();
            if catalog::read_version(&row) != pin {
                return Err(Error::Conflict(Conflict::StaleBase));
            }
            let row = pinned_at(edit, row, Some(version))?;
            edit.put(row)
        });
        repin.await?;
    }
    handle.refreshed().await
}

/// Makes the version that the plan keeps the latest, or an empty one if it keeps none.
async fn choose_version(handle: &TableHandle, plan: &Plan) -> Result<()> {
    let Some(newest) = &plan.newest else { return Ok(()) };
    let store = handle.store()?;
    match &plan.kept {
        Some(kept) if kept.version_id() == newest.version_id() => Ok(()),
        Some(kept) => {
            let operation = &mut Restore { store, version: kept.version_id(), schema: None };
            data::commit_any_schema(handle, &mut IfUnchanged { planned: newest, operation })
                .await
                .map(drop)
        }
        None => {
            let layout = &handle.partition()?.0.layout;
            let mut empty = PendingCommit::new(store, handle.head().await?, WriteMode::Overwrite);
            empty.conditions.schema = Some(layout.schema.clone());
            empty.write(Rows::of(layout.arrow_schema.clone(), Vec::new())).await?;
            let mut operation = IfUnchanged { planned: newest, operation: &mut empty };
            data::commit_any_schema(handle, &mut operation).await.map(drop)
        }
    }
}

/// An operation that is refused if the head no longer has the rows that the plan was made for.
struct IfUnchanged<'a> {
    planned: &'a Dataset,
    operation: &'a mut dyn Operation,
}

#[async_trait]
impl Operation for IfUnchanged<'_> {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        if head.is_none_or(|head| !dataset::has_same_fragments(self.planned, head)) {
            return Err(Error::Conflict(Conflict::StaleBase));
        }
        self.operation.prepare(head).await
    }
}

async fn latest(handle: &TableHandle) -> Result<Arc<Dataset>> {
    handle.refreshed().await?.head().await?.ok_or_else(catalog::dropped)
}

async fn drop_indexes_and_columns(handle: &TableHandle, plan: &Plan) -> Result<()> {
    for name in &plan.broken_indexes {
        let drop = |mut dataset| async move { dataset::drop_index(&mut dataset, name).await };
        commit_staged(handle, drop).await?;
    }
    if !plan.extra_columns.is_empty() {
        let change = &SchemaChange::Drop(plan.extra_columns.iter().map(|it| quoted(it)).collect());
        commit_staged(handle, |mut dataset| async move { change.apply(&mut dataset).await })
            .await?;
    }
    Ok(())
}

fn quoted(column: &str) -> String {
    lance_core::datatypes::format_field_path(&[column])
}

/// Commits a change of Lance's to a partition that may not have its namespace's schema yet.
async fn commit_staged<F>(handle: &TableHandle, change: impl FnOnce(Dataset) -> F) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let mut staged = StagedChange::new(handle.store()?, latest(handle).await?, None);
    let outcome = match staged.stage(change).await {
        Ok(()) => data::commit_any_schema(handle, &mut staged).await,
        Err(error) => Err(error),
    };
    staged.finish(&outcome).await;
    outcome.map(drop)
}

async fn drop_fragments(handle: &TableHandle, plan: &Plan) -> Result<()> {
    if plan.broken_fragments.is_empty() {
        return Ok(());
    }
    let head = latest(handle).await?;
    let is_broken = |file: &lance_table::format::DataFile| {
        plan.broken_fragments.iter().flat_map(|it| &it.files).any(|it| it.path == file.path)
    };
    let broken = head.fragments().iter().filter(|it| it.files.iter().any(is_broken));
    let ids: Vec<_> = broken.map(|fragment| fragment.id).collect();
    let mut pending = PendingCommit::new(handle.store()?, Some(head), WriteMode::Append);
    pending.is_delete = true;
    pending.remove_fragments(ids);
    data::commit_any_schema(handle, &mut pending).await.map(drop)
}

/// Gives mislabelled rows the partition's keys, and deletes those that belong in another.
async fn rewrite_misplaced(handle: &TableHandle, plan: &Plan) -> Result<()> {
    if plan.misplaced.fragments.is_empty() {
        return Ok(());
    }
    let handle = handle.refreshed().await?;
    let main = dataset::Revision::default();
    let mut pending = data::begin_write(&handle, &main, WriteMode::Append).await?;
    let rows = handle.masked(pending.base().cloned().ok_or_else(catalog::dropped)?);
    let found = super::misplaced::find_misplaced(&rows, rows.dataset.fragments()).await?;
    let placed = rows.without_misplaced_rows();
    let staged = Box::pin(dataset::stage_rewrite(&placed, &mut pending, found.fragments)).await;
    data::commit_rewrite(&handle, pending, staged).await
}
