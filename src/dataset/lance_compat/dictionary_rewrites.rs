//! Keeping the files that Lance writes by itself from overflowing a dictionary's key type.
//!
//! A compaction joins only fragments whose dictionaries fit one file. What Lance has staged is read
//! back before it is committed, so no version names a file that overflowed.

use std::sync::Arc;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::optimize::{
    CompactionMetrics, CompactionOptions, CompactionPlan, CompactionPlanner, TaskData,
    compact_files_with_planner, plan_compaction,
};
use lance::dataset::transaction::Operation;
use lance_core::datatypes::{Field, format_field_path};
use lance_table::format::Fragment;

use super::dictionaries::{can_overflow, fit_one_file, narrow_dictionaries};
use super::dictionary_reads::{has_narrow_dictionary, may_be_overflow, open_with_manifest};
use crate::error::{Error, Result};
use crate::runtime::MAX_CONCURRENCY;

/// A fragment and the [`narrow_dictionaries`] of each of its batches, unless it has overflowed.
type Source = (Fragment, Option<Vec<Vec<ArrayRef>>>);

/// Lance's `compact_files`, except that it leaves fragments apart if their dictionaries overflow.
pub async fn compact_files(
    dataset: &mut Dataset,
    options: &CompactionOptions,
) -> Result<CompactionMetrics> {
    let mut plan = Box::pin(plan_compaction(dataset, options)).await?;
    let columns = narrow_columns(dataset.schema().fields.iter());
    if !columns.is_empty() {
        for task in std::mem::take(&mut plan.tasks) {
            if task.fragments.len() == 1 {
                plan.tasks.push(task);
                continue;
            }
            let sources = read_sources(dataset, &columns, task.fragments).await?;
            split_task(&sources, &mut plan.tasks);
        }
    }
    Ok(Box::pin(compact_files_with_planner(dataset, None, &Planned(plan))).await?)
}

struct Planned(CompactionPlan);

#[async_trait]
impl CompactionPlanner for Planned {
    async fn plan(&self, _: &Dataset) -> lance::Result<CompactionPlan> {
        Ok(self.0.clone())
    }
}

/// Halves a run of fragments until each part fits one file.
fn split_task(sources: &[Source], tasks: &mut Vec<TaskData>) {
    let is_task = if let [(fragment, _)] = sources {
        // Rewriting it would change nothing, and the next compaction would do so again.
        if fragment.deletion_file.is_none() {
            return;
        }
        true
    } else {
        let batches: Vec<_> = sources.iter().flat_map(|(_, read)| read.iter().flatten()).collect();
        sources.iter().all(|(_, read)| read.is_some()) && fit_one_file(&batches)
    };
    if is_task {
        tasks.push(TaskData { fragments: sources.iter().map(|it| it.0.clone()).collect() });
    } else {
        let (left, right) = sources.split_at(sources.len() / 2);
        split_task(left, tasks);
        split_task(right, tasks);
    }
}

fn narrow_columns<'a>(fields: impl Iterator<Item = &'a Field>) -> Vec<String> {
    let narrow = fields.filter(|field| can_overflow(&field.data_type()));
    narrow.map(|field| format_field_path(&[&field.name])).collect()
}

async fn read_sources(
    dataset: &Dataset,
    columns: &[String],
    fragments: Vec<Fragment>,
) -> Result<Vec<Source>> {
    let reads = stream::iter(fragments).map(|fragment| read_source(dataset, columns, fragment));
    reads.buffered(MAX_CONCURRENCY).try_collect().await
}

async fn read_source(dataset: &Dataset, columns: &[String], fragment: Fragment) -> Result<Source> {
    let mut scan = dataset.scan();
    scan.with_fragments(vec![fragment.clone()]).project(columns)?;
    let batches = Box::pin(scan.try_into_stream()).await?;
    let read = batches.map_ok(|batch| narrow_dictionaries(&batch)).try_collect().await;
    match read.map_err(Error::from) {
        Err(error) if may_be_overflow(&error) => Ok((fragment, None)),
        read => Ok((fragment, Some(read?))),
    }
}

/// Refuses a compaction or a change of columns, staged on `base`, if a new file has overflowed.
pub async fn require_no_overflow(base: &Dataset, operation: &Operation) -> Result<()> {
    let (schema, fragments, columns) = match operation {
        Operation::Rewrite { groups, .. } if has_narrow_dictionary(base.schema()) => {
            let new = groups.iter().flat_map(|group| group.new_fragments.clone());
            // New fragments may have no ids yet.
            let numbered = new.zip(0..).map(|(fragment, id)| Fragment { id, ..fragment });
            (base.schema(), numbered.collect(), narrow_columns(base.schema().fields.iter()))
        }
        Operation::Merge { fragments, schema, .. } => {
            let is_new = |field: &&Field| base.schema().field_by_id(field.id) != Some(*field);
            (schema, fragments.clone(), narrow_columns(schema.fields.iter().filter(is_new)))
        }
        _ => return Ok(()),
    };
    if columns.is_empty() {
        return Ok(());
    }
    let mut manifest = base.manifest().clone();
    manifest.schema = schema.clone();
    manifest.fragments = Arc::new(fragments);
    let staged = open_with_manifest(base, &manifest).await?;
    for fragment in manifest.fragments.iter() {
        if read_source(&staged, &columns, fragment.clone()).await?.1.is_none() {
            return Err(Error::invalid(format!(
                "a fragment would have more values in {columns:?} than the dictionary's key type \
                 holds; use a wider key type or plain values"
            )));
        }
    }
    Ok(())
}
