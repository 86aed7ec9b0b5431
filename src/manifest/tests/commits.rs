//! Group commit, freshness and contention.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use futures::future::join_all;

use super::*;

#[tokio::test]
async fn an_absent_manifest_reads_as_empty_and_nothing_is_written() {
    let (manifest, store) = Bucket::default().open_with(ManifestOptions::default());
    assert!(manifest.cached().is_none());
    assert_eq!(manifest.snapshot().await.unwrap().version(), 0);
    let removed = manifest.commit(|edit| Ok(edit.remove("nothing"))).await;
    assert_eq!(removed, Ok(None));
    assert_eq!(store.writes(), 0);
}

#[tokio::test]
async fn concurrent_changes_share_one_version_and_a_bad_one_fails_alone() {
    let bucket = Bucket::default();
    let manifest = bucket.open();
    create(&manifest, "old").await.unwrap();
    let failing = manifest.commit(|edit| {
        edit.remove("old");
        edit.put(Entry::table("half", "half"))?;
        edit.set_metadata("half", "done");
        edit.add_column("half", DataType::Utf8)?;
        Err::<(), _>(Error::invalid("no"))
    });
    let panicking = manifest.commit::<()>(|edit| {
        edit.remove("a");
        panic!("a bug in a change")
    });
    let (a, failed, panicked, again, b) = tokio::join!(
        create(&manifest, "a"),
        failing,
        panicking,
        create(&manifest, "a"),
        create(&manifest, "b"),
    );
    assert_eq!((a, b, failed), (Ok(()), Ok(()), Err(Error::invalid("no"))));
    assert!(matches!(panicked, Err(Error::Internal(_))));
    assert_eq!(again, Err(Error::TableExists("a".into())));
    for snapshot in [manifest.latest().await, bucket.open().latest().await] {
        let snapshot = snapshot.unwrap();
        assert_eq!(ids(&snapshot), ["a", "b", "old"]);
        assert_eq!((snapshot.version(), snapshot.metadata().len()), (2, 0));
        assert!(snapshot.table_at("half").is_none());
    }
}

#[tokio::test]
async fn storing_an_equal_row_makes_no_version() {
    let manifest = Bucket::default().open();
    for _ in 0..2 {
        let properties: HashMap<_, _> = (0..9).map(|n| (numbered(n), numbered(n))).collect();
        let entry = Entry::namespace("n").with_properties(&properties);
        let commit = manifest.commit(move |edit| edit.put(entry.clone()));
        commit.await.unwrap();
    }
    assert_eq!(manifest.latest().await.unwrap().version(), 1);
}

#[tokio::test]
async fn a_refusal_is_checked_against_the_latest_version() {
    let bucket = Bucket::default();
    let here = bucket.open();
    let there = bucket.open();
    create_many(&here, 0..1).await;
    remove_many(&there, 0..1).await;
    assert_eq!(create(&here, &numbered(0)).await, Ok(()));
}

#[tokio::test]
async fn read_only_refuses_commits_and_names_the_flag() {
    let (manifest, store) = Bucket::default()
        .open_with(ManifestOptions { read_only: true, ..ManifestOptions::default() });
    let refusal = create(&manifest, "t").await;
    assert!(matches!(refusal, Err(Error::Denied(why)) if why.contains("--read-only")));
    assert_eq!(store.requests(), 0);
}

#[tokio::test]
async fn a_full_queue_throttles() {
    let manifest = Bucket::default().open();
    // Unconstrained, so that all are queued before the committer gets to run.
    let changes = (0..9000).map(|_| manifest.commit(|_| Ok(())));
    let outcomes = tokio::task::unconstrained(join_all(changes)).await;
    assert_eq!(outcomes.first(), Some(&Ok(())));
    assert!(matches!(outcomes.last(), Some(Err(Error::Throttled(_)))));
}

#[tokio::test]
async fn concurrent_reads_share_a_probe_and_an_idle_handle_asks_nothing() {
    let bucket = Bucket::default();
    create(&bucket.open(), "t").await.unwrap();
    let (manifest, store) = bucket.open_pruning();
    manifest.latest().await.unwrap();
    let before = store.requests();
    join_all((0..25).map(|_| manifest.latest())).await;
    let after = store.requests();
    assert!((1..=2).contains(&(after - before)));
    tokio::time::sleep(SHORT_RETENTION * 2).await;
    assert_eq!((store.requests(), store.writes()), (after, 0));
}

#[tokio::test]
async fn max_staleness_answers_from_memory_but_latest_does_not() {
    let bucket = Bucket::default();
    let (manifest, store) = bucket.open_with(ManifestOptions {
        max_staleness: Duration::from_hours(1),
        ..ManifestOptions::default()
    });
    manifest.snapshot().await.unwrap();
    create(&bucket.open(), "t").await.unwrap();
    let before = store.requests();
    assert!(manifest.snapshot().await.unwrap().get("t").is_none());
    assert_eq!(store.requests(), before);
    assert!(manifest.latest().await.unwrap().get("t").is_some());
}

#[tokio::test]
async fn catching_up_takes_few_requests_however_far_behind() {
    let bucket = Bucket::default();
    let writer = bucket.open();
    create_many(&writer, 0..2000).await;
    let (reader, store) = bucket.open_with(ManifestOptions::default());
    reader.latest().await.unwrap();
    for number in 0..100 {
        remove_many(&writer, number..number + 1).await;
    }
    let before = store.requests();
    assert_eq!(ids(&reader.latest().await.unwrap()).len(), 1900);
    assert!(store.requests() - before < 25);
}

#[tokio::test]
async fn a_slow_replica_commits_while_a_fast_one_never_rests() {
    let bucket = Bucket::default();
    let fast = bucket.open();
    let (slow, store) = bucket.open_with(ManifestOptions::default());
    store.set(Faults { delay: Duration::from_millis(30), ..Faults::default() });
    let relentless = async {
        for number in 0.. {
            create(&fast, &numbered(number)).await.unwrap();
        }
    };
    let patient = async {
        for id in ["a", "b", "c"] {
            create(&slow, id).await.unwrap();
        }
    };
    tokio::select! { () = relentless => {}, () = patient => {} }
    assert_eq!(bucket.ids().await[..3], ["a", "b", "c"]);
}

#[tokio::test]
async fn a_lock_that_a_dead_replica_left_is_taken_over() {
    use object_store::ObjectStoreExt;

    let bucket = Bucket::default();
    let marker = "root/__manifest/_turn".into();
    bucket.0.put(&marker, "dead".into()).await.unwrap();
    let manifest = bucket.open();
    for id in ["a", "b"] {
        create(&manifest, id).await.unwrap();
    }
    eventually("its removal", async || bucket.0.head(&marker).await.is_err()).await;
}
