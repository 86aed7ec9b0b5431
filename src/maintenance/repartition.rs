//! The request that moves the rows of older specs into the newest. It authorizes and runs a task.

use futures::TryStreamExt;

use super::tasks::run_task;
use crate::auth::{Role, denied};
use crate::catalog::{Partitioned, Target, Task};
use crate::error::Result;

/// Moves every partition of an older spec that the selector reaches, and returns their number.
pub async fn repartition(target: &Target) -> Result<usize> {
    let Partitioned { view, selection, .. } = target.partitioned()?;
    let handles = target.walk_older()?.try_concat().await?;
    if handles.iter().any(|handle| handle.role < Some(Role::Admin)) {
        return Err(denied(Role::Admin, &target.id));
    }
    let rows = selection.rows().to_text(&view.layout)?;
    let moved = run_task(target, Task::Repartition { rows, moving: None }).await?;
    let now = view.manifest.latest().await?;
    for left in handles.iter().filter(|it| now.get(it.entry.id()).is_some()) {
        target.request.skipped.insert(&left.label());
    }
    Ok(moved)
}
