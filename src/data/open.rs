//! Opens the partitions of a target. Each selected row is in exactly one of them, even while a
//! repartition is moving it.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::logical_expr::Expr;

use crate::catalog::{self, NamespaceView, Partitioned, TableHandle, Target};
use crate::dataset::{Depth, MaskedDataset, Revision};
use crate::error::{Conflict, Error, Result};
use crate::format::TOOK_KEY;
use crate::partition::Origin;
use crate::retry::Retry;
use crate::runtime::try_map_concurrently;

/// Opens those of [`Target::handles`] that have been written. It starts over if a repartition
/// removes one of them meanwhile, since its rows may have gone to a partition that is open already.
pub async fn open_partitions(
    target: &Target,
    filter: Option<&Expr>,
) -> Result<Vec<(TableHandle, MaskedDataset)>> {
    let mut handles = target.handles(filter)?;
    let mut retry = Retry::contended();
    loop {
        let read = |handle: TableHandle| async move {
            if is_left_out(target, &handle).await? {
                return Ok(None);
            }
            let masked = handle.guard(handle.read(&Revision::default())).await?;
            Ok(masked.map(|masked| (handle, masked)))
        };
        let older: Vec<_> =
            handles.iter().filter(|it| it.is_of_older_spec()).map(|it| it.entry.clone()).collect();
        let opened = try_map_concurrently(handles, read).await;
        let Some(Partitioned { view, selection, .. }) =
            target.partitioned.as_ref().filter(|_| target.is_virtual() && !older.is_empty())
        else {
            return Ok(opened?.into_iter().flatten().collect());
        };
        let snapshot = view.manifest.latest().await?;
        if older.iter().all(|entry| snapshot.get(entry.id()).is_some()) {
            return without_moved_rows(opened?.into_iter().flatten().collect());
        }
        retry.pause(Error::Conflict(Conflict::Sealed)).await?;
        let view = NamespaceView { snapshot: view.manifest.latest().await?, ..view.clone() };
        if !view.layout.is_current(view.snapshot.metadata())? {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        handles = catalog::selected_handles(&target.catalog, &view, selection, filter)?;
    }
}

/// Whether a read that skips damaged partitions skips this one. Its files are looked for first,
/// since a reply that has begun cannot start again without it.
async fn is_left_out(target: &Target, handle: &TableHandle) -> Result<bool> {
    if !target.skips_damaged() {
        return Ok(false);
    }
    let skipped = &target.request.skipped;
    if skipped.contains(handle.entry.id()) {
        return Ok(true);
    }
    match Box::pin(handle.diagnose(Depth::Files)).await {
        Err(Error::Conflict(_)) => Ok(false),
        verdict => Ok(skipped.pass_over(verdict)?.is_none()),
    }
}

/// In a partition that is being moved, hides the rows that their new partitions already have.
fn without_moved_rows(
    mut opened: Vec<(TableHandle, MaskedDataset)>,
) -> Result<Vec<(TableHandle, MaskedDataset)>> {
    let moved_from = |(handle, masked): &(TableHandle, MaskedDataset)| {
        let partition_of = handle.partition_of.as_ref().filter(|_| !handle.is_of_older_spec())?;
        Some((masked.dataset.config().get(TOOK_KEY)?.clone(), partition_of.values.clone()))
    };
    let destinations: Vec<_> = opened.iter().filter_map(moved_from).collect();
    for (handle, masked) in opened.iter_mut().filter(|(handle, _)| handle.is_of_older_spec()) {
        let own = destinations.iter().filter(|(source, _)| source == handle.entry.id());
        let taken: HashSet<_> = own.map(|(_, values)| values.clone()).collect();
        if let Some(partition_of) = handle.partition_of.as_ref().filter(|_| !taken.is_empty()) {
            let origin = Origin::new(
                partition_of.view.layout.clone(),
                partition_of.spec,
                &partition_of.values,
            )?;
            masked.mask = Some(Arc::new(origin.rest(taken, handle.filter.clone())));
        }
    }
    Ok(opened)
}
