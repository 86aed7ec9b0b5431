//! Atomic namespaces: committing to several partitions, and publishing the versions all at once.
//!
//! A version counts only once the namespace's manifest names it as the partition's `read_version`.
//! A writer that finds unpublished versions on top restores the published one first, so nothing is
//! ever built on them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lance::Dataset;
use lance::dataset::transaction as lance_transaction;

use crate::catalog::{
    TableHandle, dropped, only_declared, pinned_at, read_version, require_unchanged, unpublished,
};
use crate::dataset::{
    self, Committer, Fence, Head, Operation, PendingCommit, Proposal, Revision, Rows, WriteMode,
};
use crate::error::{Conflict, Error, Result};
use crate::format::UNPUBLISHED_KEY;
use crate::manifest::{Edit, Entry};
use crate::retry::Retry;
use crate::runtime::join_all_without_cancelling;

/// How long another replica gets to publish what it has committed, before it is taken for dead.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(600);
const MAX_UNPUBLISHED_RANGES: usize = 64;

/// One partition's part in an atomic commit.
struct Member<'a> {
    handle: TableHandle,
    operation: &'a mut dyn Operation,
    committer: Committer,
    /// The first version that an attempt made and could not publish.
    unpublished: Option<u64>,
}

/// Commits to the main branch an operation that checks the schema on its own.
pub async fn commit_any_schema(
    handle: &TableHandle,
    operation: &mut dyn Operation,
) -> Result<Option<Arc<Dataset>>> {
    handle.require_unpinned()?;
    if handle.is_atomic() {
        return Ok(commit_together(vec![(handle.clone(), operation)]).await?.pop().flatten());
    }
    dataset::commit(&handle.store()?, None, operation).await
}

/// Commits each operation to its partition, and publishes all or none. Returns the new versions.
pub async fn commit_together(
    operations: Vec<(TableHandle, &mut dyn Operation)>,
) -> Result<Vec<Option<Arc<Dataset>>>> {
    // Every request takes the locks in one order, so two cannot wait for each other.
    let mut operations: Vec<_> = operations.into_iter().enumerate().collect();
    operations.sort_by(|(_, (a, _)), (_, (b, _))| a.entry.id().cmp(b.entry.id()));
    let mut positions = Vec::new();
    let mut members = Vec::new();
    for (position, (handle, operation)) in operations {
        let committer = Committer::lock(&handle.store()?).await;
        positions.push(position);
        members.push(Member { handle, operation, committer, unpublished: None });
    }
    let mut retry = Retry::contended();
    let versions = loop {
        match try_commit_together(&mut members).await {
            Err(lost @ Error::Conflict(Conflict::SlotTaken)) => retry.pause(lost).await?,
            outcome => break outcome?,
        }
    };
    let mut versions: Vec<_> = positions.into_iter().zip(versions).collect();
    versions.sort_by_key(|(position, _)| *position);
    Ok(versions.into_iter().map(|(_, version)| version).collect())
}

