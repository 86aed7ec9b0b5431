//! Starting a read again when the version that it opened is collected under it.
//!
//! A collected version and a damaged one both lack files. The collector moves a dataset's fence
//! before it deletes anything, so a read that fails while no fence moves has met damage.

use std::collections::HashMap;

use super::handle::TableHandle;
use super::target::Target;
use crate::dataset::Fence;
use crate::error::{Conflict, Error, Result};
use crate::retry::Retry;
use crate::runtime::try_map_concurrently;

const MAX_ATTEMPTS: u32 = 16;

/// The fence of each dataset of a target, by the id of its entry, unless it could not be read.
type Fences = HashMap<String, Option<Fence>>;

/// Runs `read`, and runs it again on the latest versions for as long as the collector overtakes it,
/// or without a damaged partition if the request allows that. `read` must have sent nothing to the
/// caller when it fails.
pub async fn read_with_restarts<T, F>(target: &Target, read: impl Fn(Target) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    loop {
        match read_past_collector(target, &read).await {
            Err(Error::Damaged(damage))
                if target.skips_damaged() && target.request.skipped.insert(&damage.partition) => {}
            outcome => return outcome,
        }
    }
}

async fn read_past_collector<T, F>(target: &Target, read: &impl Fn(Target) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut retry = Retry::attempts(MAX_ATTEMPTS);
    let mut current = target.clone();
    // Reading the fences visits every partition, so the first two restarts are made on trust.
    let mut is_first_restart = true;
    let mut fences_before: Option<Fences> = None;
    loop {
        let failure = match Box::pin(read(current)).await {
            Err(failure) if may_be_collected(target, &failure) => failure,
            outcome => return outcome,
        };
        retry.pause(failure.clone()).await?;
        current = Box::pin(refreshed(target)).await?;
        if std::mem::take(&mut is_first_restart) {
            continue;
        }
        let fences = Box::pin(read_fences(&current)).await?;
        let has_not_moved =
            |before: Fences| before.iter().all(|(id, fence)| fences.get(id) == Some(fence));
        if fences_before.is_some_and(has_not_moved) {
            return Err(failure);
        }
        fences_before = Some(fences);
    }
}

/// Runs work that is safe to repeat on a dataset's latest version. The handle of an atomic partition
/// names one version, so it is made anew, and again if that version is collected meanwhile.
pub async fn on_latest_version<T, F>(
    handle: &TableHandle,
    work: impl Fn(TableHandle) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut retry = Retry::attempts(MAX_ATTEMPTS);
    loop {
        let current = if handle.is_atomic() { handle.refreshed().await? } else { handle.clone() };
        match Box::pin(work(current)).await {
            Err(gone @ Error::VersionNotFound(_)) if handle.is_atomic() => {
                retry.pause(gone).await?;
            }
            outcome => return outcome,
        }
    }
}

fn may_be_collected(target: &Target, failure: &Error) -> bool {
    match failure {
        // An atomic partition is read at the version that was published when it was resolved.
        Error::VersionNotFound(_) => target.layout().is_some_and(|layout| layout.settings.atomic),
        other => other.is_missing_file(),
    }
}

async fn refreshed(target: &Target) -> Result<Target> {
    let target = target.refreshed().await?;
    // The target keeps its layout, which knows no partition of a newer spec.
    if let Some(view) = target.partitioned.as_ref().map(|partitioned| &partitioned.view)
        && !view.layout.is_current(view.snapshot.metadata())?
    {
        return Err(Error::Conflict(Conflict::LayoutChanging));
    }
    Ok(target)
}

async fn read_fences(target: &Target) -> Result<Fences> {
    let read = |handle: TableHandle| async move {
        Ok((handle.entry.id().to_owned(), handle.fence().await))
    };
    Ok(try_map_concurrently(target.handles(None)?, read).await?.into_iter().collect())
}
