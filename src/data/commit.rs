//! Committing to partitions: each on its own, or all at once through their `read_version`s.
//!
//! In an atomic namespace a version counts only once the manifest names it. A writer that finds
//! unpublished versions on top restores the published one first, so nothing is ever built on them.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::DataType;
use async_trait::async_trait;
use lance::Dataset;

use crate::catalog::{
    Part, READ_VERSION, UNPUBLISHED, View, each_to_its_end, only_declared, read_version,
    require_unchanged, reshaped, unpublished,
};
use crate::dataset::{self, Commit, Draft, Guard, Revision, Rows, WriteMode};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry};

const ATTEMPTS: u32 = 24;
/// How long another replica gets to publish what it has committed, before it is taken for dead.
const PATIENCE: Duration = Duration::from_millis(600);
const MOST_SKIPPED_RANGES: usize = 64;

/// What a commit must directly follow.
pub struct Base {
    pub dataset: Option<Arc<Dataset>>,
    /// The published version whose rows it has.
    pub content: Option<u64>,
    pub guard: Guard,
}

#[async_trait]
pub trait Work: Send {
    fn part(&self) -> &Part;
    /// Commits under the base's guard and gives the version, if there is anything to commit. After
    /// [`Error::overtaken`] it is called again with a newer base.
    async fn commit(&mut self, base: Base) -> Result<Option<u64>>;
}

async fn pause(attempt: u32) {
    let longest = 4 << attempt.min(7);
    tokio::time::sleep(Duration::from_millis(rand::random_range(0..longest))).await;
}

pub async fn commit_alone(work: &mut impl Work) -> Result<Option<u64>> {
    let part = work.part().clone();
    let _turn = part.table()?.change_turn.clone().lock_owned().await;
    for attempt in 0..ATTEMPTS {
        let dataset = part.head().await?;
        let content = dataset.as_ref().map(|it| it.version_id());
        match work.commit(Base { dataset, content, guard: part.guard(true) }).await {
            Err(error) if error == Error::overtaken() => pause(attempt).await,
            outcome => return outcome,
        }
    }
    Err(Error::overtaken())
}

pub async fn commit_together<W: Work>(view: &View, works: &mut [W]) -> Result<Vec<Option<u64>>> {
    let mut parts: Vec<_> = works.iter().map(Work::part).collect();
    parts.sort_by_key(|part| part.entry.id());
    let turns = parts.iter().map(|part| Ok(part.table()?.change_turn.clone()));
    let mut held = Vec::new();
    for turn in turns.collect::<Result<Vec<_>>>()? {
        held.push(turn.lock_owned().await);
    }
    for attempt in 0..ATTEMPTS {
        match try_together(view, works).await {
            Err(error) if error == Error::overtaken() => pause(attempt).await,
            outcome => return outcome,
        }
    }
    Err(Error::overtaken())
}

async fn try_together<W: Work>(view: &View, works: &mut [W]) -> Result<Vec<Option<u64>>> {
    // No commit is made before every base is in hand, so two writers do not wait for each other.
    let parts: Vec<_> = works.iter().map(|work| work.part().clone()).collect();
    let bases =
        each_to_its_end(parts.iter().map(|part| Box::pin(part.published_base(view))).collect())
            .await;
    let bases = bases.into_iter().collect::<Result<Vec<_>>>()?;
    let before: Vec<_> = bases
        .iter()
        .map(|base| (base.content, base.dataset.as_ref().map(|it| it.version_id())))
        .collect();
    let commits = works.iter_mut().zip(bases).map(|(work, base)| work.commit(base));
    let versions =
        each_to_its_end(commits.collect()).await.into_iter().collect::<Result<Vec<_>>>()?;

    let pins = parts.into_iter().zip(before).zip(&versions);
    let pins: Vec<_> =
        pins.map(|((part, (old, base)), new)| (part.entry, old, new.or(base))).collect();
    view.manifest
        .commit(move |edit| {
            pins.iter().try_for_each(|(row, old, new)| repin(edit, row, *old, *new))
        })
        .await?;
    Ok(versions)
}

pub fn pinned_at(edit: &mut Edit, row: Entry, version: Option<u64>) -> Result<Entry> {
    edit.add_column(READ_VERSION, DataType::UInt64)?;
    Ok(row.with_column(READ_VERSION, version.into()))
}

fn repin(edit: &mut Edit, known: &Entry, old: Option<u64>, new: Option<u64>) -> Result<()> {
    let row = require_unchanged(edit, known).map_err(|_| dropped())?.clone();
    if read_version(&row) != old {
        return Err(Error::overtaken());
    }
    let row = pinned_at(edit, row, new)?;
    edit.put(row)
}

pub fn dropped() -> Error {
    Error::Conflict("the table was dropped during this write".into())
}

impl Part {
    pub fn guard(&self, exact: bool) -> Guard {
        Guard { schema: self.required_schema().cloned(), exact, ..Guard::default() }
    }

    /// Refuses a version that takes no ordinary change.
    pub fn require_changeable(&self, dataset: &Dataset) -> Result<()> {
        self.require_unpinned()?;
        let refusal = |own| if reshaped(dataset).is_some() { Error::reshaping() } else { own };
        self.require_schema(dataset).map_err(refusal)
    }

