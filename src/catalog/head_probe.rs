//! Resolves an id and finds its partition's head in one round trip.
//!
//! The catalog in memory says which partition the id probably names, and that partition is probed
//! along with the catalog. If the namespace turns out to be unchanged, the order of the probes
//! makes no difference. In any other case the answer about the head is thrown away.

use std::sync::Arc;
use std::time::Duration;

use lance::Dataset;

use super::Catalog;
use super::resolve::{Resolved, resolve_id, resolve_in_memory};
use super::target::{Target, partitioned_target, resolve_target, target_of};
use crate::auth::{Role, Scope};
use crate::error::Result;
use crate::id::Id;

/// Like [`resolve_target`], for a request that is about to open the latest version. A reader's may be
/// as old as `--max-staleness` allows.
pub async fn resolve_with_head(
    catalog: &Arc<Catalog>,
    scope: &Scope,
    id: Id,
    role: Role,
) -> Result<Target> {
    let Some(guess) = guess_partition(catalog, scope, &id, role).await else {
        return resolve_target(catalog, scope, id, role).await;
    };
    let handle = guess.single_handle()?;
    let store = handle.store()?;
    let max_age = if role == Role::Reader { catalog.max_staleness } else { Duration::ZERO };
    let (resolved, head) =
        tokio::join!(resolve_id(catalog, scope, &id, role), store.confirm_latest(max_age));
    let guessed = &guess.partitioned()?.view.snapshot;
    match resolved? {
        Resolved::Partitioned(now) if Arc::ptr_eq(&now.view.snapshot, guessed) => {
            let is_usable = |head: &Arc<Dataset>| {
                handle.require_schema(head).is_ok() || handle.missing_late_columns(head) > 0
            };
            let head = head.filter(is_usable);
            Ok(guess.with_head(head))
        }
        resolved => target_of(catalog, scope, id, resolved, role).await,
    }
}

/// The target as of the catalog in memory, if that is one partition whose head alone says what its
/// rows are. This asks storage nothing.
async fn guess_partition(
    catalog: &Arc<Catalog>,
    scope: &Scope,
    id: &Id,
    role: Role,
) -> Option<Target> {
    let mounted = resolve_in_memory(catalog, id).filter(|it| !it.view.layout.has_evolved())?;
    let target = partitioned_target(catalog, scope, id.clone(), mounted, role).await.ok()?;
    let is_plain = !target.is_virtual() && target.single_handle().ok()?.takes_direct_writes();
    is_plain.then_some(target)
}
