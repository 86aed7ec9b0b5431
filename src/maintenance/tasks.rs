//! Changes of many steps to a partitioned namespace, which finish after a crash.
//!
//! The manifest's metadata records one task at a time. Every step can be repeated, also by two
//! replicas at once, so whoever finds a task can finish it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::alter_schema::Reshape;
use crate::catalog::{Catalog, Target, View};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Snapshot};
use crate::partition::{FilterText, Layout, SpecText};

const TASK: &str = "pennon.task";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    Reshape(Reshape),
    /// `moving` is the id of the one partition whose rows are on their way.
    Repartition {
        rows: FilterText,
        moving: Option<String>,
    },
    Forget {
        rows: FilterText,
    },
}

impl Task {
    pub fn of(snapshot: &Snapshot) -> Result<Option<Self>> {
        let task = snapshot.metadata().get(TASK).map(|text| serde_json::from_str(text)).transpose();
        task.map_err(|cause| {
            Error::InvalidState(format!("the namespace's pending task is unreadable: {cause}"))
        })
    }

    pub fn record(&self, edit: &mut Edit) -> Result<()> {
        edit.set_metadata(TASK, &serde_json::to_string(self).map_err(Error::internal)?);
        Ok(())
    }

    /// Ends the recorded task if `is_mine` says so, and tells whether it did.
    pub fn end(edit: &mut Edit, is_mine: impl Fn(&Self) -> bool) -> Result<bool> {
        let ends = Self::of(edit)?.as_ref().is_some_and(is_mine);
        if ends {
            edit.remove_metadata(TASK);
        }
        Ok(ends)
    }

    pub fn under_way(&self) -> Error {
        let what = match self {
            Self::Reshape(_) => "a change of schema",
            Self::Repartition { .. } => "a repartition",
            Self::Forget { .. } => "a forget",
        };
        Error::Conflict(format!("{what} is under way in this namespace; try again when it is done"))
    }
}

impl Catalog {
    /// Records a task and runs it, after any that came before.
    pub async fn run_task(self: &Arc<Self>, view: &View, task: Task) -> Result<usize> {
        let _turn = view.mount.task_turn.lock().await;
        if let Some(earlier) = Task::of(&*view.manifest.latest().await?)? {
            // Its failure may quote rows that this caller must not see.
            self.resume(view).await.map_err(|_| earlier.under_way())?;
        }
        let layout = view.layout.clone();
        let begin = view.manifest.commit(move |edit| {
            if let Some(other) = Task::of(edit)? {
                return Err(other.under_way());
            }
            let now = Layout::read(edit.metadata())?;
            if !layout.is_current(edit.metadata())? || now.settings != layout.settings {
                return Err(Error::reshaping());
            }
            task.record(edit)
        });
        begin.await?;
        self.resume(view).await
    }

    /// Finishes what a crash left open, unless this process is at it already.
    pub async fn finish_tasks(self: &Arc<Self>, view: &View) -> Result<()> {
        let Ok(_turn) = view.mount.task_turn.try_lock() else {
            return Ok(());
        };
        self.release_adopted(view, true).await?;
        if Task::of(&view.snapshot)?.is_some() {
            self.resume(view).await?;
        }
        Ok(())
    }

    /// Gives the number of partitions that were moved.
    async fn resume(self: &Arc<Self>, view: &View) -> Result<usize> {
        let view = view.refreshed().await?;
        match Task::of(&view.snapshot)? {
            None => Ok(0),
            Some(Task::Reshape(reshape)) => Box::pin(self.reshape(view, reshape)).await.map(|()| 0),
            Some(Task::Repartition { rows, .. }) => Box::pin(self.repartition(view, rows)).await,
            Some(Task::Forget { rows }) => Box::pin(self.forget(view, rows)).await.map(|()| 0),
        }
    }
}

impl View {
    /// Commits a change to the layout that takes no work in partitions.
    pub async fn change_layout(
        &self,
        change: impl Fn(Layout) -> Result<Layout> + Send + 'static,
    ) -> Result<()> {
        let known = self.layout.clone();
        let commit = self.manifest.commit(move |edit| match Task::of(edit)? {
            Some(task) => Err(task.under_way()),
            None if !known.is_current(edit.metadata())? => Err(Error::reshaping()),
            None => change(Layout::read(edit.metadata())?)?.record(edit),
        });
        commit.await
    }
}

impl Target {
    /// Adds the next spec, and gives its id and its JSON. No row is rewritten.
    pub async fn evolve(&self, next: SpecText) -> Result<(u32, String)> {
        let partitioned = self.entire("a spec holds")?;
        let (depth, limits) = (partitioned.depth, self.catalog.limits);
        let spec = partitioned.view.layout.evolved(&next, depth, &limits)?.newest;
        partitioned.view.change_layout(move |layout| layout.evolved(&next, depth, &limits)).await?;
        Ok((spec.id, spec.to_json()?))
    }

    /// The number that the next spec must have.
    pub fn next_spec_id(&self) -> Result<u32> {
        Ok(self.partitioned()?.view.layout.newest.id + 1)
    }
}