    /// Gives an unwritten partition a first version with no rows, unless another writer does.
    pub async fn write_empty(&self) -> Result<()> {
        let (layout, table) = (self.layout().ok_or_else(only_declared)?, self.table()?);
        if table.is_written().await? {
            return Ok(());
        }
        let mut draft = Draft::new(table, None, WriteMode::Create);
        draft.guard = self.guard(false);
        draft.write(Rows::of(layout.arrow_schema.clone(), Vec::new())).await?;
        match draft.commit().await {
            Ok(_) | Err(Error::Conflict(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn published_base(&self, view: &View) -> Result<Base> {
        let (table, began) = (self.table()?, tokio::time::Instant::now());
        let patience = PATIENCE.mul_f32(rand::random_range(1.0..2.0));
        loop {
            let snapshot = view.manifest.latest().await?;
            let Some(pin) =
                read_version(require_unchanged(&snapshot, &self.entry).map_err(|_| dropped())?)
            else {
                // Stock readers take no pin for the latest version, so only an empty one may be that.
                self.write_empty().await?;
                let row = self.entry.clone();
                match view.manifest.commit(move |edit| repin(edit, &row, None, Some(1))).await {
                    Err(error) if error != Error::overtaken() => return Err(error),
                    _ => continue,
                }
            };
            let mut head = table.latest().await?.ok_or_else(dropped)?;
            if head.version_id() != pin {
                if began.elapsed() < patience {
                    pause(3).await;
                    continue;
                }
                head = Box::pin(self.restore_published(&head, pin)).await?;
            }
            return Ok(Base { dataset: Some(head), content: Some(pin), guard: self.guard(true) });
        }
    }

    async fn restore_published(&self, head: &Dataset, pin: u64) -> Result<Arc<Dataset>> {
        let table = self.table()?;
        let published = table.open(&Revision::at(pin)).await?.ok_or_else(dropped)?;
        if dataset::is_sealed(published.manifest()) {
            return Err(Error::sealed());
        }
        let mut skipped = unpublished(&published);
        skipped.push((pin + 1, head.version_id()));
        if let [oldest, next, ..] = skipped[..]
            && skipped.len() > MOST_SKIPPED_RANGES
        {
            skipped.splice(..2, [(oldest.0, next.1)]);
        }
        let notes = [(UNPUBLISHED.into(), serde_json::json!(skipped).to_string())].into();
        let mut dataset =
            table.guarded(head, &Guard { exact: true, notes, ..Guard::default() }).await?;
        dataset::restore(&mut dataset, pin).await?;
        table.open(&Revision::at(dataset.version_id())).await?.ok_or_else(dropped)
    }

    /// Commits what `step` makes of the latest version, with no other commit in between.
    pub async fn advance<F>(&self, step: impl FnMut(Base) -> F + Send) -> Result<Option<u64>>
    where
        F: Future<Output = Result<Option<u64>>> + Send,
    {
        struct Step<'a, S>(&'a Part, S);

        #[async_trait]
        impl<S, F> Work for Step<'_, S>
        where
            S: FnMut(Base) -> F + Send,
            F: Future<Output = Result<Option<u64>>> + Send,
        {
            fn part(&self) -> &Part {
                self.0
            }

            async fn commit(&mut self, base: Base) -> Result<Option<u64>> {
                self.1(base).await
            }
        }

        self.require_unpinned()?;
        let mut step = Step(self, step);
        match self.home.as_ref().filter(|_| self.is_atomic()) {
            Some(home) => Ok(commit_together(&home.view, &mut [step]).await?.pop().flatten()),
            None => commit_alone(&mut step).await,
        }
    }

    /// The latest version of a branch, as a copy for Lance to change and commit by itself.
    pub async fn to_change(&self, branch: &Revision) -> Result<Dataset> {
        if self.home.is_some() && branch.is_latest() && !self.is_atomic() {
            let head = self.head().await?.ok_or_else(only_declared)?;
            self.require_changeable(&head)?;
            return self.table()?.guarded(&head, &self.guard(false)).await;
        }
        self.require_direct_writes()?;
        let dataset = self.written(branch).await?;
        self.location.require_conditional_writes().await?;
        Ok(Arc::unwrap_or_clone(dataset))
    }

    /// Has Lance change a branch, and publishes the outcome. `change` may run more than once.
    pub async fn alter<T: Send, F>(
        &self,
        branch: &Revision,
        change: impl Fn(Dataset) -> F + Send + Sync,
    ) -> Result<(Commit, T)>
    where
        F: Future<Output = Result<(Dataset, T)>> + Send,
    {
        if !self.is_atomic() || !branch.is_latest() {
            let (dataset, outcome) = Box::pin(change(self.to_change(branch).await?)).await?;
            return Ok((Commit::of(&dataset).await, outcome));
        }
        let last = parking_lot::Mutex::new(None);
        let (change, slot) = (&change, &last);
        let step = |base: Base| async move {
            let head = base.dataset.ok_or_else(only_declared)?;
            self.require_changeable(&head)?;
            let (dataset, outcome) =
                Box::pin(change(self.table()?.guarded(&head, &base.guard).await?)).await?;
            let commit = Commit::of(&dataset).await;
            *slot.lock() = Some((commit, outcome));
            Ok(Some(dataset.version_id()))
        };
        self.advance(step).await?;
        last.into_inner().ok_or_else(|| Error::internal("a change did not run"))
    }
}
