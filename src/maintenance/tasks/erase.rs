//! The task that erases a selector's rows from storage, with their history, in every spec.
//!
//! A partition that holds only selected rows is dropped. One that is shared is rewritten.

use std::sync::Arc;

use super::alter::roll_back_alter;
use crate::catalog::{self, Catalog, NamespaceView, Task, require_none_moving};
use crate::data::{self, Change, FanoutWriter, require_in_no_snapshot};
use crate::error::{Conflict, Error, Result};
use crate::maintenance::erase_partition::{erase_deleted_rows, lost_version_as_conflict};
use crate::maintenance::finish_drops::delete_moved_partitions;
use crate::maintenance::jobs::{cancel_sweeps, schedule_sweeps};
use crate::manifest::{Entry, Snapshot};
use crate::partition::{FilterText, Selection};
use crate::progress::Progress;

pub async fn run_erase_task(
    catalog: &Arc<Catalog>,
    view: NamespaceView,
    rows: FilterText,
    progress: &Progress,
) -> Result<()> {
    let selection = Selection::from_text(&view.layout, &rows, &catalog.limits)?;
    let mut shared = catalog::selected_handles(catalog, &view, &selection, None)?;
    shared.retain(|handle| handle.filter.is_some());
    let erase = async {
        drop_whole_partitions(catalog, &view, &selection, Some(rows.clone())).await?;
        for handle in &shared {
            handle.guard(roll_back_alter(handle)).await?;
            handle.guard(data::merge_wal(handle)).await?;
        }
        let mut versions_before = Vec::new();
        for handle in &shared {
            versions_before
                .push(handle.refreshed().await?.head().await?.map(|head| head.version_id()));
        }
        let rest = catalog::system_target(catalog, view.refreshed().await?, selection.clone());
        let change = Change::Erase(rows.clone());
        for written in FanoutWriter::new(&rest, &change)?.write(None).await? {
            // A partition that was created meanwhile.
            if shared.iter().all(|known| known.entry.id() != written.handle.entry.id()) {
                shared.push(written.handle);
                versions_before.push(None);
            }
        }

        progress.begin(shared.len()).await?;
        for (handle, before) in shared.iter().zip(versions_before) {
            handle.guard(erase_deleted_rows(handle, before)).await?;
            progress.advance(1, None).await?;
        }
        Ok(())
    };
    let outcome: Result<()> = erase.await.map_err(lost_version_as_conflict);
    if outcome.as_ref().is_err_and(|it| {
        it.is_outcome_unknown()
            || matches!(it, Error::Conflict(_) | Error::Throttled(_) | Error::PartlyCommitted(_))
    }) {
        return outcome;
    }
    // Also after a refusal, since it may have come when some rows were erased already.
    schedule_sweeps(catalog, &view, &shared).await?;
    let is_mine = move |task: &Task| matches!(task, Task::Erase { rows: own } if *own == rows);
    view.manifest.commit(move |edit| Task::end(edit, &is_mine)).await?;
    outcome
}

/// Removes the partitions all of whose rows are selected. For the task that erases `task_rows`, it
/// removes none once that has ended, since they may have been written anew.
pub async fn drop_whole_partitions(
    catalog: &Arc<Catalog>,
    view: &NamespaceView,
    selection: &Selection,
    task_rows: Option<FilterText>,
) -> Result<Vec<Entry>> {
    let layout = view.layout.clone();
    let selection = selection.clone();
    let choose = move |now: &Snapshot| {
        if let Some(rows) = &task_rows
            && !catalog::is_erasing(now, rows)?
        {
            return Ok(Vec::new());
        }
        require_none_moving(now)?;

        if !layout.is_current(now.metadata())? {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        let found = selection.partitions(&layout, now, None)?.into_iter();
        let whole = found.filter(|partition| selection.filter_in(partition).is_none());
        whole.map(|it| require_in_no_snapshot(it.entry).map(|()| it.entry.clone())).collect()
    };
    let removed = catalog::remove_partitions(catalog, view, choose, |_, _| Ok(()), true).await?;
    cancel_sweeps(catalog, view, &removed).await;
    if view.layout.has_evolved() {
        delete_moved_partitions(catalog).await?;
    }
    Ok(removed)
}
