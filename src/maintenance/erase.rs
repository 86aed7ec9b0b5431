//! DropTable on a selector: the rows go from storage, with their history, in every spec.

use std::sync::Arc;

use super::repartition::require_none_moving;
use super::tasks::Task;
use crate::catalog::{Catalog, Part, Partitioned, Removed, Target, View};
use crate::data::{self, Change, Router, held_by, require_in_no_snapshot};
use crate::dataset::{self, Revision};
use crate::error::{Error, Result};
use crate::manifest::{Entry, Snapshot};
use crate::partition::{FilterText, Selection};
use crate::runtime::heavy;
use crate::sql::Filter;

impl Target {
    pub async fn forget(&self) -> Result<Removed> {
        let Partitioned { view, selection, .. } = self.partitioned()?;
        // A key may stand in for the selector here too, but only for one partition.
        let names_one = selection.only_partition(selection.spec(&view.layout)?).is_ok();
        if selection.takes_everything() || (selection.asked().is_empty() && !names_one) {
            return Err(Error::invalid(
                "the selector is empty; name the partitions to drop, or drop the namespace with behavior Cascade",
            ));
        }
        let parts = self.catalog.parts(view, selection, None)?;
        if parts.iter().any(|part| part.filter.is_some()) {
            self.catalog.require_unreferenced(&parts).await?;
            let rows = selection.rows().to_text(&view.layout)?;
            return self
                .catalog
                .run_task(view, Task::Forget { rows })
                .await
                .map(|_| Removed::default());
        }
        match self.catalog.drop_whole(view, selection).await?.as_slice() {
            [] => Err(Error::TableNotFound(self.id.to_string())),
            [row] => Ok(Removed {
                location: self.catalog.location_of(view.manifest.root(), row).ok(),
                properties: row.properties(),
            }),
            _ => Ok(Removed::default()),
        }
    }

    /// Runs a delete by `filter`, and erases all trace of deleted rows where that filter can reach.
    pub async fn purge<T>(
        &self,
        filter: &Filter,
        delete: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Partitioned { view, selection, .. } = self.partitioned()?;
        // Not `self.parts`, which leaves out an older partition whose rows are only in its history.
        let parts =
            self.catalog.parts(view, selection, Some(&filter.bind(&view.layout.arrow_schema)?))?;
        for part in &parts {
            if part.role.is_none() && !selection.is_admin() {
                return Err(Error::Denied(
                    "purging erases the history of a shared partition, which takes the admin role"
                        .into(),
                ));
            }
            if let Some(reference) = part.table()?.ref_holding(part.mask()).await? {
                return Err(held_by(&part.shown(reference)));
            }
        }
        require_none_moving(&view.snapshot)?;
        let outcome = delete.await?;
        for part in parts {
            part.erase().await?;
        }
        self.catalog.delete_lingering().await.map(|()| outcome)
    }
}

impl Catalog {
    async fn require_unreferenced(&self, parts: &[Part]) -> Result<()> {
        for part in parts {
            if part.filter.is_none() {
                require_in_no_snapshot(&part.entry)?;
            } else if let Some(reference) = part.table()?.ref_holding(part.mask()).await? {
                return Err(held_by(&part.shown(reference)));
            }
        }
        Ok(())
    }

    pub async fn forget(self: &Arc<Self>, view: View, rows: FilterText) -> Result<()> {
        let selection = Selection::from_text(&view.layout, &rows, &self.limits)?;
        let mut shared = self.parts(&view, &selection, None)?;
        shared.retain(|part| part.filter.is_some());
        let erase = async {
            self.drop_whole(&view, &selection).await?;
            for part in &shared {
                part.undo_reshape().await?;
                part.merge_log().await?;
            }
            let rest = self.own_target(view.refreshed().await?, selection.clone());
            Router::new(&rest, &Change::Delete(None))?.write(None).await?;
            for part in &shared {
                part.erase().await?;
            }
            Ok(())
        };
        let outcome: Result<()> = erase.await;
        if outcome.as_ref().is_err_and(|it| {
            it.leaves_doubt() || matches!(it, Error::Conflict(_) | Error::Throttled(_))
        }) {
            return outcome;
        }
        let is_mine = move |task: &Task| matches!(task, Task::Forget { rows: own } if *own == rows);
        view.manifest.commit(move |edit| Task::end(edit, &is_mine)).await?;
        outcome
    }

    /// Removes the partitions all of whose rows are selected.
    async fn drop_whole(
        self: &Arc<Self>,
        view: &View,
        selection: &Selection,
    ) -> Result<Vec<Entry>> {
        let (layout, selection) = (view.layout.clone(), selection.clone());
        let choose = move |now: &Snapshot| {
            require_none_moving(now)?;
            if !layout.is_current(now.metadata())? {
                return Err(Error::reshaping());
            }
            let found = selection.partitions(&layout, now, None)?.into_iter();
            let whole = found.filter(|partition| selection.filter_in(partition).is_none());
            whole.map(|it| require_in_no_snapshot(it.entry).map(|()| it.entry.clone())).collect()
        };
        let removed = self.remove_partitions(view, choose, |_, _| Ok(()), true).await?;
        if view.layout.has_evolved() {
            self.delete_lingering().await?;
        }
        Ok(removed)
    }
}

impl Part {
    /// A tag or branch of a shared partition may be named after another tenant.
    fn shown(&self, reference: String) -> String {
        if self.role.is_some() { reference } else { "tag or branch of a shared partition".into() }
    }

    /// Removes every trace of the rows that have been deleted.
    async fn erase(&self) -> Result<()> {
        let (part, table) = (self.refreshed().await?, self.table()?);
        if part.head().await?.is_none() {
            return Ok(());
        }
        part.merge_log().await?;
        table.delete_log().await?;
        let erase = async move {
            let _alone = table.stop_rewrites().await;
            let rewrite = |mut dataset| async move {
                dataset::rewrite_clean(&mut dataset).await.map(|()| (dataset, ()))
            };
            let (commit, ()) = part.alter(&Revision::default(), rewrite).await?;
            let clean = table.open(&Revision::at(commit.version)).await?;
            table.erase_history(&*clean.ok_or_else(data::dropped)?).await
        };
        heavy(erase).await
    }
}
