//! Moving the rows of older specs into the newest, one source partition at a time.
//!
//! The source is sealed. Each destination then takes its rows in one commit that notes the source,
//! and readers hide those rows of the source. Last, the source is removed.

use std::sync::Arc;

use futures::StreamExt;

use super::tasks::Task;
use crate::auth::{Role, denied};
use crate::catalog::{Catalog, Part, Target, View};
use crate::data::{Base, Change, Router, held_by, require_in_no_snapshot};
use crate::dataset::{self, Guard, Revision, Rows, Seal};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Snapshot};
use crate::partition::{FilterText, Origin, Selection, Selector};

/// In a partition's config: the id of the last source whose rows it took.
pub const TOOK: &str = "pennon.took";
/// How often a source may be written to between the staging of its rows and its sealing.
const ATTEMPTS: usize = 8;

fn moving(snapshot: &Snapshot) -> Result<Option<String>> {
    Ok(match Task::of(snapshot)? {
        Some(Task::Repartition { moving, .. }) => moving,
        _ => None,
    })
}

pub async fn require_moving(view: &View, source: &str) -> Result<()> {
    let is_moving = moving(&*view.manifest.latest().await?)?.as_deref() == Some(source);
    is_moving.then_some(()).ok_or_else(Error::sealed)
}

pub fn require_none_moving(snapshot: &Snapshot) -> Result<()> {
    moving(snapshot)?.map_or(Ok(()), |_| Err(Error::sealed()))
}

impl Target {
    /// Moves every partition of an older spec that the selector reaches, and gives their number.
    pub async fn repartition(&self) -> Result<usize> {
        let partitioned = self.partitioned()?;
        let (view, selection) = (&partitioned.view, &partitioned.selection);
        let parts = self.catalog.parts(view, selection, None)?;
        if parts.iter().any(|part| part.is_of_older_spec() && part.role < Some(Role::Admin)) {
            return Err(denied(Role::Admin, &self.id));
        }
        let rows = selection.rows().to_text(&view.layout)?;
        self.catalog.run_task(view, Task::Repartition { rows, moving: None }).await
    }
}

impl Catalog {
    pub async fn repartition(self: &Arc<Self>, mut view: View, rows: FilterText) -> Result<usize> {
        let selection = Selection::from_text(&view.layout, &rows, &self.limits)?;
        let is_idle = move |task: &Task| matches!(task, Task::Repartition { rows: own, moving: None } if *own == rows);
        let mut moved = 0;
        while let Some(Task::Repartition { moving, .. }) = Task::of(&view.snapshot)? {
            let sources = if moving.is_some() {
                self.all_parts(&view)?
            } else {
                self.parts(&view, &selection, None)?
            };
            let is_next = |it: &Part| {
                it.is_of_older_spec() && moving.as_ref().is_none_or(|id| id == it.entry.id())
            };
            let outcome = match sources.into_iter().find(is_next) {
                Some(source) => {
                    self.move_rows(&view, Part { filter: None, ..source }).await.map(|()| true)
                }
                None => Ok(false),
            };
            let now = view.refreshed().await?;
            let is_overtaken = outcome.is_err()
                && moving
                    .iter()
                    .chain(&moving(&now.snapshot)?)
                    .any(|id| now.snapshot.get(id).is_none());
            match outcome {
                Ok(true) => moved += 1,
                Err(_) if is_overtaken => {}
                Err(error) if error.leaves_doubt() => return Err(error),
                outcome => {
                    let is_idle = is_idle.clone();
                    view.manifest.commit(move |edit| Task::end(edit, &is_idle)).await?;
                    return outcome.map(|_| moved);
                }
            }
            view = now;
        }
        Ok(moved)
    }

    async fn move_rows(self: &Arc<Self>, view: &View, source: Part) -> Result<()> {
        let cannot = |error: Error| match (error, source.name()) {
            (Error::InvalidState(fault), Ok(name)) => {
                Error::InvalidState(format!("{name} cannot be moved: {fault}"))
            }
            (error, _) => error,
        };
        require_in_no_snapshot(&source.entry).map_err(cannot)?;
        if let Some(reference) = source.table()?.ref_holding(None).await? {
            return Err(cannot(held_by(&reference)));
        }
        source.write_empty().await?;
        source.merge_log().await?;
        for _ in 0..ATTEMPTS {
            match Box::pin(self.copy_rows(&view.refreshed().await?, &source)).await {
                Err(error) if error == Error::overtaken() => {}
                outcome => {
                    outcome.map_err(cannot)?;
                    return self.remove_source(view, source.entry.id()).await;
                }
            }
        }
        Err(Error::overtaken())
    }

