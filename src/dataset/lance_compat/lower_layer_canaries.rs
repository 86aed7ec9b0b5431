//! Canaries for the workarounds in layers below `dataset/`, which cannot import this module.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use lance_datafusion::planner::Planner;
use lance_io::object_store::ObjectStore;
use lance_table::io::commit::{
    CommitHandler, ConditionalPutCommitHandler, ManifestNamingScheme, write_version_hint,
};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use object_store::path::Path;

use crate::limits::Limits;
use crate::sql::Filter;

/// A Lance store over `inner` that lists in no order, like a local folder.
fn lance_store(inner: Arc<InMemory>, url: &str) -> ObjectStore {
    ObjectStore::new(inner, url.parse().unwrap(), None, None, false, false, 1, 0, None)
}

/// The glob import in the test below shadows this once Lance exports a type of the same name.
struct LanceDialect;

/// `sql/filter.rs` has a copy of the dialect.
#[test]
fn lance_does_not_export_its_sql_dialect() {
    #[expect(unused_imports, reason = "the module exports nothing yet")]
    use lance_datafusion::sql::*;

    assert!(std::any::type_name_of_val(&LanceDialect).starts_with(module_path!()));
}

/// If the two disagreed on where a string or a comment ends, Lance would run unchecked SQL.
#[test]
fn the_copy_of_the_sql_dialect_agrees_with_lance() {
    let fields =
        vec![Field::new("n", DataType::Int64, true), Field::new("s", DataType::Utf8, true)];
    let planner = Planner::new(Arc::new(Schema::new(fields)));
    for (text, is_valid) in [
        ("`n` = 1", true),
        ("n == 1", true),
        ("(n >> 1) = 0", true),
        (r#"s = "text""#, true),
        (r"s = 'a\'", true),
        (r"s = 'a\''", false),
        ("n = 1 /* /* */", true),
    ] {
        assert_eq!(planner.parse_filter(text).is_ok(), is_valid, "Lance: {text}");
        assert_eq!(Filter::parse(Some(text), &Limits::standard()).is_ok(), is_valid, "{text}");
    }
}

/// `storage/lance_access.rs` presents a local folder to Lance as `memory://`.
#[tokio::test]
async fn lance_bypasses_the_given_store_under_the_file_scheme() {
    for (url, is_bypassed) in [("file:///", true), ("memory:///", false)] {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        let path = Path::from_absolute_path(&file).unwrap();
        let inner = Arc::new(InMemory::new());

        lance_store(inner.clone(), url).put(&path, b"bytes").await.unwrap();
        assert_eq!(file.exists(), is_bypassed, "{url}");
        assert_eq!(inner.head(&path).await.is_err(), is_bypassed, "{url}");
    }
}

/// `manifest/prune.rs` and `dataset/versions.rs` delete the hint when they delete versions.
#[tokio::test]
async fn lance_trusts_the_version_hint_and_stops_at_a_gap() {
    let store = lance_store(Arc::new(InMemory::new()), "memory:///");
    let base = Path::from("table");
    for version in [1, 3] {
        let path = ManifestNamingScheme::V2.manifest_path(&base, version);
        store.put(&path, b"manifest").await.unwrap();
    }
    let handler = ConditionalPutCommitHandler;
    assert_eq!(handler.resolve_latest_location(&base, &store).await.unwrap().version, 3);

    write_version_hint(&store, &base, 1).await;
    assert_eq!(handler.resolve_latest_location(&base, &store).await.unwrap().version, 1);
}
