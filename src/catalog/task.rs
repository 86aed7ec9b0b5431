//! The record of the one multi-step change that a partitioned namespace may be undergoing.
//!
//! It lies in the metadata of the namespace's manifest, so a commit there sees it and can refuse to
//! run beside it. `maintenance` carries the change out.

use serde::{Deserialize, Serialize};

use super::mount::NamespaceView;
use super::properties::Properties;
use crate::dataset::SchemaChange;
use crate::error::{Conflict, Error, Result};
use crate::format::TASK_KEY;
use crate::manifest::{Edit, Snapshot};
use crate::partition::{FilterText, Layout};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    #[serde(rename = "reshape")]
    AlterSchema(AlterSchema),
    /// `moving` is the id of the one partition whose rows are being moved.
    Repartition { rows: FilterText, moving: Option<String> },
    #[serde(rename = "forget")]
    Erase { rows: FilterText },
}

impl Task {
    pub fn of(snapshot: &Snapshot) -> Result<Option<Self>> {
        let task =
            snapshot.metadata().get(TASK_KEY).map(|text| serde_json::from_str(text)).transpose();
        task.map_err(|cause| {
            Error::InvalidState(format!("the namespace's pending task is unreadable: {cause}"))
        })
    }

    pub fn record(&self, edit: &mut Edit) -> Result<()> {
        edit.set_metadata(TASK_KEY, &serde_json::to_string(self).map_err(Error::internal)?);
        Ok(())
    }

    /// Ends the recorded task if `is_mine` says so, and returns whether it did.
    pub fn end(edit: &mut Edit, is_mine: impl Fn(&Self) -> bool) -> Result<bool> {
        let ends = Self::of(edit)?.as_ref().is_some_and(is_mine);
        if ends {
            edit.remove_metadata(TASK_KEY);
        }
        Ok(ends)
    }

    /// The error for a change that cannot run beside this task.
    pub fn under_way(&self) -> Error {
        let what = match self {
            Self::AlterSchema(_) => "a change of schema",
            Self::Repartition { .. } => "a repartition",
            Self::Erase { .. } => "a forget",
        };
        Error::conflict(format!("{what} is under way in this namespace; try again when it is done"))
    }
}

/// Commits a change to the layout that takes no work in partitions.
pub async fn change_layout(
    view: &NamespaceView,
    change: impl Fn(Layout) -> Result<Layout> + Send + 'static,
) -> Result<()> {
    let known = view.layout.clone();
    let commit = view.manifest.commit(move |edit| match Task::of(edit)? {
        Some(task) => Err(task.under_way()),
        None if !known.is_current(edit.metadata())? => {
            Err(Error::Conflict(Conflict::LayoutChanging))
        }
        None => change(Layout::read(edit.metadata())?)?.record(edit),
    });
    commit.await
}

#[derive(Clone, Serialize, Deserialize)]
pub struct AlterSchema {
    pub id: String,
    pub change: SchemaChange,
    /// The metadata of the layout to come.
    pub next: Properties,
}

/// The id of the partition that a repartition is moving.
pub fn moving(snapshot: &Snapshot) -> Result<Option<String>> {
    Ok(match Task::of(snapshot)? {
        Some(Task::Repartition { moving, .. }) => moving,
        _ => None,
    })
}

pub async fn require_moving(view: &NamespaceView, source: &str) -> Result<()> {
    let is_moving = moving(&*view.manifest.latest().await?)?.as_deref() == Some(source);
    is_moving.then_some(()).ok_or(Error::Conflict(Conflict::Sealed))
}

/// Whether the change of schema with this id has yet to end.
pub fn is_altering(snapshot: &Snapshot, task_id: &str) -> Result<bool> {
    Ok(matches!(Task::of(snapshot)?, Some(Task::AlterSchema(task)) if task.id == task_id))
}

/// Whether the erasure of these rows has yet to end.
pub fn is_erasing(snapshot: &Snapshot, rows: &FilterText) -> Result<bool> {
    Ok(matches!(Task::of(snapshot)?, Some(Task::Erase { rows: own }) if own == *rows))
}

pub fn require_none_moving(snapshot: &Snapshot) -> Result<()> {
    moving(snapshot)?.map_or(Ok(()), |_| Err(Error::Conflict(Conflict::Sealed)))
}