    /// The rows are staged before the source is sealed, so that a row which fits nowhere stops nothing.
    async fn copy_rows(self: &Arc<Self>, view: &View, source: &Part) -> Result<()> {
        let Some(entry) = view.snapshot.get(source.entry.id()).cloned() else {
            return Ok(());
        };
        let source = Part { entry, ..source.clone() };
        let (id, (_, partition)) = (source.entry.id().to_owned(), source.partition()?);
        let origin = Origin::new(view.layout.clone(), partition.spec.id, &partition.values)?;
        let schema = view.layout.arrow_schema.clone();
        let (mut rows, mut version) = (Rows::of(schema.clone(), Vec::new()), 1);
        if let Some(shard) = source.read(&Revision::default()).await? {
            let batches = shard.pick(shard.dataset.scan(), None, |_| true).await?;
            rows.batches = batches
                .map(move |batch| origin.rows(&dataset::stored_columns(&batch?, &schema)?))
                .boxed();
            version = shard.dataset.version_id();
        }

        let everything =
            self.own_target(view.clone(), Selection::unrestricted(Selector::default()));
        let change = Change::Take { source: id.clone() };
        let mut router = Router::new(&everything, &change)?;
        let sealed = async {
            router.stage(Some(rows)).await?;
            view.manifest.commit(move |edit| set_moving(edit, Some(&id))).await?;
            source.seal(version).await
        };
        if let Err(error) = sealed.await {
            router.abandon().await;
            return Err(error);
        }
        router.commit().await.map(drop)
    }

    async fn remove_source(self: &Arc<Self>, view: &View, id: &str) -> Result<()> {
        let id = id.to_owned();
        let choose = move |now: &Snapshot| {
            let is_moving = moving(now)?.as_ref() == Some(&id);
            Ok(Vec::from_iter(now.get(&id).filter(|_| is_moving).cloned()))
        };
        let finish = |edit: &mut Edit, removed: usize| {
            if removed > 0 { set_moving(edit, None) } else { Ok(()) }
        };
        // The files stay a little longer, for the reads that have them open.
        self.remove_partitions(view, choose, finish, false).await.map(drop)
    }
}

fn set_moving(edit: &mut Edit, source: Option<&str>) -> Result<()> {
    match Task::of(edit)? {
        Some(Task::Repartition { rows, moving })
            if source.is_none_or(|id| {
                edit.get(id).is_some() && moving.as_ref().is_none_or(|other| other == id)
            }) =>
        {
            Task::Repartition { rows, moving: source.map(str::to_owned) }.record(edit)
        }
        _ => Err(Error::sealed()),
    }
}

impl Part {
    /// Makes `version` the last with new rows. Fails as overtaken if it is not the latest.
    async fn seal(&self, version: u64) -> Result<()> {
        let is_stale = &std::sync::atomic::AtomicBool::new(false);
        let step = |base: Base| async move {
            let Some(head) = base.dataset else { return Ok(None) };
            let is_sealed = dataset::is_sealed(head.manifest());
            let stale = base.content != Some(version);
            is_stale.store(stale, std::sync::atomic::Ordering::Relaxed);
            if is_sealed || stale {
                return Ok(None);
            }
            // An atomic namespace has no direct writers, and must be able to restore over a seal.
            let seal = Some(if self.is_atomic() { Seal::Server } else { Seal::Everyone });
            let mut dataset = self.table()?.guarded(&head, &Guard { seal, ..base.guard }).await?;
            dataset.update_config([("pennon.moving", "true")]).await?;
            Ok(Some(dataset.version_id()))
        };
        self.advance(step).await?;
        if is_stale.load(std::sync::atomic::Ordering::Relaxed) {
            Err(Error::overtaken())
        } else {
            Ok(())
        }
    }
}
