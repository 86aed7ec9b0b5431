//! Opening a dataset at a version, a tag or a branch.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::refs::Ref;

use super::lance_compat::found;
use super::refs::read_tag;
use super::revision::Revision;
use super::store::DatasetStore;
use crate::error::{Error, Result};
use crate::runtime::catch_panic;

/// Opens a revision. It is `None` only for the latest version of a table that is not yet written.
pub async fn open_revision(
    store: &DatasetStore,
    revision: &Revision,
) -> Result<Option<Arc<Dataset>>> {
    if revision.branch.is_some() && revision.version.is_none() {
        let head = store.latest_of(revision.branch.as_deref()).await?;
        return head.ok_or_else(|| revision.not_found()).map(Some);
    }
    let latest = store.latest().await?;
    if revision.is_latest() {
        return Ok(latest);
    }
    if latest.as_ref().is_some_and(|it| *revision == Revision::at(it.version_id())) {
        return Ok(latest);
    }
    let reference = match &revision.tag {
        Some(name) => {
            let tag = read_tag(store, name).await?;
            Ref::Version(tag.branch, Some(tag.version))
        }
        None => Ref::Version(revision.branch.clone(), revision.version),
    };
    let latest = latest.ok_or_else(|| revision.not_found())?;
    match catch_panic(async { found(latest.checkout_version(reference).await) }).await? {
        Some(dataset) => store.keep(dataset).map(Some),
        None => Err(why_missing(store, revision).await),
    }
}

/// The error for a revision that is not there: its branch may be what is missing.
pub async fn why_missing(store: &DatasetStore, revision: &Revision) -> Error {
    let branch = store.require_branch(revision.branch.as_deref()).await;
    branch.err().unwrap_or_else(|| revision.not_found())
}
