//! Gives a partition the changes of schema that passed over it while it was damaged, and then the
//! namespace's late columns.

use lance::Dataset;
use lance_core::datatypes::Schema;

use crate::catalog::{self, TableHandle, has_missed_changes, missed_changes};
use crate::data::{self, AlterPartition};
use crate::dataset;
use crate::error::Result;
use crate::manifest::Snapshot;

/// Every schema that the namespace has had since the partition fell behind, the current one last.
pub fn schemas_since(handle: &TableHandle) -> Result<Vec<Schema>> {
    let missed = missed_changes(&handle.entry)?;
    let earlier = missed.iter().map(catalog::MissedChange::schema_before);
    let layout = &handle.partition()?.0.layout;
    let later =
        (0..=layout.settings.late_columns).rev().map(|count| layout.schema_without_last(count));
    earlier.chain(later.map(Ok)).collect()
}

/// The first of `schemas` that `found` has with the fewest extra columns: its position, and those.
pub fn closest_schema(schemas: &[Schema], found: &Schema) -> Option<(usize, Vec<String>)> {
    let extra = |(position, schema)| Some((position, dataset::extra_columns(found, schema)?));
    schemas.iter().enumerate().filter_map(extra).min_by_key(|(_, extra)| extra.len())
}

/// Returns the handle as it is afterwards. It reads nothing if there can be nothing to take.
pub async fn catch_up(handle: &TableHandle) -> Result<TableHandle> {
    let mut handle = handle.clone();
    if has_missed_changes(&handle.entry) {
        handle = handle.refreshed().await?;
    }
    while let Some(missed) = missed_changes(&handle.entry)?.into_iter().next() {
        let partition = handle.entry.id().to_owned();
        let schemas = schemas_since(&handle)?;
        let head = handle.head().await?;
        let is_past = head.is_none_or(|head| {
            closest_schema(&schemas, head.schema()).is_some_and(|(position, _)| position > 0)
        });
        if let ([before, after, ..], false) = (&schemas[..], is_past) {
            let is_next = |now: &Snapshot, _: &Dataset| {
                let all = now.get(&partition).map(missed_changes).transpose()?.unwrap_or_default();
                Ok(all.first().is_some_and(|first| first.id == missed.id))
            };
            let alteration = AlterPartition {
                handle: &handle,
                id: &missed.id,
                change: &missed.change,
                before,
                after,
            };
            data::merge_wal(&handle).await?;
            alteration.commit(&is_next).await?;
        }
        let taken = handle.partition()?.0.manifest.commit(move |edit| {
            catalog::edit_missed_changes(edit, &partition, |all| {
                all.retain(|it| it.id != missed.id);
            })
        });
        taken.await?;
        handle = handle.refreshed().await?;
    }
    if handle.layout().is_some_and(|layout| layout.settings.late_columns > 0) {
        data::merge_wal(&handle).await?;
        data::add_late_columns(&handle).await?;
    }
    Ok(handle)
}
