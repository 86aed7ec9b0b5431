//! Changes of many steps to a partitioned namespace, which finish after a crash.
//!
//! The manifest's metadata records one task at a time. Every step can be repeated, also by two
//! replicas at once, so whoever finds a task can finish it.

mod alter;
mod erase;
mod repartition;

use std::sync::Arc;

pub use alter::roll_back_alter;
pub use erase::drop_whole_partitions;

use self::alter::run_alter_task;
use self::erase::run_erase_task;
use self::repartition::run_repartition_task;
use crate::catalog::{self, Catalog, NamespaceView, Task};
use crate::error::{Conflict, Error, Result};
use crate::partition::Layout;

/// Records a task and runs it, after any that came before.
pub async fn run_task(catalog: &Arc<Catalog>, view: &NamespaceView, task: Task) -> Result<usize> {
    let _turn = view.mount.task_lock.lock().await;
    if let Some(earlier) = Task::of(&*view.manifest.latest().await?)? {
        // Its failure may quote rows that this caller must not see.
        resume_task(catalog, view).await.map_err(|_| earlier.under_way())?;
    }
    let layout = view.layout.clone();
    let begin = view.manifest.commit(move |edit| {
        if let Some(other) = Task::of(edit)? {
            return Err(other.under_way());
        }
        let now = Layout::read(edit.metadata())?;
        if !layout.is_current(edit.metadata())? || now.settings != layout.settings {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        task.record(edit)
    });
    begin.await?;
    resume_task(catalog, view).await
}

/// Finishes what a crash left open, unless this process is at it already.
pub async fn finish_tasks(catalog: &Arc<Catalog>, view: &NamespaceView) -> Result<()> {
    let Ok(_turn) = view.mount.task_lock.try_lock() else {
        return Ok(());
    };
    catalog::release_adopted(catalog, view, true).await?;
    if Task::of(&view.snapshot)?.is_some() {
        resume_task(catalog, view).await?;
    }
    Ok(())
}

/// Gives the number of partitions that were moved.
async fn resume_task(catalog: &Arc<Catalog>, view: &NamespaceView) -> Result<usize> {
    let view = view.refreshed().await?;
    match Task::of(&view.snapshot)? {
        None => Ok(0),
        Some(Task::Reshape(reshape)) => {
            Box::pin(run_alter_task(catalog, view, reshape)).await.map(|()| 0)
        }
        Some(Task::Repartition { rows, .. }) => {
            Box::pin(run_repartition_task(catalog, view, rows)).await
        }
        Some(Task::Forget { rows }) => {
            Box::pin(run_erase_task(catalog, view, rows)).await.map(|()| 0)
        }
    }
}
