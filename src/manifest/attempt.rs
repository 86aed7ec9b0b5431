//! One attempt to commit a [`PendingCommit`]: it becomes exactly version N+1, or nothing.
//!
//! An attempt takes two round trips: the data and deletion files, then a put-if-absent of the
//! version file. Other requests run alongside those, or after the callers have their replies.

use std::sync::Arc;

use futures::future::{join_all, join3};

use super::folder::{ETag, Folder};
use super::lock::AdvisoryLock;
use super::pending::PendingCommit;
use super::tracker::{HeadView, Moment, Tracker};
use super::version::Version;
use crate::error::{Error, Result};

/// How often the version file is put, when the put fails and no file is found at its path.
const MAX_PUT_ATTEMPTS: usize = 2;

pub(super) enum CommitOutcome {
    Committed,
    /// Another writer changed the manifest first. This attempt is not committed and never will be.
    Conflict,
}

/// Writes `pending` as the version after `base`. After an error it may or may not be committed.
pub(super) async fn try_commit(
    tracker: &Arc<Tracker>,
    lock: &mut AdvisoryLock,
    base: &HeadView,
    pending: &PendingCommit,
) -> Result<CommitOutcome> {
    let folder = &tracker.folder;
    let files = pending.files.iter();
    let writes = join_all(files.map(|(path, bytes)| folder.put(path, bytes.clone())));
    let (written, still_stored, ()) =
        join3(writes, tracker.is_still_stored(base), lock.check_contention()).await;
    let checked_base = match written.into_iter().collect::<Result<()>>().and(still_stored) {
        Ok(true) if tracker.within_lease(base.confirmed_at) => Ok(Some(base.clone())),
        // The base is gone, or its lease ran out while the batch was prepared. The attempt can go
        // on only if a listing shows that the base is still the latest version.
        Ok(still_stored) => tracker.relist().await.map(|now| {
            let same =
                now.version.number() == base.version.number() && now.e_tag.matches(&base.e_tag);
            (still_stored && same).then_some(now)
        }),
        Err(error) => Err(error),
    };
    let Ok(Some(base)) = &checked_base else {
        discard_files(folder, pending);
        return checked_base.map(|_| CommitOutcome::Conflict);
    };

    let sent = Moment::now();
    tracker.set_in_flight(Some((pending.bytes.clone(), pending.version.clone())));
    let outcome = create_version(tracker, base, pending).await;
    if let Ok(Some(e_tag)) = &outcome {
        let committed = HeadView::new(pending.version.clone(), e_tag.clone(), sent);
        tracker.publish(Some(&base.version), committed);
    }
    tracker.set_in_flight(None);
    if outcome?.is_none() {
        discard_files(folder, pending);
        return Ok(CommitOutcome::Conflict);
    }
    let tracker = tracker.clone();
    let committed = pending.version.clone();
    tokio::spawn(roll_back_if_orphaned(tracker, base.clone(), committed));
    Ok(CommitOutcome::Committed)
}

/// Puts the version file if it is absent. Returns its ETag, or `None` if another writer's is there.
async fn create_version(
    tracker: &Tracker,
    base: &HeadView,
    pending: &PendingCommit,
) -> Result<Option<ETag>> {
    let folder = &tracker.folder;
    let naming = pending.version.naming;
    let number = pending.version.number();
    let path = folder.version_path(naming, number);
    let mut cause = Error::Unavailable("a write was refused for a file that is absent".into());
    for _ in 0..MAX_PUT_ATTEMPTS {
        let ours = match folder.create(&path, pending.bytes.clone()).await {
            Ok(Some(e_tag)) => Some(e_tag),
            // A file on a disk can be visible although syncing it failed.
            Err(error) if folder.is_local() => return Err(error),
            refused => {
                cause = refused.err().unwrap_or(cause);
                match folder.get(&path).await? {
                    Some((bytes, e_tag)) => (bytes == pending.bytes).then_some(e_tag),
                    None if tracker.within_lease(base.confirmed_at) => continue,
                    None => break,
                }
            }
        };
        // Past the lease, another writer's N+1 may have been committed and pruned already. The file
        // at this path then counts only if it is the latest version.
        if !tracker.within_lease(base.confirmed_at)
            && folder.list_latest().await? != Some((naming, number))
        {
            return Err(Error::Unavailable(
                "a commit outlasted the retention window, and its outcome is unknown".into(),
            ));
        }
        return Ok(ours);
    }
    Err(cause)
}

fn discard_files(folder: &Folder, pending: &PendingCommit) {
    let paths = pending.files.iter().map(|(path, _)| path.clone()).collect();
    let folder = folder.clone();
    tokio::spawn(async move { folder.discard(paths).await });
}

/// Deletes our new version if its files are missing, which happens when the folder is deleted just
/// before the version file is put. The commit then counts as made before the deletion.
async fn roll_back_if_orphaned(
    tracker: Arc<Tracker>,
    base: HeadView,
    ours: Arc<Version>,
) -> Result<()> {
    if tracker.is_still_stored(&base).await? {
        return Ok(());
    }
    let folder = &tracker.folder;
    for path in folder.files_of(&ours.stored) {
        if folder.head(&path).await?.is_none() && tracker.within_lease(base.confirmed_at) {
            let version = folder.version_path(ours.naming, ours.number());
            folder.delete(vec![version]).await?;
            return tracker.relist().await.map(drop);
        }
    }
    Ok(())
}
