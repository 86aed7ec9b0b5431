//! Changing a target's rows. No change may move a row out of its partition.
//!
//! Lance changes one whole dataset by itself. Anything else is staged for each partition first.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::StreamExt;

use super::commit::open_for_lance;
use super::fanout_writer::FanoutWriter;
use super::insert::write_empty;
use super::partition_writer::Change;
use crate::catalog::{Properties, Target, check_properties, set_properties};
use crate::dataset::{
    self, CommitInfo, Merge, MergePlan, Revision, RowCounts, RowMask, Rows, Update, UpdatePlan,
};
use crate::error::{Error, Result};
use crate::partition;
use crate::sql::Filter;

fn is_staged(target: &Target, branch: &Revision) -> bool {
    let is_atomic = target.layout().is_some_and(|layout| layout.settings.atomic);
    branch.is_latest() && (target.is_virtual() || is_atomic)
}

async fn open_for_mutation(target: &Target, branch: &Revision) -> Result<Arc<lance::Dataset>> {
    let handle = target.single_handle()?;
    let dataset = open_for_lance(&handle, branch).await?;
    dataset::require_merged_wal(&*handle.store()?, &dataset).await?;
    target.catalog.written.note(handle);
    Ok(Arc::new(dataset))
}

/// Runs to its end even if the caller hangs up, which would leave some partitions changed.
async fn apply_to_partitions(target: &Target, change: Change) -> Result<(CommitInfo, RowCounts)> {
    let owned = target.clone();
    let write = async move { FanoutWriter::new(&owned, &change)?.write(None).await };
    let written = tokio::spawn(Box::pin(write)).await??;
    let version = match (written.first(), target.single_handle()) {
        (Some(only), _) if !target.is_virtual() => only.version,
        (_, Ok(handle)) => handle.pinned().version.unwrap_or(1),
        _ => target.nominal_version(),
    };
    Ok((CommitInfo { version, transaction_id: None }, written.iter().map(|it| it.counts).sum()))
}

/// Gives the commit and the number of rows changed.
pub async fn update(
    target: &Target,
    branch: &Revision,
    update: &Update,
    properties: Properties,
) -> Result<(CommitInfo, u64)> {
    check_properties(&properties)?;
    if !target.is_virtual() || !properties.is_empty() {
        target.single_handle()?;
    }
    let mut staged = None;
    if let Some((layout, selection)) = target.layout().zip(target.selection()) {
        // Only the staged way sees the new values before they are committed.
        let is_key = |name: &str| {
            let column = layout.schema.field_case_insensitive(name).map(|field| &*field.name);
            column.is_some_and(|column| selection.rows().columns().contains(&column))
        };
        let sets_a_key = update.values.iter().any(|(name, _)| is_key(name));
        if sets_a_key && !branch.is_latest() {
            return Err(Error::invalid(
                "key columns cannot be updated on a branch; leave them out",
            ));
        }
        if sets_a_key || is_staged(target, branch) {
            staged = Some(UpdatePlan::new(update, &layout.schema)?);
        }
    }
    let done = match staged {
        Some(update) => apply_to_partitions(target, Change::Update(update))
            .await
            .map(|(commit, it)| (commit, it.updated))?,
        None => update.run(open_for_mutation(target, branch).await?).await?,
    };
    if !properties.is_empty() {
        let manifest =
            target.partitioned.as_ref().map_or(target.catalog.manifest(), |it| &it.view.manifest);
        set_properties(manifest, target.single_handle()?.clone(), properties).await?;
    }
    Ok(done)
}

/// Gives the commit and the number of rows deleted.
pub async fn delete(
    target: &Target,
    branch: &Revision,
    filter: &Filter,
) -> Result<(CommitInfo, u64)> {
    if !is_staged(target, branch) {
        return dataset::delete(open_for_mutation(target, branch).await?, filter).await;
    }
    target.require_exists(branch).await?;
    delete_staged(target, filter).await
}

/// A delete from partitions, which leaves its filter in no file.
pub async fn delete_staged(target: &Target, filter: &Filter) -> Result<(CommitInfo, u64)> {
    let filter = filter.bind(&target.partitioned()?.view.layout.arrow_schema)?;
    apply_to_partitions(target, Change::Delete(Some(filter)))
        .await
        .map(|(commit, counts)| (commit, counts.deleted))
}

pub async fn merge(
    target: &Target,
    branch: &Revision,
    merge: &Merge,
    rows: Rows,
) -> Result<(CommitInfo, RowCounts)> {
    if is_staged(target, branch) {
        return merge_staged(target, merge, rows).await;
    }
    let is_unwritten = match target.single_handle() {
        Ok(handle) => handle.open(branch).await?.is_none(),
        Err(Error::TableNotFound(_)) if branch.is_latest() => true,
        Err(refusal) => return Err(refusal),
    };
    if is_unwritten {
        return merge_into_nothing(target, merge, rows).await;
    }
    merge.run(open_for_mutation(target, branch).await?, own_rows(target, rows)?).await
}

/// A merge into partitions that is worked out again whenever another writer came first.
pub async fn merge_staged(
    target: &Target,
    merge: &Merge,
    rows: Rows,
) -> Result<(CommitInfo, RowCounts)> {
    let layout = &target.partitioned()?.view.layout;
    let rows =
        dataset::gather(own_rows(target, rows)?, target.catalog.limits.max_batch_bytes).await?;
    apply_to_partitions(
        target,
        Change::Merge(Box::new(MergePlan::new(merge, &layout.schema, rows)?)),
    )
    .await
}

/// Writes the first version with no rows, so that merges which race for it still match.
async fn merge_into_nothing(
    target: &Target,
    merge: &Merge,
    rows: Rows,
) -> Result<(CommitInfo, RowCounts)> {
    let rows = own_rows(target, rows)?;
    // A dry run first, so that a merge that cannot work creates nothing.
    let schema = target.layout().map_or(&rows.schema, |layout| &layout.arrow_schema);
    let no_rows = Rows::of(rows.schema.clone(), Vec::new());
    merge.run(Arc::new(dataset::empty_dataset(schema).await?), no_rows).await?;
    let handle = write_empty(target, rows.schema.clone()).await?;
    merge.run(Arc::new(open_for_lance(&handle, &Revision::default()).await?), rows).await
}

/// Fills in and checks the key columns of rows, and adds no other column.
pub fn own_rows(target: &Target, rows: Rows) -> Result<Rows> {
    let Some(partitioned) = &target.partitioned else {
        return Ok(rows);
    };
    let (layout, selection) = (partitioned.view.layout.clone(), partitioned.selection.clone());
    let keys: BTreeSet<_> = selection.rows().columns().into_iter().collect();
    let fields = layout.arrow_schema.fields().iter().enumerate();
    let kept = fields.filter(|(_, field)| {
        keys.contains(field.name().as_str()) || rows.schema.index_of(field.name()).is_ok()
    });
    let schema = Arc::new(
        layout.arrow_schema.project(&kept.map(|(position, _)| position).collect::<Vec<_>>())?,
    );
    let admit = {
        let (schema, limits) = (schema.clone(), target.catalog.limits);
        move |batch| partition::admit(&layout, &schema, &selection, &batch, &limits)
    };
    admit(RecordBatch::new_empty(rows.schema))?;
    Ok(Rows { schema, batches: rows.batches.map(move |batch| admit(batch?)).boxed() })
}
