//! Opens the partitions of a target. Each selected row is in exactly one of them, even while a
//! repartition is moving it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use datafusion::logical_expr::Expr;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::catalog::{self, GC_GRACE, NamespaceView, Partitioned, TableHandle, Target};
use crate::dataset::{Depth, MaskedDataset, Revision};
use crate::error::{Conflict, Error, Result};
use crate::format::TOOK_KEY;
use crate::partition::{Origin, tree};
use crate::retry::Retry;
use crate::runtime::try_map_concurrently;

pub type Opened = Vec<(TableHandle, MaskedDataset)>;

/// Opens what [`open_partitions`] does, a batch at a time, so that the caller can stop early or
/// keep few. While an older spec has partitions, all come in one batch.
pub fn open_in_batches<'a>(
    target: &'a Target,
    filter: Option<&'a Expr>,
) -> BoxStream<'a, Result<Opened>> {
    let has_older = |view: &NamespaceView| {
        view.layout.specs().skip(1).any(|spec| tree::has_partitions(&view.snapshot, spec))
    };
    let Some(view) = target.partitioned.as_ref().map(|it| &it.view).filter(|it| !has_older(it))
    else {
        return stream::once(open_partitions(target, filter)).boxed();
    };
    let began = Instant::now();
    let require_same_spec = async move {
        // By then a repartition that began meanwhile can have left a folder that looks unwritten.
        if began.elapsed() > GC_GRACE / 2
            && view.refreshed().await?.layout.newest.id != view.layout.newest.id
        {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        Ok(Vec::new())
    };
    let opened = target.walk(filter, None).and_then(move |handles| open_batch(target, handles));
    opened.chain(stream::once(require_same_spec)).boxed()
}

async fn open_batch(target: &Target, handles: Vec<TableHandle>) -> Result<Opened> {
    let read = |handle: TableHandle| async move {
        if is_left_out(target, &handle).await? {
            return Ok(None);
        }
        let masked = handle.guard(handle.read(&Revision::default())).await?;
        Ok(masked.map(|masked| (handle, masked)))
    };
    Ok(try_map_concurrently(handles, read).await?.into_iter().flatten().collect())
}

/// Opens those of [`Target::handles`] that have been written. It starts over if a repartition
/// removes one of them meanwhile, since its rows may have gone to a partition that is open already.
pub async fn open_partitions(target: &Target, filter: Option<&Expr>) -> Result<Opened> {
    let mut batches = target.walk(filter, None);
    let mut retry = Retry::contended();
    loop {
        let mut older = Vec::new();
        let open_all = async {
            let mut opened = Vec::new();
            while let Some(handles) = batches.try_next().await? {
                older.extend(
                    handles.iter().filter(|it| it.is_of_older_spec()).map(|it| it.entry.clone()),
                );
                opened.extend(open_batch(target, handles).await?);
            }
            Ok(opened)
        };
        let opened: Result<Opened> = open_all.await;
        let Some(Partitioned { view, selection, .. }) =
            target.partitioned.as_ref().filter(|_| target.is_virtual() && !older.is_empty())
        else {
            return opened;
        };
        let snapshot = view.manifest.latest().await?;
        if older.iter().all(|entry| snapshot.get(entry.id()).is_some()) {
            return without_moved_rows(opened?);
        }
        retry.pause(Error::Conflict(Conflict::Sealed)).await?;
        let view = NamespaceView { snapshot: view.manifest.latest().await?, ..view.clone() };
        if !view.layout.is_current(view.snapshot.metadata())? {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        batches =
            catalog::system_target(&target.catalog, view, selection.clone()).walk(filter, None);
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
fn without_moved_rows(mut opened: Opened) -> Result<Opened> {
    let moved_from = |(handle, masked): &(TableHandle, MaskedDataset)| {
        let partition_of = handle.partition_of.as_ref().filter(|_| !handle.is_of_older_spec())?;
        Some((masked.dataset.config().get(TOOK_KEY)?.clone(), partition_of.values.clone()))
    };
    let mut destinations: HashMap<_, HashSet<_>> = HashMap::new();
    for (source, values) in opened.iter().filter_map(moved_from) {
        destinations.entry(source).or_default().insert(values);
    }
    for (handle, masked) in opened.iter_mut().filter(|(handle, _)| handle.is_of_older_spec()) {
        let taken = destinations.remove(handle.entry.id()).unwrap_or_default();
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