async fn try_commit_together(members: &mut [Member<'_>]) -> Result<Vec<Option<Arc<Dataset>>>> {
    // No commit is made before every head is in hand, so two replicas do not wait for each other.
    let mut tasks = Vec::new();
    for member in members.iter_mut() {
        tasks.push(Box::pin(member.published_head()));
    }
    let heads = join_all_without_cancelling(tasks).await.into_iter().collect::<Result<Vec<_>>>()?;

    let mut tasks = Vec::new();
    for (member, (head, _)) in members.iter_mut().zip(&heads) {
        tasks.push(Box::pin(member.try_commit(head)));
    }
    let versions = join_all_without_cancelling(tasks).await;
    let versions = versions.into_iter().collect::<Result<Vec<_>>>()?;

    let mut pins = Vec::new();
    for ((member, (head, pin)), new) in members.iter().zip(&heads).zip(&versions) {
        let new = new.as_ref().or(head.dataset.as_ref()).map(|it| it.version_id());
        pins.push((member.handle.entry.clone(), Some(*pin), new));
    }
    if let Some(member) = members.first() {
        let publish = member.handle.partition()?.0.manifest.commit(move |edit| {
            pins.iter().try_for_each(|(row, old, new)| repin(edit, row, *old, *new))
        });
        publish.await?;
    }
    Ok(versions)
}

fn repin(edit: &mut Edit, known: &Entry, old: Option<u64>, new: Option<u64>) -> Result<()> {
    let row = require_unchanged(edit, known).map_err(|_| dropped())?.clone();
    if read_version(&row) != old {
        return Err(Error::Conflict(Conflict::SlotTaken));
    }
    let row = pinned_at(edit, row, new)?;
    edit.put(row)
}

impl Member<'_> {
    async fn try_commit(&mut self, head: &Head) -> Result<Option<Arc<Dataset>>> {
        // To the collector, the files that such a version names belong to a replaced version.
        let fence = head.dataset.as_ref().map(|it| Fence::of(it.manifest())).unwrap_or_default();
        if self.unpublished.is_some_and(|version| version < fence.collected_before) {
            return Err(Error::conflict("history was erased during this write; try again"));
        }
        let version = self.committer.try_commit(head, self.operation).await?;
        self.unpublished = self.unpublished.or(version.as_ref().map(|it| it.version_id()));
        Ok(version)
    }

    /// The published version's number, and a head that has its content.
    async fn published_head(&mut self) -> Result<(Head, u64)> {
        let manifest = self.handle.partition()?.0.manifest.clone();
        let deadline = Instant::now() + PUBLISH_TIMEOUT.mul_f32(rand::random_range(1.0..2.0));
        let mut retry = Retry::contended();
        loop {
            // The head first: if it is the published version afterwards, it was the head then too.
            let head = self.committer.head(None).await?;
            let snapshot = manifest.latest().await?;
            let row = require_unchanged(&snapshot, &self.handle.entry).map_err(|_| dropped())?;
            let Some(pin) = read_version(row) else {
                // Stock readers take no pin for the latest version, so only an empty one may be that.
                write_first_version(&self.handle, &mut self.committer).await?;
                let row = self.handle.entry.clone();
                match manifest.commit(move |edit| repin(edit, &row, None, Some(1))).await {
                    Ok(()) | Err(Error::Conflict(Conflict::SlotTaken)) => continue,
                    Err(error) => return Err(error),
                }
            };
            match head.dataset.as_ref().map(|it| it.version_id()) {
                Some(version) if version == pin => return Ok((head, pin)),
                Some(version) if version > pin && Instant::now() >= deadline => {
                    return Ok((Box::pin(self.roll_back(&head, version, pin)).await?, pin));
                }
                None if Instant::now() >= deadline => return Err(dropped()),
                _ => retry.pause(Error::Conflict(Conflict::SlotTaken)).await?,
            }
        }
    }

    /// Follows the unpublished versions up to `last` with one that restores the published one.
    async fn roll_back(&mut self, head: &Head, last: u64, pin: u64) -> Result<Head> {
        let lost = || Error::Conflict(Conflict::SlotTaken);
        let store = self.handle.store()?;
        let published = match dataset::open_revision(&store, &Revision::at(pin)).await {
            Err(Error::VersionNotFound(_)) => return Err(lost()),
            published => published?.ok_or_else(dropped)?,
        };
        if dataset::is_sealed(published.manifest()) {
            return Err(Error::Conflict(Conflict::Sealed));
        }
        let mut ranges = unpublished(&published);
        ranges.push((pin + 1, last));
        if let [oldest, next, ..] = ranges[..]
            && ranges.len() > MAX_UNPUBLISHED_RANGES
        {
            ranges.splice(..2, [(oldest.0, next.1)]);
        }
        let mut restore = Proposal::of(lance_transaction::Operation::Restore { version: pin });
        let ranges = serde_json::json!(ranges).to_string();
        restore.conditions.notes.insert(UNPUBLISHED_KEY.into(), ranges);
        self.committer.try_commit(head, &mut restore).await?;
        let head = self.committer.head(None).await?;
        let is_own = head.dataset.as_ref().is_some_and(|it| it.version_id() == last + 1);
        is_own.then_some(head).ok_or_else(lost)
    }
}

/// Gives an unwritten partition a first version with no rows, unless another writer does.
pub async fn ensure_first_version(handle: &TableHandle) -> Result<()> {
    let store = handle.store()?;
    if store.is_written().await? {
        return Ok(());
    }
    write_first_version(handle, &mut Committer::lock(&store).await).await
}

async fn write_first_version(handle: &TableHandle, committer: &mut Committer) -> Result<()> {
    let layout = handle.layout().ok_or_else(only_declared)?;
    let mut pending = PendingCommit::new(handle.store()?, None, WriteMode::Create);
    pending.conditions.schema = Some(layout.schema.clone());
    pending.write(Rows::of(layout.arrow_schema.clone(), Vec::new())).await?;
    match committer.commit(None, &mut pending).await {
        Ok(_) | Err(Error::Conflict(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
