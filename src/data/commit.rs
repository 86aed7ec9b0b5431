//! Committing to partitions: each on its own, or all at once through their `read_version`s.
//!
//! In an atomic namespace a version counts only once the manifest names it. A writer that finds
//! unpublished versions on top restores the published one first, so nothing is ever built on them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lance::Dataset;

use crate::catalog::{
    NamespaceView, TableHandle, dropped, only_declared, pinned_at, read_version, require_unchanged,
    unpublished,
};
use crate::dataset::{
    self, CommitConditions, CommitInfo, PendingCommit, Revision, Rows, WriteMode,
};
use crate::error::{Conflict, Error, Result};
use crate::format::UNPUBLISHED_KEY;
use crate::manifest::{Edit, Entry};
use crate::runtime::join_all_without_cancelling;

const ATTEMPTS: u32 = 24;
/// How long another replica gets to publish what it has committed, before it is taken for dead.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(600);
const MAX_SKIPPED_RANGES: usize = 64;

/// What a commit must directly follow.
pub struct Base {
    pub dataset: Option<Arc<Dataset>>,
    /// The published version whose rows it has.
    pub content: Option<u64>,
    pub guard: CommitConditions,
}

#[async_trait]
pub trait Work: Send {
    fn handle(&self) -> &TableHandle;
    /// Commits under the base's guard and gives the version, if there is anything to commit. After
    /// [`Error::overtaken`] it is called again with a newer base.
    async fn commit(&mut self, base: Base) -> Result<Option<u64>>;
}

async fn pause(attempt: u32) {
    let longest = 4 << attempt.min(7);
    tokio::time::sleep(Duration::from_millis(rand::random_range(0..longest))).await;
}

pub async fn commit_alone(work: &mut impl Work) -> Result<Option<u64>> {
    let handle = work.handle().clone();
    let _turn = handle.store()?.mutation_lock.clone().lock_owned().await;
    for attempt in 0..ATTEMPTS {
        let dataset = handle.head().await?;
        let content = dataset.as_ref().map(|it| it.version_id());
        match work.commit(Base { dataset, content, guard: handle.guard(true) }).await {
            Err(Error::Conflict(Conflict::StaleBase)) => pause(attempt).await,
            outcome => return outcome,
        }
    }
    Err(Error::Conflict(Conflict::StaleBase))
}

pub async fn commit_together<W: Work>(
    view: &NamespaceView,
    works: &mut [W],
) -> Result<Vec<Option<u64>>> {
    let mut handles: Vec<_> = works.iter().map(Work::handle).collect();
    handles.sort_by_key(|handle| handle.entry.id());
    let turns = handles.iter().map(|handle| Ok(handle.store()?.mutation_lock.clone()));
    let mut held = Vec::new();
    for turn in turns.collect::<Result<Vec<_>>>()? {
        held.push(turn.lock_owned().await);
    }
    for attempt in 0..ATTEMPTS {
        match try_together(view, works).await {
            Err(Error::Conflict(Conflict::StaleBase)) => pause(attempt).await,
            outcome => return outcome,
        }
    }
    Err(Error::Conflict(Conflict::StaleBase))
}

async fn try_together<W: Work>(view: &NamespaceView, works: &mut [W]) -> Result<Vec<Option<u64>>> {
    // No commit is made before every base is in hand, so two writers do not wait for each other.
    let handles: Vec<_> = works.iter().map(|work| work.handle().clone()).collect();
    let bases = join_all_without_cancelling(
        handles.iter().map(|handle| Box::pin(published_base(&handle, view))).collect(),
    )
    .await;
    let bases = bases.into_iter().collect::<Result<Vec<_>>>()?;
    let before: Vec<_> = bases
        .iter()
        .map(|base| (base.content, base.dataset.as_ref().map(|it| it.version_id())))
        .collect();
    let commits = works.iter_mut().zip(bases).map(|(work, base)| work.commit(base));
    let versions = join_all_without_cancelling(commits.collect())
        .await
        .into_iter()
        .collect::<Result<Vec<_>>>()?;

    let pins = handles.into_iter().zip(before).zip(&versions);
    let pins: Vec<_> =
        pins.map(|((handle, (old, base)), new)| (handle.entry, old, new.or(base))).collect();
    view.manifest
        .commit(move |edit| {
            pins.iter().try_for_each(|(row, old, new)| repin(edit, row, *old, *new))
        })
        .await?;
    Ok(versions)
}

