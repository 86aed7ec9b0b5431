//! Opening the partitions of a target, so that each selected row is in exactly one of them.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::logical_expr::Expr;

use crate::catalog::{self, NamespaceView, Partitioned, TableHandle, Target};
use crate::dataset::{MaskedDataset, Revision};
use crate::error::{Conflict, Error, Result};
use crate::format::TOOK_KEY;
use crate::partition::Origin;
use crate::runtime::try_map_concurrently;

/// How often a read starts over because a partition was moved while it was opening the others.
const MAX_RESTARTS: usize = 32;

/// Opens the written datasets among [`Target::parts`], with each row in exactly one of them.
pub async fn open_partitions(
    target: &Target,
    filter: Option<&Expr>,
) -> Result<Vec<(TableHandle, MaskedDataset)>> {
    let mut handles = target.handles(filter)?;
    for _ in 0..MAX_RESTARTS {
        let read = |handle: TableHandle| async move {
            Ok(handle.read(&Revision::default()).await?.map(|masked| (handle, masked)))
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
        if older.iter().all(|row| snapshot.get(row.id()).is_some()) {
            return without_moved_rows(opened?.into_iter().flatten().collect());
        }
        if !view.layout.is_current(snapshot.metadata())? {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        handles = catalog::selected_handles(
            &target.catalog,
            &NamespaceView { snapshot, ..view.clone() },
            selection,
            filter,
        )?;
    }
    Err(Error::Conflict(Conflict::Sealed))
}

/// Hides the rows of a partition that is being moved which their new partitions already have.
fn without_moved_rows(
    mut opened: Vec<(TableHandle, MaskedDataset)>,
) -> Result<Vec<(TableHandle, MaskedDataset)>> {
    let took = |(handle, masked): &(TableHandle, MaskedDataset)| {
        let partition_of = handle.partition_of.as_ref().filter(|_| !handle.is_of_older_spec())?;
        Some((masked.dataset.config().get(TOOK_KEY)?.clone(), partition_of.values.clone()))
    };
    let takers: Vec<_> = opened.iter().filter_map(took).collect();
    for (handle, masked) in opened.iter_mut().filter(|(handle, _)| handle.is_of_older_spec()) {
        let own = takers.iter().filter(|(source, _)| source == handle.entry.id());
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
