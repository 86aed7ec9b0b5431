//! Compacting, indexing and pruning one table or partition.

use std::time::Duration;

use crate::catalog::{TableHandle, Target};
use crate::data;
use crate::dataset::{self, Effort, OptimizePlan, Optimized, Revision};
use crate::error::Result;
use crate::runtime::run_build;

/// Merges logs, compacts, updates indexes and prunes versions older than `retention`.
pub async fn optimize(target: &Target, retention: Duration) -> Result<Optimized> {
    let mut done = Vec::new();
    for handle in target.whole_handles()? {
        handle.require_unpinned()?;
        done.push(compact_and_index(&handle, Effort::Everything).await?);
        done.push(prune_versions(&handle, retention).await?);
    }
    Ok(done.into_iter().sum())
}

pub async fn compact_and_index(handle: &TableHandle, effort: Effort) -> Result<Optimized> {
    let turn = handle.store()?.optimize_lock.clone();
    let turn = match effort {
        Effort::Everything => {
            data::merge_wal(handle).await?;
            turn.lock_owned().await
        }
        Effort::Due => {
            let Ok(turn) = turn.try_lock_owned() else { return Ok(Optimized::default()) };
            turn
        }
    };
    let handle = handle.refreshed().await?;
    let wanted = handle.layout().map(|it| it.settings.indexes.clone()).unwrap_or_default();
    let Some(head) = handle.head().await?.filter(|it| !dataset::is_sealed(it.manifest())) else {
        return Ok(Optimized::default());
    };
    if handle.require_unpinned().is_err()
        || OptimizePlan::of(&head, &wanted, effort).await?.is_empty()
    {
        return Ok(Optimized::default());
    }
    let work = async move {
        let (wanted, _turn) = (&wanted, turn);
        let run = |mut dataset| async move {
            let done = OptimizePlan::of(&dataset, wanted, effort).await?.run(&mut dataset).await?;
            Ok((dataset, done))
        };
        Ok(handle
            .store()?
            .rewrite(data::commit_with_lance(&handle, &Revision::default(), run))
            .await?
            .1)
    };
    run_build(work).await
}

pub async fn prune_versions(handle: &TableHandle, retention: Duration) -> Result<Optimized> {
    let handle = handle.refreshed().await?;
    match handle.open(&Revision::default()).await? {
        Some(current) if handle.require_unpinned().is_ok() => {
            dataset::prune(&*handle.store()?, &current, retention).await
        }
        _ => Ok(Optimized::default()),
    }
}