fn repin(edit: &mut Edit, known: &Entry, old: Option<u64>, new: Option<u64>) -> Result<()> {
    let row = require_unchanged(edit, known).map_err(|_| dropped())?.clone();
    if read_version(&row) != old {
        return Err(Error::Conflict(Conflict::StaleBase));
    }
    let row = pinned_at(edit, row, new)?;
    edit.put(row)
}

/// Gives an unwritten partition a first version with no rows, unless another writer does.
pub async fn ensure_first_version(handle: &TableHandle) -> Result<()> {
    let (layout, table) = (handle.layout().ok_or_else(only_declared)?, handle.store()?);
    if table.is_written().await? {
        return Ok(());
    }
    let mut pending = PendingCommit::new(table, None, WriteMode::Create);
    pending.guard = handle.guard(false);
    pending.write(Rows::of(layout.arrow_schema.clone(), Vec::new())).await?;
    match pending.commit().await {
        Ok(_) | Err(Error::Conflict(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn published_base(handle: &TableHandle, view: &NamespaceView) -> Result<Base> {
    let (table, began) = (handle.store()?, tokio::time::Instant::now());
    let patience = PUBLISH_TIMEOUT.mul_f32(rand::random_range(1.0..2.0));
    loop {
        let snapshot = view.manifest.latest().await?;
        let Some(pin) =
            read_version(require_unchanged(&snapshot, &handle.entry).map_err(|_| dropped())?)
        else {
            // Stock readers take no pin for the latest version, so only an empty one may be that.
            ensure_first_version(handle).await?;
            let row = handle.entry.clone();
            match view.manifest.commit(move |edit| repin(edit, &row, None, Some(1))).await {
                Err(error) if error != Error::Conflict(Conflict::StaleBase) => return Err(error),
                _ => continue,
            }
        };
        let mut head = table.latest().await?.ok_or_else(dropped)?;
        if head.version_id() != pin {
            if began.elapsed() < patience {
                pause(3).await;
                continue;
            }
            head = Box::pin(restore_published(handle, &head, pin)).await?;
        }
        return Ok(Base { dataset: Some(head), content: Some(pin), guard: handle.guard(true) });
    }
}

async fn restore_published(handle: &TableHandle, head: &Dataset, pin: u64) -> Result<Arc<Dataset>> {
    let table = handle.store()?;
    let published =
        dataset::open_revision(&table, &Revision::at(pin)).await?.ok_or_else(dropped)?;
    if dataset::is_sealed(published.manifest()) {
        return Err(Error::Conflict(Conflict::Sealed));
    }
    let mut skipped = unpublished(&published);
    skipped.push((pin + 1, head.version_id()));
    if let [oldest, next, ..] = skipped[..]
        && skipped.len() > MAX_SKIPPED_RANGES
    {
        skipped.splice(..2, [(oldest.0, next.1)]);
    }
    let notes = [(UNPUBLISHED_KEY.into(), serde_json::json!(skipped).to_string())].into();
    let mut dataset = dataset::open_with_conditions(
        &table,
        head,
        &CommitConditions { exact: true, notes, ..CommitConditions::default() },
    )
    .await?;
    dataset::restore(&mut dataset, pin).await?;
    dataset::open_revision(&table, &Revision::at(dataset.version_id())).await?.ok_or_else(dropped)
}

/// Commits what `step` makes of the latest version, with no other commit in between.
pub async fn commit_on_head<F>(
    handle: &TableHandle,
    step: impl FnMut(Base) -> F + Send,
) -> Result<Option<u64>>
where
    F: Future<Output = Result<Option<u64>>> + Send,
{
    struct Step<'a, S>(&'a TableHandle, S);

    #[async_trait]
    impl<S, F> Work for Step<'_, S>
    where
        S: FnMut(Base) -> F + Send,
        F: Future<Output = Result<Option<u64>>> + Send,
    {
        fn handle(&self) -> &TableHandle {
            self.0
        }

        async fn commit(&mut self, base: Base) -> Result<Option<u64>> {
            self.1(base).await
        }
    }

    handle.require_unpinned()?;
    let mut step = Step(handle, step);
    match handle.partition_of.as_ref().filter(|_| handle.is_atomic()) {
        Some(partition_of) => {
            Ok(commit_together(&partition_of.view, &mut [step]).await?.pop().flatten())
        }
        None => commit_alone(&mut step).await,
    }
}

/// The latest version of a branch, as a copy for Lance to change and commit by itself.
pub async fn open_for_lance(handle: &TableHandle, branch: &Revision) -> Result<Dataset> {
    if handle.partition_of.is_some() && branch.is_latest() && !handle.is_atomic() {
        let head = handle.head().await?.ok_or_else(only_declared)?;
        handle.require_changeable(&head)?;
        return dataset::open_with_conditions(&*handle.store()?, &head, &handle.guard(false)).await;
    }
    handle.require_direct_writes()?;
    let dataset = handle.written(branch).await?;
    handle.location.require_conditional_writes().await?;
    Ok(Arc::unwrap_or_clone(dataset))
}

/// Has Lance change a branch, and publishes the outcome. `change` may run more than once.
pub async fn commit_with_lance<T: Send, F>(
    handle: &TableHandle,
    branch: &Revision,
    change: impl Fn(Dataset) -> F + Send + Sync,
) -> Result<(CommitInfo, T)>
where
    F: Future<Output = Result<(Dataset, T)>> + Send,
{
    if !handle.is_atomic() || !branch.is_latest() {
        let (dataset, outcome) = Box::pin(change(open_for_lance(handle, branch).await?)).await?;
        return Ok((CommitInfo::of(&dataset).await, outcome));
    }
    let last = parking_lot::Mutex::new(None);
    let (change, slot) = (&change, &last);
    let step = |base: Base| async move {
        let head = base.dataset.ok_or_else(only_declared)?;
        handle.require_changeable(&head)?;
        let (dataset, outcome) = Box::pin(change(
            dataset::open_with_conditions(&*handle.store()?, &head, &base.guard).await?,
        ))
        .await?;
        let commit = CommitInfo::of(&dataset).await;
        *slot.lock() = Some((commit, outcome));
        Ok(Some(dataset.version_id()))
    };
    commit_on_head(handle, step).await?;
    last.into_inner().ok_or_else(|| Error::internal("a change did not run"))
}

pub fn taken() -> Error {
    Error::conflict("another request is creating this table; try again")
}

/// Begins a write on top of the latest version of a branch.
pub async fn begin_write(
    handle: &TableHandle,
    branch: &Revision,
    mode: WriteMode,
) -> Result<PendingCommit> {
    let pending = if handle.partition_of.is_some() && branch.is_latest() {
        let base = handle.head().await?;
        base.as_deref().map(|base| handle.require_changeable(base)).transpose()?;
        let mut pending = PendingCommit::new(handle.store()?, base, mode);
        pending.guard = handle.guard(false);
        pending
    } else {
        handle.require_direct_writes()?;
        PendingCommit::new(handle.store()?, handle.open(branch).await?, mode)
    };
    if pending.base().is_some() && mode == WriteMode::Create {
        return Err(taken());
    }
    Ok(pending)
}
