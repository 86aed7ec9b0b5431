//! The task that moves the rows of older specs into the newest, one source partition at a time.
//!
//! The source is sealed. Each destination then takes its rows in one commit that notes the source,
//! and readers hide those rows of the source. Last, the source is removed.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;

use crate::catalog::{self, Catalog, NamespaceView, TableHandle, Task};
use crate::data::{self, Change, FanoutWriter, held_by, require_in_no_snapshot};
use crate::dataset::{self, Operation, Proposal, Revision, Rows, Seal};
use crate::error::{Conflict, Error, Result};
use crate::format::MOVING_KEY;
use crate::maintenance::jobs::cancel_sweeps;
use crate::maintenance::namespaces::find_partition;
use crate::manifest::{Edit, Snapshot};
use crate::partition::{FilterText, Origin, Selection};
use crate::progress::Progress;
use crate::retry::Retry;

/// For a failure that may be for good, once the source is sealed.
const MAX_SEALED_ATTEMPTS: u32 = 4;

/// Returns the number of partitions moved. One that cannot be moved holds up no other: if it is
/// damaged it is passed over, unless no other was moved, and any other refusal is reported at the end.
pub async fn run_repartition_task(
    catalog: &Arc<Catalog>,
    mut view: NamespaceView,
    rows: FilterText,
    progress: &Progress,
) -> Result<usize> {
    let selection = Selection::from_text(&view.layout, &rows, &catalog.limits)?;
    let is_idle = move |task: &Task| matches!(task, Task::Repartition { rows: own, moving: None } if *own == rows);
    let older = catalog::system_target(catalog, view.clone(), selection.clone()).walk_older()?;
    progress.begin(older.try_fold(0, async |sum, batch| Ok(sum + batch.len())).await?).await?;
    let mut moved = 0;
    let mut passed_over = HashSet::new();
    let mut refusal = None;
    let mut damage = None;
    let mut contended = Retry::contended();
    let mut sealed = Retry::attempts(MAX_SEALED_ATTEMPTS);
    while let Some(Task::Repartition { moving, .. }) = Task::of(&view.snapshot)? {
        let source = match &moving {
            Some(id) => find_partition(catalog, &view, id)?,
            None => next_source(catalog, &view, &selection, &passed_over).await?,
        };
        let source = source.map(|it| TableHandle { filter: None, ..it });
        let outcome = match &source {
            Some(source) => source.guard(move_rows(catalog, &view, source)).await.map(|()| true),
            None => Ok(false),
        };
        let now = view.refreshed().await?;
        let now_moving = catalog::moving(&now.snapshot)?;
        let is_moved_by_another =
            moving.iter().chain(&now_moving).any(|id| now.snapshot.get(id).is_none());
        let goes_on = match outcome {
            Ok(true) => {
                moved += 1;
                progress.advance(1, None).await?;
                contended = Retry::contended();
                sealed = Retry::attempts(MAX_SEALED_ATTEMPTS);
                Ok(true)
            }
            Err(_) if is_moved_by_another => Ok(true),
            Err(error) if error.is_outcome_unknown() => return Err(error),
            Err(lost @ Error::Conflict(_)) => contended.pause(lost).await.map(|()| true),
            // A conflict in only some destinations is reported as a partial write, and a version
            // that was collected under the copy as a missing file.
            Err(error) if now_moving.is_some() || error == Error::MissingFile => {
                sealed.pause(error).await.map(|()| true)
            }
            Err(error) => {
                let id = source.map(|source| source.entry.id().to_owned());
                let is_its_damage =
                    matches!(&error, Error::Damaged(it) if Some(&it.partition.id) == id.as_ref());
                passed_over.extend(id);
                if is_its_damage { &mut damage } else { &mut refusal }.get_or_insert(error);
                Ok(true)
            }
            outcome => outcome,
        };
        if goes_on != Ok(true) {
            let is_idle = is_idle.clone();
            view.manifest.commit(move |edit| Task::end(edit, &is_idle)).await?;
            goes_on?;
            break;
        }
        view = now;
    }
    refusal.or(damage.filter(|_| moved == 0)).map_or(Ok(moved), Err)
}

async fn next_source(
    catalog: &Arc<Catalog>,
    view: &NamespaceView,
    selection: &Selection,
    passed_over: &HashSet<String>,
) -> Result<Option<TableHandle>> {
    let mut older =
        catalog::system_target(catalog, view.clone(), selection.clone()).walk_older()?;
    while let Some(handles) = older.try_next().await? {
        if let Some(next) = handles.into_iter().find(|it| !passed_over.contains(it.entry.id())) {
            return Ok(Some(next));
        }
    }
    Ok(None)
}

