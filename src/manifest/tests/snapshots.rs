//! Compares the snapshot's indexed lookups with plain scans.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::manifest::Edit;
use crate::manifest::version::Version;

fn empty() -> Edit {
    Edit::new((*Version::absent().unwrap().snapshot).clone())
}

/// Names that sort on both sides of the delimiters, and that are prefixes of each other.
fn random_path(rng: &mut StdRng, delimiter: &str) -> String {
    let names = ["a", "a!", "a-", "a0", "ab", "b", " ", "é"];
    let segments = (0..rng.random_range(1..=4)).map(|_| *names.choose(rng).unwrap());
    segments.collect::<Vec<_>>().join(delimiter)
}

fn assert_lookups_match(edit: &Edit, model: &BTreeMap<String, Entry>, rng: &mut StdRng) {
    let id = random_path(rng, "$");
    let cursor = random_path(rng, "$");
    assert_eq!(edit.get(&id), model.get(&id));
    let mut rows: Vec<&Entry> = model.values().collect();
    rows.sort_by_key(|entry| entry.key());
    for (parent, prefix) in [("", String::new()), (&id, format!("{id}$"))] {
        let below = rows.iter().copied().filter(|e| e.id().starts_with(&prefix));
        assert!(edit.descendants(parent, None).eq(below.clone()));
        let from = Entry::namespace(&cursor);
        let later = below.clone().filter(|entry| entry.key() > from.key());
        assert!(edit.descendants(parent, Some(&cursor)).eq(later));
        for kind in [Kind::Namespace, Kind::Table, Kind::Other] {
            let is_child = |e: &&Entry| e.kind() == kind && e.id() == prefix.clone() + e.name();
            let children = below.clone().filter(is_child);
            assert!(edit.children(parent, kind, None).eq(children.clone()));
            let later = children.filter(|entry| entry.name() > cursor.as_str());
            assert!(edit.children(parent, kind, Some(&cursor)).eq(later));
        }
    }
    let location = random_path(rng, "/");
    let stored = || rows.iter().filter_map(|e| e.location()).map(|l| l.trim_end_matches('/'));
    let is_below = |other: &str| other.starts_with(&format!("{location}/"));
    assert_eq!(edit.table_at(&location).is_some(), stored().any(|other| other == location));
    assert_eq!(edit.table_below(&location).is_some(), stored().any(is_below));
}

#[test]
fn lookups_match_a_scan_through_random_changes() {
    let mut rng = StdRng::seed_from_u64(7);
    let mut edit = empty();
    let mut model = BTreeMap::new();
    for step in 0..6000 {
        let id = random_path(&mut rng, "$");
        let entry = match rng.random_range(0..6) {
            0 => Entry::namespace(&id),
            1 => Entry::stored(&id, "table_version", None, None, Vec::new()),
            2 => Entry::table(&id, &random_path(&mut rng, "/")),
            3 => Entry::table(&id, &(random_path(&mut rng, "/") + "/")),
            _ => {
                assert_eq!(edit.remove(&id), model.remove(&id));
                continue;
            }
        };
        edit.put(entry.clone()).unwrap();
        model.insert(id, entry);
        if step % 40 == 0 {
            assert_lookups_match(&edit, &model, &mut rng);
        }
    }
}

#[test]
fn a_partition_is_found_by_exactly_its_non_null_values() {
    let a = "partition_field_a";
    let b = "partition_field_b";
    let x = "x".into();
    let y = "y".into();
    let null = ScalarValue::Utf8(None);
    let mut edit = empty();
    edit.put(Entry::namespace("v1$null")).unwrap();
    edit.add_column(a, DataType::Utf8).unwrap();
    edit.add_column(b, DataType::Utf8).unwrap();
    let only_a = Entry::namespace("v1$a").with_column(a, ScalarValue::clone(&x));
    let both = only_a.clone().with_id("v1$ab");
    edit.put(both.with_column(b, ScalarValue::clone(&y))).unwrap();
    edit.put(only_a).unwrap();

    let name = |edit: &Edit, parent, values: &[_]| {
        let found = edit.partition_child(parent, values);
        found.map(|entry| entry.name().to_owned())
    };
    assert_eq!(name(&edit, "v1", &[(b, &y), (a, &x)]).unwrap(), "ab");
    assert_eq!(name(&edit, "v1", &[(a, &x), (b, &null)]).unwrap(), "a");
    assert_eq!(name(&edit, "v1", &[(a, &null)]).unwrap(), "null");
    assert_eq!(name(&edit, "v1", &[(a, &y)]), None);
    assert_eq!(name(&edit, "v2", &[(a, &x)]), None);
    edit.remove("v1$a");
    assert_eq!(name(&edit, "v1", &[(a, &x)]), None);
}

#[test]
fn replaced_properties_show_at_once() {
    let with =
        |entry: Entry, value: &str| entry.with_properties(&[("k".into(), value.into())].into());
    let entry = with(Entry::namespace("n"), "old");
    assert_eq!(entry.property("k").unwrap(), "old");
    assert_eq!(with(entry.clone(), "new").property("k").unwrap(), "new");
    assert_eq!(entry.with_properties(&[].into()).metadata(), None);
}
