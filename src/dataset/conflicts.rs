//! Whether work that was staged on one version still holds on a later one.
//!
//! These compare the two versions themselves and read no transaction in between, so the answer is
//! the same after those have been pruned.

use std::collections::{BTreeSet, HashMap};

use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance::index::DatasetIndexExt;
use lance_core::datatypes::{Field, Schema};
use lance_table::format::{Fragment, IndexMetadata};
use uuid::Uuid;

use super::fence::Fence;
use crate::error::Result;

pub fn is_same_version(a: &Dataset, b: &Dataset) -> bool {
    a.version_id() == b.version_id() && a.manifest().timestamp_nanos == b.manifest().timestamp_nanos
}

fn by_id(dataset: &Dataset) -> HashMap<u64, &Fragment> {
    dataset.fragments().iter().map(|fragment| (fragment.id, fragment)).collect()
}

/// Whether two fragments have the same data files, whichever of their rows are deleted.
fn has_same_data(a: &Fragment, b: &Fragment) -> bool {
    let theirs = b.referenced_lance_files().map(|file| &file.path);
    a.referenced_lance_files().map(|file| &file.path).eq(theirs)
}

fn has_same_rows(a: &Fragment, b: &Fragment) -> bool {
    let deletions = |it: &Fragment| it.deletion_file.as_ref().map(|file| file.id);
    has_same_data(a, b) && deletions(a) == deletions(b)
}

fn all_pass(
    base: &Dataset,
    head: &Dataset,
    mut ids: impl Iterator<Item = u64>,
    test: fn(&Fragment, &Fragment) -> bool,
) -> bool {
    let before = by_id(base);
    let after = by_id(head);
    ids.all(|id| before.get(&id).zip(after.get(&id)).is_some_and(|(a, b)| test(a, b)))
}

/// Whether these fragments of `base` are in `head` with the same files and the same deleted rows.
pub fn are_unchanged(base: &Dataset, head: &Dataset, ids: impl Iterator<Item = u64>) -> bool {
    all_pass(base, head, ids, has_same_rows)
}

pub fn has_same_fragments(base: &Dataset, head: &Dataset) -> bool {
    base.fragments().len() == head.fragments().len()
        && are_unchanged(base, head, base.fragments().iter().map(|fragment| fragment.id))
}

/// Lance's own comparison leaves out the schema's metadata, which a change of columns writes anew.
fn has_same_schema(a: &Dataset, b: &Dataset) -> bool {
    a.schema() == b.schema() && a.schema().metadata == b.schema().metadata
}

/// Whether two versions have the same rows, schema and indexes.
pub async fn has_same_content(a: &Dataset, b: &Dataset) -> Result<bool> {
    Ok(has_same_fragments(a, b)
        && has_same_schema(a, b)
        && segments(a, |_| true).await? == segments(b, |_| true).await?)
}

/// The fragments of `head` that may hold a row, or a value, that `base` lacks. One with other deleted
/// rows counts, because a restore can bring some back.
pub fn arrived_fragments(base: &Dataset, head: &Dataset) -> Vec<Fragment> {
    let before = by_id(base);
    let is_known = |new: &&Fragment| before.get(&new.id).is_some_and(|old| has_same_rows(old, new));
    head.fragments().iter().filter(|fragment| !is_known(fragment)).cloned().collect()
}

/// Whether files that were written with the schema `written` can be appended under `now`. Columns
/// may have been dropped or added since, if the added ones take nulls.
pub fn takes_files_of(now: &Schema, written: &Schema) -> bool {
    let last_id = written.max_field_id().unwrap_or(-1);
    let fits = |field: &Field| match written.field_by_id(field.id) {
        Some(old) => {
            old.name == field.name
                && old.logical_type == field.logical_type
                && (field.nullable || !old.nullable)
        }
        // A cast gives a column a new id under its old name, and the files' values would be lost.
        None if field.parent_id < 0 => {
            field.id > last_id
                && field.nullable
                && written.fields.iter().all(|old| old.name != field.name)
        }
        None => written.field_by_id(field.parent_id).is_none(),
    };
    now.fields_pre_order().all(fits)
}