async fn move_rows(
    catalog: &Arc<Catalog>,
    view: &NamespaceView,
    source: &TableHandle,
) -> Result<()> {
    let cannot = |error: Error| match (error, source.name()) {
        (Error::InvalidState(fault), Ok(name)) => {
            Error::InvalidState(format!("{name} cannot be moved: {fault}"))
        }
        (error, _) => error,
    };
    require_in_no_snapshot(&source.entry).map_err(cannot)?;
    if let Some(reference) = dataset::ref_holding(&*source.store()?, None).await.map_err(cannot)? {
        return Err(cannot(held_by(&reference)));
    }
    data::ensure_first_version(source).await?;
    data::merge_wal(source).await?;
    data::add_late_columns(source).await?;
    Box::pin(copy_rows(catalog, &view.refreshed().await?, source)).await.map_err(cannot)?;
    remove_source(catalog, view, source.entry.id()).await
}

/// The rows are staged before the source is sealed, so that a row which fits nowhere stops nothing.
async fn copy_rows(
    catalog: &Arc<Catalog>,
    view: &NamespaceView,
    source: &TableHandle,
) -> Result<()> {
    let Some(entry) = view.snapshot.get(source.entry.id()).cloned() else {
        return Ok(());
    };
    let source = TableHandle { entry, ..source.clone() };
    let id = source.entry.id().to_owned();
    let (_, partition) = source.partition()?;
    let origin = Origin::new(view.layout.clone(), partition.spec.id, &partition.values)?;
    let schema = view.layout.arrow_schema.clone();
    let mut rows = Rows::of(schema.clone(), Vec::new());
    let mut copied = None;
    if let Some(masked) = source.read(&Revision::default()).await? {
        // Its own columns would be lost.
        source.require_schema(&masked.dataset)?;
        let batches = masked.scan_rows(masked.dataset.scan(), None, |_| true).await?;
        rows.batches = batches
            .map(move |batch| {
                let batch = dataset::stored_rows(&batch?, &schema)?;
                origin.require_own(&batch).map(|()| batch)
            })
            .boxed();
        copied = Some(masked.dataset);
    }

    let everything = catalog::whole_target(catalog, view.clone());
    let change = Change::Take { source: id.clone() };
    let mut writer = FanoutWriter::new(&everything, &change)?;
    let sealed = async {
        writer.stage(Some(rows)).await?;
        view.manifest.commit(move |edit| set_moving(edit, Some(&id))).await?;
        // An atomic namespace has no direct writers, and must be able to restore over a seal.
        let seal = if source.is_atomic() { Seal::Server } else { Seal::Everyone };
        data::commit(&source, &Revision::default(), &mut SealSource { copied, seal }).await
    };
    if let Err(error) = sealed.await {
        writer.abandon().await;
        return Err(error);
    }
    writer.commit().await.map(drop)
}

async fn remove_source(catalog: &Arc<Catalog>, view: &NamespaceView, id: &str) -> Result<()> {
    let id = id.to_owned();
    let choose = move |now: &Snapshot| {
        let is_moving = catalog::moving(now)?.as_ref() == Some(&id);
        Ok(Vec::from_iter(now.get(&id).filter(|_| is_moving).cloned()))
    };
    let finish = |edit: &mut Edit, removed: usize| {
        if removed > 0 { set_moving(edit, None) } else { Ok(()) }
    };
    // The files stay a little longer, for the reads that have them open.
    let removed = catalog::remove_partitions(catalog, view, choose, finish, false).await?;
    cancel_sweeps(catalog, view, &removed).await;
    Ok(())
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
        _ => Err(Error::Conflict(Conflict::Sealed)),
    }
}

/// The commit after which a source takes no more writes. It fails with [`Conflict::StaleBase`] if
/// the source's rows are no longer those that were copied.
struct SealSource {
    copied: Option<Arc<Dataset>>,
    seal: Seal,
}

#[async_trait]
impl Operation for SealSource {
    async fn prepare(&mut self, head: Option<&Arc<Dataset>>) -> Result<Option<Proposal>> {
        let Some(head) = head else { return Ok(None) };
        let is_copied = match &self.copied {
            Some(copied) => dataset::has_same_fragments(copied, head),
            None => head.fragments().is_empty(),
        };
        if !is_copied {
            return Err(Error::Conflict(Conflict::StaleBase));
        }
        if dataset::is_sealed(head.manifest()) {
            return Ok(None);
        }
        let mut proposal = Proposal::config([(MOVING_KEY.into(), Some("true".into()))].into());
        proposal.conditions.seal = Some(self.seal);
        Ok(Some(proposal))
    }
}
