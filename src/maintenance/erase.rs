//! DropTable on a selector: the rows go from storage, with their history, in every spec.

use std::sync::Arc;

use super::alter_schema::roll_back_alter;
use super::gc::delete_moved_partitions;
use super::tasks::run_task;
use crate::auth::{Role, Scope};
use crate::catalog::{
    self, Catalog, NamespaceView, Partitioned, RemovedTable, Resolved, TableHandle, Target, Task,
    require_none_moving, require_still_v1,
};
use crate::data::{self, Change, FanoutWriter, held_by, require_in_no_snapshot};
use crate::dataset::{self, Revision};
use crate::error::{Conflict, Error, Result};
use crate::id::Id;
use crate::manifest::{Entry, Kind, Snapshot};
use crate::partition::{FilterText, Selection};
use crate::runtime::run_build;
use crate::sql::Filter;

pub async fn drop_selection(target: &Target) -> Result<RemovedTable> {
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
        return run_task(&target.catalog, view, Task::Forget { rows })
            .await
            .map(|_| RemovedTable::default());
    }
    match drop_whole_partitions(&target.catalog, view, selection).await?.as_slice() {
        [] => Err(Error::TableNotFound(target.id.to_string())),
        [row] => Ok(RemovedTable {
            location: target.catalog.location_of(view.manifest.root(), row).ok(),
            properties: row.properties(),
        }),
        _ => Ok(RemovedTable::default()),
    }
}

/// Runs a delete by `filter`, and erases all trace of deleted rows where that filter can reach.
pub async fn purge<T>(
    target: &Target,
    filter: &Filter,
    delete: impl Future<Output = Result<T>>,
) -> Result<T> {
    let Partitioned { view, selection, .. } = target.partitioned()?;
    // Not `self.parts`, which leaves out an older partition whose rows are only in its history.
    let handles = catalog::selected_handles(
        &target.catalog,
        view,
        selection,
        Some(&filter.bind(&view.layout.arrow_schema)?),
    )?;
    for handle in &handles {
        if handle.role.is_none() && !selection.is_admin() {
            return Err(Error::Denied(
                "purging erases the history of a shared partition, which takes the admin role"
                    .into(),
            ));
        }
        if let Some(reference) = dataset::ref_holding(&*handle.store()?, handle.mask()).await? {
            return Err(held_by(&describe_ref(&handle, reference)));
        }
    }
    require_none_moving(&view.snapshot)?;
    let outcome = delete.await?;
    for handle in handles {
        erase_deleted_rows(&handle).await?;
    }
    delete_moved_partitions(&target.catalog).await.map(|()| outcome)
}

async fn require_unreferenced(handles: &[TableHandle]) -> Result<()> {
    for handle in handles {
        if handle.filter.is_none() {
            require_in_no_snapshot(&handle.entry)?;
        } else if let Some(reference) =
            dataset::ref_holding(&*handle.store()?, handle.mask()).await?
        {
            return Err(held_by(&describe_ref(&handle, reference)));
        }
    }
    Ok(())
}

pub async fn run_erase_task(
    catalog: &Arc<Catalog>,
    view: NamespaceView,
    rows: FilterText,
) -> Result<()> {
    let selection = Selection::from_text(&view.layout, &rows, &catalog.limits)?;
    let mut shared = catalog::selected_handles(catalog, &view, &selection, None)?;
    shared.retain(|handle| handle.filter.is_some());
    let erase = async {
        drop_whole_partitions(catalog, &view, &selection).await?;
        for handle in &shared {
            roll_back_alter(&handle).await?;
            data::merge_wal(&handle).await?;
        }
        let rest = catalog::system_target(catalog, view.refreshed().await?, selection.clone());
        FanoutWriter::new(&rest, &Change::Delete(None))?.write(None).await?;
        for handle in &shared {
            erase_deleted_rows(&handle).await?;
        }
        Ok(())
    };
    let outcome: Result<()> = erase.await;
    if outcome.as_ref().is_err_and(|it| {
        it.is_outcome_unknown() || matches!(it, Error::Conflict(_) | Error::Throttled(_))
    }) {
        return outcome;
    }
    let is_mine = move |task: &Task| matches!(task, Task::Forget { rows: own } if *own == rows);
    view.manifest.commit(move |edit| Task::end(edit, &is_mine)).await?;
    outcome
}

/// Removes the partitions all of whose rows are selected.
async fn drop_whole_partitions(
    catalog: &Arc<Catalog>,
    view: &NamespaceView,
    selection: &Selection,
) -> Result<Vec<Entry>> {
    let (layout, selection) = (view.layout.clone(), selection.clone());
    let choose = move |now: &Snapshot| {
        require_none_moving(now)?;
        if !layout.is_current(now.metadata())? {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        let found = selection.partitions(&layout, now, None)?.into_iter();
        let whole = found.filter(|partition| selection.filter_in(partition).is_none());
        whole.map(|it| require_in_no_snapshot(it.entry).map(|()| it.entry.clone())).collect()
    };
    let removed = catalog::remove_partitions(catalog, view, choose, |_, _| Ok(()), true).await?;
    if view.layout.has_evolved() {
        delete_moved_partitions(catalog).await?;
    }
    Ok(removed)
}

/// A tag or branch of a shared partition may be named after another tenant.
fn describe_ref(handle: &TableHandle, reference: String) -> String {
    if handle.role.is_some() { reference } else { "tag or branch of a shared partition".into() }
}

/// Removes every trace of the rows that have been deleted.
async fn erase_deleted_rows(handle: &TableHandle) -> Result<()> {
    let (handle, table) = (handle.refreshed().await?, handle.store()?);
    if handle.head().await?.is_none() {
        return Ok(());
    }
    data::merge_wal(&handle).await?;
    dataset::delete_wal(&table).await?;
    let erase = async move {
        let _alone = table.stop_rewrites().await;
        let rewrite = |mut dataset| async move {
            dataset::rewrite_clean(&mut dataset).await.map(|()| (dataset, ()))
        };
        let (commit, ()) = data::commit_with_lance(&handle, &Revision::default(), rewrite).await?;
        let clean = dataset::open_revision(&table, &Revision::at(commit.version)).await?;
        dataset::erase_history(&table, &*clean.ok_or_else(catalog::dropped)?).await
    };
    run_build(erase).await
}

/// Deletes a table, or the partitions that a selector names, with all their files.
pub async fn drop_table(catalog: &Arc<Catalog>, scope: &Scope, id: Id) -> Result<RemovedTable> {
    let root = match catalog::resolve_id(catalog, scope, &id, Role::Admin).await? {
        Resolved::Plain(root) => root,
        Resolved::Partitioned(mounted) => {
            let target =
                catalog::partitioned_target(catalog, scope, id, mounted, Role::Admin).await?;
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
    Ok(rows.first().map(|row| catalog::describe_removed(catalog, row)).unwrap_or_default())
}
