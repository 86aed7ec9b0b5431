//! Deferred requests: a job that sends its caller's request again when its turn comes.
//!
//! The routes that can be deferred are safe to repeat, and report their progress. What they do is
//! the same as for a caller who waits.

use async_trait::async_trait;
use serde_json::Map;

use super::Jobs;
use super::attempt::{Run, replaced};
use super::record::Status;
use super::task::{DeferredRequest, KeyTask};
use crate::auth::Scope;
use crate::catalog::{self, Target};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::progress::{Checkpoint, Journal, Progress};
use crate::storage::Location;

/// Its record is written again with each renewal of its lease.
const MAX_BODY_BYTES: usize = 1 << 20;
/// The only operations that can stop halfway and leave their work in order.
const STOPPABLE: [&str; 3] = ["CreateTableIndex", "CreateTableScalarIndex", "OptimizeTable"];

/// The target's one dataset, or else its namespace. Jobs at one location run in order.
fn location_of(target: &Target) -> Result<&Location> {
    if target.is_virtual() {
        return Ok(target.partitioned()?.view.manifest.root());
    }
    Ok(target.single_handle()?.location())
}

impl Jobs {
    /// Queues a request that has been authorized for `target`, and returns the job's id.
    pub async fn defer(
        &self,
        scope: &Scope,
        target: &Target,
        request: DeferredRequest,
    ) -> Result<String> {
        if request.body.len() > MAX_BODY_BYTES {
            return Err(Error::invalid(
                "a request of over 1 MiB cannot be a job; split it, or send it without Prefer",
            ));
        }
        let mut table = target.id.segments().to_vec();
        table.truncate(target.partitioned.as_ref().map_or(usize::MAX, |it| it.depth));
        self.add(scope, table, location_of(target)?, KeyTask::Request(request)).await
    }
}

impl Run {
    pub(super) async fn replay(&self, scope: Scope, request: DeferredRequest) -> Result<()> {
        let catalog = &self.jobs.catalog;
        let id = Id::new(request.id.clone(), request.selector.clone(), &catalog.limits)?;
        let is_stoppable = STOPPABLE.contains(&request.name.as_str());
        // What an earlier attempt has dropped is gone, and what has taken its name since must stay.
        let may_have_dropped = request.name == "DropTable" && self.job.attempts > 1;
        let run = async {
            let target = catalog::resolve_target(catalog, &scope, id, request.role).await?;
            if location_of(&target)?.path().as_ref() != self.job.location {
                return if may_have_dropped { Ok(Map::new()) } else { Err(replaced()) };
            }
            if !(is_stoppable && target.is_virtual()) {
                self.begin_commit().await?;
            }
            let progress = Progress::new(self.clone(), self.job.checkpoint());
            let result = (self.replay)(request, scope, progress.clone()).await?;
            progress.save().await.map(|()| result)
        };
        let result = match Box::pin(run).await {
            Err(Error::TableNotFound(_)) if may_have_dropped => Map::new(),
            result => result?,
        };
        let end = self.update(move |job| {
            job.result.clone_from(&result);
            job.end(Status::Succeeded);
        });
        end.await
    }
}

#[async_trait]
impl Journal for Run {
    async fn save(&self, checkpoint: Checkpoint) -> Result<()> {
        // As a conflict, so that a namespace's task which this stops is kept for the next runner.
        self.update(move |job| job.set_checkpoint(&checkpoint)).await.map_err(|error| match error {
            Error::InvalidState(cause) => Error::conflict(cause),
            other => other,
        })
    }
}
