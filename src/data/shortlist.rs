//! Finds the few partitions that a query's rows lie in, without keeping the others open.
//!
//! The query is then planned over those alone, at the versions that were opened here.

use std::collections::BTreeSet;

use datafusion::logical_expr::Expr;
use futures::TryStreamExt;

use super::open::{Opened, open_in_batches};
use crate::catalog::{TableHandle, Target};
use crate::dataset::MaskedDataset;
use crate::error::Result;
use crate::query::{self, DatasetSet, Query};
use crate::runtime::{MAX_CONCURRENCY, try_map_concurrently};

/// Up to this many partitions are simply all kept, since sifting them repeats some of the work.
const MAX_UNSIFTED: usize = 64;
/// The same for a search, whose winners are searched again with each further batch.
const MAX_UNSEARCHED: usize = 256;

pub fn dataset_set(target: &Target, opened: &Opened) -> Result<DatasetSet> {
    let layout = &target.partitioned()?.view.layout;
    Ok(DatasetSet {
        schema: layout.arrow_schema.clone(),
        members: opened.iter().map(|(_, masked)| masked.clone()).collect(),
        indexes: layout.settings.indexes.clone(),
        memory_bytes: target.catalog.limits.max_query_memory,
    })
}

/// The first partitions that together have `wanted` rows which pass `filter`.
pub async fn for_scan(target: &Target, filter: Option<&Expr>, wanted: u64) -> Result<Opened> {
    let mut batches = open_in_batches(target, filter);
    let (mut kept, mut unsifted) = (Vec::new(), Vec::new());
    let mut rows = 0;
    while rows < wanted
        && let Some(batch) = batches.try_next().await?
    {
        unsifted.extend(batch);
        let is_free = filter.is_none() && unsifted.iter().all(|(_, it)| it.mask.is_none());
        while (is_free || unsifted.len() > MAX_UNSIFTED) && !unsifted.is_empty() && rows < wanted {
            let next: Vec<_> = unsifted.drain(..unsifted.len().min(MAX_CONCURRENCY)).collect();
            let missing = wanted - rows;
            let count = |(handle, masked): (TableHandle, MaskedDataset)| async move {
                let count = masked.guard(count_up_to(&masked, filter, missing)).await?;
                Ok((count, (handle, masked)))
            };
            for (count, opened) in try_map_concurrently(next, count).await? {
                rows += count;
                kept.extend(Some(opened).filter(|_| count > 0));
            }
        }
    }
    kept.append(&mut unsifted);
    Ok(kept)
}

/// How many rows pass, or some number from `enough` up.
async fn count_up_to(input: &MaskedDataset, filter: Option<&Expr>, enough: u64) -> Result<u64> {
    if filter.is_none() && input.mask.is_none() {
        return input.count(None).await;
    }
    let mut batches = input.scan_rows(input.dataset.scan(), filter, |_| false).await?;
    let mut rows = 0;
    while rows < enough
        && let Some(batch) = batches.try_next().await?
    {
        rows += batch.num_rows() as u64;
    }
    Ok(rows)
}

pub async fn count_each(members: Vec<MaskedDataset>, filter: Option<&Expr>) -> Result<Vec<u64>> {
    let count = |masked: MaskedDataset| async move { masked.guard(masked.count(filter)).await };
    try_map_concurrently(members, count).await
}

/// The partitions that have the nearest rows. If `query` leaves its metric to their indexes, it is
/// given the one that they were compared by.
pub async fn for_search(
    target: &Target,
    filter: Option<&Expr>,
    query: &mut Query,
) -> Result<Opened> {
    'compare: loop {
        let mut batches = open_in_batches(target, filter);
        let mut kept = Vec::new();
        // How many partitions won the last comparison, once there has been one.
        let mut winners = None;
        loop {
            let batch = batches.try_next().await?;
            let is_last = batch.is_none();
            kept.extend(batch.into_iter().flatten());
            if kept.len() > MAX_UNSEARCHED + 2 * winners.unwrap_or(0)
                || (is_last && winners.is_some())
            {
                let (positions, metric) =
                    query::nearest_inputs(&dataset_set(target, &kept)?, query).await?;
                if let Some(nearest) =
                    query.nearest.as_mut().filter(|it| it.distance_type != metric)
                {
                    nearest.distance_type = metric;
                    if winners.is_some() {
                        continue 'compare;
                    }
                }
                kept = at_positions(kept, &positions);
                winners = Some(kept.len());
            }
            if is_last {
                return Ok(kept);
            }
        }
    }
}

fn at_positions(opened: Opened, positions: &BTreeSet<usize>) -> Opened {
    opened.into_iter().enumerate().filter(|(at, _)| positions.contains(at)).map(|it| it.1).collect()
}
