//! The requests that erase: DropTable, and a delete with purge.
//!
//! An erasure in a partition that stays is recorded as a job before it deletes a row, and schedules
//! a second sweep before it is reported.

use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::erase_partition::{erase_deleted_rows, lost_version_as_conflict, require_no_ref};
use super::finish_drops::delete_moved_partitions;
use super::jobs::{Lease, SystemTask, schedule_sweeps, sweep_due_at};
use super::namespaces::{find_partition, folder_of};
use super::tasks::{drop_whole_partitions, run_task};
use crate::auth::{Role, Scope};
use crate::catalog::{
    self, Catalog, NamespaceView, Partitioned, RemovedTable, Resolved, TableHandle, Target, Task,
    require_none_moving, require_still_v1,
};
use crate::data::{Written, require_in_no_snapshot};
use crate::dataset;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::{Kind, Snapshot};
use crate::progress::Progress;
use crate::runtime::try_map_concurrently;
use crate::sql::Filter;

/// What an erasure has to report.
pub struct Erased<T> {
    pub outcome: T,
    /// When the second sweep is due, if a partition that held erased rows stays.
    pub sweep_due_at: Option<DateTime<Utc>>,
}

async fn drop_selection(target: &Target) -> Result<Erased<RemovedTable>> {
    let Partitioned { view, selection, .. } = target.partitioned()?;
    // A key may stand in for the selector here too, but only for one partition.
    let names_one = selection.only_partition(selection.spec(&view.layout)?).is_ok();
    if selection.takes_everything() || (selection.asked().is_empty() && !names_one) {
        return Err(Error::invalid(
            "the selector is empty; name the partitions to drop, or drop the namespace with behavior Cascade",
        ));
    }
    let handles = catalog::selected_handles(&target.catalog, view, selection, None)?;
    if handles.iter().any(|handle| handle.filter.is_some()) {
        require_unreferenced(&handles).await?;
        let rows = selection.rows().to_text(&view.layout)?;
        run_task(target, Task::Erase { rows }).await?;
        let sweep_due_at = sweep_due_at(&handles)?;
        return Ok(Erased { outcome: RemovedTable::default(), sweep_due_at });
    }
    let outcome =
        match drop_whole_partitions(&target.catalog, view, selection, None).await?.as_slice() {
            [] => return Err(Error::TableNotFound(target.id.to_string())),
            [row] => RemovedTable {
                location: target.catalog.location_of(view.manifest.root(), row).ok(),
                properties: row.properties(),
            },
            _ => RemovedTable::default(),
        };
    Ok(Erased { outcome, sweep_due_at: None })
}

/// Runs a delete by `filter`, and erases all trace of deleted rows in the partitions that hold or
/// held a match. Returns the number of rows deleted.
pub async fn purge(
    target: &Target,
    filter: &Filter,
    delete: impl Future<Output = Result<Vec<Written>>>,
) -> Result<Erased<u64>> {
    let Partitioned { view, selection, .. } = target.partitioned()?;
    let mut handles = partitions_to_purge(target, filter).await?;
    let mut versions_before = Vec::new();
    for handle in &handles {
        require_no_ref(handle).await?;
        let head = handle.head().await.map_err(lost_version_as_conflict)?;
        versions_before.push(head.map(|head| head.version_id()));
    }
    require_none_moving(&view.snapshot)?;
    let catalog = &target.catalog;
    let partitions = handles.iter().map(|handle| handle.entry.id().to_owned()).collect();
    let task = SystemTask::Purge { namespace: folder_of(catalog, view), partitions };
    let lease = Lease::begin(catalog, task).await?;
    let erase = async {
        let mut deleted = 0;
        for Written { handle, counts, version, .. } in delete.await? {
            deleted += counts.deleted;
            // A match has arrived there since the search.
            if (handle.role.is_some() || selection.is_admin())
                && handles.iter().all(|known| known.location != handle.location)
            {
                handles.push(handle);
                versions_before.push(Some(version));
            }
        }
        let progress = target.request.progress.or(&lease.progress);
        progress.begin(handles.len()).await?;
        for (handle, before) in handles.iter().zip(versions_before) {
            erase_deleted_rows(handle, before).await?;
            progress.advance(1, None).await?;
        }
        finish_purge(catalog, view, &handles).await.map(|()| deleted)
    };
    let outcome = Box::pin(erase).await.map_err(lost_version_as_conflict);
    let outcome = lease.end(outcome).await?;
    Ok(Erased { outcome, sweep_due_at: sweep_due_at(&handles)? })
}

