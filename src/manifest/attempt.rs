//! Writes a draft as exactly version N+1, or not at all, and finds out which it was.
//!
//! A commit takes two round trips: the data and deletion files, then a put-if-absent of the
//! version's file. Everything else runs beside those or after the callers have their answers.

use std::sync::Arc;

use futures::future::{join_all, join3};

use super::folder::{Folder, Tag};
use super::lock::Turn;
use super::pending::Draft;
use super::tracker::{Moment, Tracker, View};
use super::version::Version;
use crate::error::{Error, Result};

/// How often the version's file is sent while storage neither takes it nor shows another.
const SENDS: usize = 2;

pub(super) enum Landing {
    Won,
    /// The draft is not committed and never will be.
    Lost,
}

/// After an error the draft may or may not be committed.
pub(super) async fn land(
    tracker: &Arc<Tracker>,
    turn: &mut Turn,
    base: &View,
    draft: &Draft,
) -> Result<Landing> {
    let folder = &tracker.folder;
    let files = draft.files.iter();
    let writes = join_all(files.map(|(path, bytes)| folder.put(path, bytes.clone())));
    let (written, intact, ()) = join3(writes, tracker.is_intact(base), turn.look()).await;
    let confirmed = match written.into_iter().collect::<Result<()>>().and(intact) {
        Ok(true) if tracker.within_lease(base.confirmed) => Ok(Some(base.clone())),
        // A batch that took long to draft is still good if nothing was committed meanwhile.
        Ok(intact) => tracker.relist().await.map(|now| {
            let same = now.version.number() == base.version.number() && now.tag.matches(&base.tag);
            (intact && same).then_some(now)
        }),
        Err(error) => Err(error),
    };
    let Ok(Some(base)) = &confirmed else {
        discard_files(folder, draft);
        return confirmed.map(|_| Landing::Lost);
    };

    let sent = Moment::now();
    tracker.set_in_flight(Some((draft.bytes.clone(), draft.version.clone())));
    let outcome = create_version(tracker, base, draft).await;
    if let Ok(Some(tag)) = &outcome {
        let committed = View::new(draft.version.clone(), tag.clone(), sent);
        tracker.publish(Some(&base.version), committed);
    }
    tracker.set_in_flight(None);
    if outcome?.is_none() {
        discard_files(folder, draft);
        return Ok(Landing::Lost);
    }
    let (tracker, committed) = (tracker.clone(), draft.version.clone());
    tokio::spawn(withdraw_if_orphaned(tracker, base.clone(), committed));
    Ok(Landing::Won)
}

/// The tag of the version's file if it is ours, or `None` if it is another writer's.
async fn create_version(tracker: &Tracker, base: &View, draft: &Draft) -> Result<Option<Tag>> {
    let folder = &tracker.folder;
    let (naming, number) = (draft.version.naming, draft.version.number());
    let path = folder.version_path(naming, number);
    let mut cause = Error::Unavailable("a write was refused for a file that is absent".into());
    for _ in 0..SENDS {
        let ours = match folder.create(&path, draft.bytes.clone()).await {
            Ok(Some(tag)) => Some(tag),
            // A file on a disk can be visible although syncing it failed.
            Err(error) if folder.is_local() => return Err(error),
            refused => {
                cause = refused.err().unwrap_or(cause);
                match folder.get(&path).await? {
                    Some((bytes, tag)) => (bytes == draft.bytes).then_some(tag),
                    None if tracker.within_lease(base.confirmed) => continue,
                    None => break,
                }
            }
        };
        // After so long, the real N+1 may have been pruned, and the file there now means nothing.
        if !tracker.within_lease(base.confirmed)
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

fn discard_files(folder: &Folder, draft: &Draft) {
    let paths = draft.files.iter().map(|(path, _)| path.clone()).collect();
    let folder = folder.clone();
    tokio::spawn(async move { folder.discard(paths).await });
}

/// The folder can be deleted between the check that it is intact and the commit. The commit then
/// counts as made just before, and its version, which lacks its files, must not stay behind.
async fn withdraw_if_orphaned(tracker: Arc<Tracker>, base: View, ours: Arc<Version>) -> Result<()> {
    if tracker.is_intact(&base).await? {
        return Ok(());
    }
    let folder = &tracker.folder;
    for path in folder.files_of(&ours.stored) {
        if folder.head(&path).await?.is_none() && tracker.within_lease(base.confirmed) {
            let version = folder.version_path(ours.naming, ours.number());
            folder.delete(vec![version]).await?;
            return tracker.relist().await.map(drop);
        }
    }
    Ok(())
}
