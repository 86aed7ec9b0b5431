//! How partitions are stored as rows of the manifest.
//!
//! The rows form a tree: a namespace for the spec, one level of namespaces for each partition
//! field, and a table named `dataset` as the leaf, as in `v1$<random>$<random>$dataset`. Every row
//! carries the partition values of its ancestors, and no two siblings have the same values.

use datafusion::scalar::ScalarValue;
use rand::Rng;

use super::layout::Layout;
use super::segment::{Segment, format_segment};
use super::selector::Selector;
use super::spec::Spec;
use super::value;
use crate::error::{Error, Result};
use crate::id::DELIMITER;
use crate::manifest::{Edit, Entry, Kind, Snapshot};

const LEAF: &str = "dataset";

#[derive(Debug, Clone)]
pub struct Partition<'a> {
    pub spec: &'a Spec,
    /// One for each field of the spec.
    pub values: Vec<ScalarValue>,
    pub entry: &'a Entry,
}

impl Partition<'_> {
    /// The segments that open this partition, and only it, from its namespace.
    pub fn segments(&self, layout: &Layout) -> Result<Vec<String>> {
        let spec = layout.has_evolved().then(|| Ok(self.spec.namespace()));
        let levels = (0..self.values.len()).map(|level| self.segment(level));
        spec.into_iter().chain(levels).collect()
    }

    pub fn segment(&self, level: usize) -> Result<String> {
        let pair = self.spec.fields.get(level).zip(self.values.get(level));
        let (field, value) = pair.ok_or_else(|| Error::internal("a level beyond the spec"))?;
        Ok(format_segment(&field.name, value::text(value)?.as_deref()))
    }
}

fn value_in(row: &Entry, field: &super::spec::Field) -> Result<ScalarValue> {
    match row.column(&field.column) {
        Some(value) => Ok(value.clone()),
        None => Ok(ScalarValue::try_new_null(&field.key.result_type)?),
    }
}

fn child<'a>(
    snapshot: &'a Snapshot,
    parent: &str,
    spec: &Spec,
    values: &[ScalarValue],
) -> Option<&'a Entry> {
    let columns: Vec<_> =
        spec.fields.iter().map(|field| field.column.as_str()).zip(values).collect();
    snapshot.partition_child(parent, &columns)
}

/// The partitions of a spec that have the `fixed` values. A fixed level costs one look-up.
pub(super) fn find<'a>(
    snapshot: &'a Snapshot,
    spec: &'a Spec,
    fixed: &[Option<ScalarValue>],
) -> Result<Vec<Partition<'a>>> {
    let top = snapshot.get(&spec.namespace());
    let mut level: Vec<(&Entry, Vec<ScalarValue>)> =
        top.map(|row| (row, Vec::new())).into_iter().collect();
    for (field, fixed) in spec.fields.iter().zip(fixed) {
        let mut below = Vec::new();
        for (parent, mut values) in level {
            if let Some(value) = fixed {
                values.push(value.clone());
                below.extend(child(snapshot, parent.id(), spec, &values).map(|row| (row, values)));
                continue;
            }
            for row in snapshot.children(parent.id(), Kind::Namespace, None) {
                below.push((row, [&values[..], &[value_in(row, field)?]].concat()));
            }
        }
        level = below;
    }
    let leaf = |(parent, values): (&Entry, _)| {
        let entry = snapshot.get(&[parent.id(), LEAF].join(DELIMITER))?;
        Some(Partition { spec, values, entry })
    };
    Ok(level.into_iter().filter_map(leaf).collect())
}

/// The partition with exactly these values.
pub fn get<'a>(
    snapshot: &'a Snapshot,
    spec: &'a Spec,
    values: &[ScalarValue],
) -> Result<Option<&'a Entry>> {
    let fixed: Vec<_> = values.iter().cloned().map(Some).collect();
    Ok(find(snapshot, spec, &fixed)?.pop().map(|partition| partition.entry))
}