/// The partitions whose history has a match. A selector that names one partition has it purged in
/// any case, since an index can keep the words of a row that no version has any more.
async fn partitions_to_purge(target: &Target, filter: &Filter) -> Result<Vec<TableHandle>> {
    let Partitioned { view, selection, .. } = target.partitioned()?;
    let filter = &filter.bind(&view.layout.arrow_schema)?;
    // Not `target.handles`, which leaves out an older partition whose rows are only in its history.
    let reached = catalog::selected_handles(&target.catalog, view, selection, Some(filter))?;
    if !selection.is_admin() && reached.iter().any(|handle| handle.role.is_none()) {
        return Err(Error::Denied(
            "purging erases the history of a shared partition, which takes the admin role".into(),
        ));
    }
    if selection.only_partition(selection.spec(&view.layout)?).is_ok() {
        return Ok(reached);
    }
    let search = |handle: TableHandle| async move {
        let store = handle.store()?;
        let search = dataset::may_hold_rows(&store, |it| handle.masked(it), filter);
        let has_match = handle.guard(search).await?;
        Ok(has_match.then_some(handle))
    };
    Ok(try_map_concurrently(reached, search).await?.into_iter().flatten().collect())
}

/// Erases the rows that a purge deleted before it was cut short. It deletes no more of them,
/// because the job does not hold the filter.
pub async fn resume_purge(
    catalog: &Catalog,
    view: &NamespaceView,
    partitions: &[String],
) -> Result<()> {
    let mut handles = Vec::new();
    for id in partitions {
        let Some(handle) = find_partition(catalog, view, id)? else { continue };
        if let Err(error) = erase_deleted_rows(&handle, None).await {
            // The request checked the tags and branches against its selector, which is not known
            // here. All that they do not hold has been erased.
            if require_no_ref(&handle).await.as_ref() != Err(&error) || error.is_outcome_unknown() {
                return Err(error);
            }
            tracing::warn!(cause = %error, "a resumed purge left the versions that are referenced");
        }
        handles.push(handle);
    }
    finish_purge(catalog, view, &handles).await
}

async fn finish_purge(
    catalog: &Catalog,
    view: &NamespaceView,
    erased: &[TableHandle],
) -> Result<()> {
    schedule_sweeps(catalog, view, erased).await?;
    delete_moved_partitions(catalog).await
}

async fn require_unreferenced(handles: &[TableHandle]) -> Result<()> {
    for handle in handles {
        if handle.filter.is_none() {
            require_in_no_snapshot(&handle.entry)?;
        } else {
            require_no_ref(handle).await?;
        }
    }
    Ok(())
}

/// Deletes a table, or the partitions that a selector names, with all their files.
pub async fn drop_table(
    catalog: &Arc<Catalog>,
    scope: &Scope,
    id: Id,
    progress: &Progress,
) -> Result<Erased<RemovedTable>> {
    let root = match catalog::resolve_id(catalog, scope, &id, Role::Admin).await? {
        Resolved::Plain(root) => root,
        Resolved::Partitioned(mounted) => {
            let mut target =
                catalog::partitioned_target(catalog, scope, id, mounted, Role::Admin).await?;
            target.request.progress = progress.clone();
            return Box::pin(drop_selection(&target)).await;
        }
    };
    scope.require(Role::Admin, id.parent(), &id)?;
    let known = catalog::require_table(catalog, &root, &id).await?;
    let has_row = root.get(known.id()).is_some();
    let choose = move |root: &Snapshot| match root.get(known.id()) {
        Some(row) if row.kind() == Kind::Table => Ok(vec![row.clone()]),
        _ if has_row => Err(Error::TableNotFound(known.id().into())),
        _ => require_still_v1(root, &known).map(|()| vec![known.clone()]),
    };
    let rows = catalog::drop_entries(catalog, catalog.manifest(), choose, |_, _| Ok(())).await?;
    let outcome = rows.first().map(|row| catalog::describe_removed(catalog, row));
    Ok(Erased { outcome: outcome.unwrap_or_default(), sweep_due_at: None })
}