/// Whether an operation that Lance staged on `base` can be committed on `head`.
pub async fn holds_on(operation: &Operation, base: &Dataset, head: &Dataset) -> Result<bool> {
    if is_same_version(base, head) {
        return Ok(true);
    }
    if !has_same_schema(base, head) {
        return Ok(false);
    }
    Ok(match operation {
        Operation::UpdateConfig { .. } => true,
        Operation::Rewrite { groups, .. } => {
            let replaced = groups.iter().flat_map(|group| &group.old_fragments);
            // An index that was built meanwhile would still point into the replaced fragments.
            are_unchanged(base, head, replaced.map(|fragment| fragment.id))
                && segments(base, |_| true).await? == segments(head, |_| true).await?
        }
        Operation::CreateIndex { new_indices, removed_indices } => {
            let changed = new_indices.iter().chain(removed_indices);
            let names: BTreeSet<_> = changed.map(|index| &index.name).collect();
            let is_changed = |index: &IndexMetadata| names.contains(&index.name);
            segments(base, is_changed).await? == segments(head, is_changed).await?
                && new_indices.iter().all(|index| index_holds_on(index, base, head))
        }
        Operation::DataReplacement { replacements } => {
            all_pass(base, head, replacements.iter().map(|group| group.0), has_same_data)
        }
        _ => has_same_fragments(base, head),
    })
}

async fn segments(
    dataset: &Dataset,
    is_wanted: impl Fn(&IndexMetadata) -> bool,
) -> Result<BTreeSet<Uuid>> {
    let indices = dataset.load_indices().await?;
    Ok(indices.iter().filter(|index| is_wanted(index)).map(|index| index.uuid).collect())
}

/// A fragment that has been compacted away only leaves its rows unindexed. But it may have held
/// erased rows if the fence has passed `base`, and stable row ids would find its rows twice.
fn index_holds_on(index: &IndexMetadata, base: &Dataset, head: &Dataset) -> bool {
    let may_be_gone = !head.manifest().uses_stable_row_ids()
        && Fence::of(head.manifest()).collected_before <= base.version_id();
    let after = by_id(head);
    let is_covered = |fragment: &&Fragment| {
        let id = u32::try_from(fragment.id);
        index.fragment_bitmap.as_ref().is_none_or(|ids| id.is_ok_and(|id| ids.contains(id)))
    };
    let mut covered = base.fragments().iter().filter(is_covered);
    covered.all(|old| after.get(&old.id).map_or(may_be_gone, |new| has_same_data(old, new)))
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::{DataType, Field as ArrowField, Schema as ArrowSchema};

    use super::*;

    fn schema(fields: &[(i32, &str, bool)]) -> Schema {
        let arrow = |(_, name, nullable): &(i32, &str, bool)| {
            ArrowField::new(*name, DataType::Int64, *nullable)
        };
        let arrow = ArrowSchema::new(fields.iter().map(arrow).collect::<Vec<_>>());
        let mut schema = Schema::try_from(&arrow).unwrap();
        for (field, (id, ..)) in schema.fields.iter_mut().zip(fields) {
            field.id = *id;
        }
        schema
    }

    #[test]
    fn files_fit_a_later_schema_unless_they_would_lose_or_lack_values() {
        let written = schema(&[(0, "a", true), (1, "b", true)]);
        let fits = |now: &[(i32, &str, bool)]| takes_files_of(&schema(now), &written);
        assert!(fits(&[(0, "a", true)]));
        assert!(fits(&[(0, "a", true), (1, "b", true), (2, "added", true)]));
        assert!(!fits(&[(0, "a", true), (1, "b", true), (2, "required", false)]));
        assert!(!fits(&[(0, "a", true), (2, "b", true)]), "cast");
        assert!(!fits(&[(0, "a", true), (1, "other", true)]), "overwritten");
        assert!(!fits(&[(0, "a", false), (1, "b", true)]), "made required");
    }
}