/// The manifest rows to add for a new partition. The leaf comes last, and has no location yet.
/// Existing levels are reused. New levels take their names from `proposed`, the leaf id of an
/// earlier call, or else get random names.
pub fn plan(
    snapshot: &Snapshot,
    spec: &Spec,
    values: &[ScalarValue],
    proposed: Option<&str>,
) -> Vec<Entry> {
    let with_values = |row: Entry, values: &[ScalarValue]| {
        let columns = spec.fields.iter().zip(values);
        columns.fold(row, |row, (field, value)| row.with_column(&field.column, value.clone()))
    };
    let mut names = proposed.into_iter().flat_map(|id| id.split(DELIMITER).skip(1));
    let mut rows = Vec::new();
    let mut id = spec.namespace();
    for values in (1..=values.len()).filter_map(|depth| values.get(..depth)) {
        let name = names.next().map_or_else(random_name, str::to_owned);
        if let Some(row) = child(snapshot, &id, spec, values) {
            row.id().clone_into(&mut id);
            continue;
        }
        id = [id, name].join(DELIMITER);
        rows.push(with_values(Entry::namespace(&id), values));
    }
    rows.push(with_values(Entry::table(&[&id, LEAF].join(DELIMITER), ""), values));
    rows
}

/// Adds a new partition to the manifest. `proposed` is the leaf from [`plan`], with its location
/// set.
pub fn insert(
    edit: &mut Edit,
    spec: &Spec,
    values: &[ScalarValue],
    proposed: &Entry,
) -> Result<Entry> {
    Layout::prepare(spec, edit)?;
    let mut rows = plan(edit, spec, values, Some(proposed.id()));
    let leaf = rows.pop().map(|leaf| proposed.clone().with_id(leaf.id()));
    let leaf = leaf.ok_or_else(|| Error::internal("a plan without a leaf"))?;
    rows.into_iter().chain([leaf.clone()]).try_for_each(|row| edit.put(row))?;
    Ok(leaf)
}

/// Removes the ancestors of a removed row that are now empty, since they would keep a deleted
/// tenant's values in the manifest.
pub fn prune(edit: &mut Edit, removed: &str) {
    let mut id = removed;
    while let Some((parent, _)) = id.rsplit_once(DELIMITER)
        && parent.contains(DELIMITER)
        && edit.descendants(parent, None).next().is_none()
    {
        edit.remove(parent);
        id = parent;
    }
}

pub fn count(snapshot: &Snapshot) -> usize {
    snapshot.count(Kind::Table)
}

/// Whether segments are a stored id, such as `v1$k7m2n9p4q8r5s3t6$dataset`, and not a selector.
pub fn is_stored_id(segments: &[String]) -> bool {
    let mut segments = segments.iter().map(|segment| Segment::parse(segment));
    matches!(segments.next(), Some(Ok(Segment::Spec(_))))
        && segments.len() > 0
        && segments.all(|segment| matches!(segment, Ok(Segment::Stored(_))))
}

/// The selector that a stored id stands for, if it has a row.
pub fn selector_of(
    layout: &Layout,
    snapshot: &Snapshot,
    segments: &[String],
) -> Result<Option<Selector>> {
    let spec = layout.specs().find(|spec| Some(&spec.namespace()) == segments.first());
    let Some((spec, row)) = spec.zip(snapshot.get(&segments.join(DELIMITER))) else {
        return Ok(None);
    };
    let fields = spec.fields.iter().take(row.id().matches(DELIMITER).count());
    let values = fields.map(|field| value_in(row, field)).collect::<Result<Vec<_>>>()?;
    Ok(Some(Selector::of_values(spec, &values)))
}

/// 16 characters of base 36.
fn random_name() -> String {
    let mut rng = rand::rng();
    (0..16).filter_map(|_| char::from_digit(rng.random_range(0..36), 36)).collect()
}
