//! Storage that fails, lies, loses files or loses the whole folder.

use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::*;

#[tokio::test]
async fn a_commit_whose_reply_is_lost_is_found_and_acknowledged() {
    let bucket = Bucket::default();
    let (manifest, store) = bucket.open_with(ManifestOptions::default());
    create(&manifest, "a").await.unwrap();
    store.set(Faults { repeat: 1.0, ..Faults::default() });
    assert_eq!(create(&manifest, "b").await, Ok(()));
    // A change of metadata writes the version's file and no other.
    store.set(Faults { lose_reply: 1.0, ..Faults::default() });
    let commit = manifest.commit(|edit| {
        edit.set_metadata("key", "value");
        Ok(edit.version())
    });
    assert_eq!(commit.await, Ok(2));
    assert_eq!(bucket.open().latest().await.unwrap().version(), 3);
}

#[tokio::test]
async fn a_store_that_ignores_conditions_is_refused_before_any_commit() {
    let bucket = Bucket::default();
    let (manifest, store) = bucket.open_with(ManifestOptions::default());
    store.set(Faults { ignore_conditions: true, ..Faults::default() });
    let refusal = create(&manifest, "t").await;
    assert!(matches!(refusal, Err(Error::Unsupported(why)) if why.contains("conditional")));
    assert!(!bucket.root().has_files().await.unwrap());
}

#[tokio::test]
async fn service_resumes_after_a_full_disk_and_an_outage() {
    let bucket = Bucket::default();
    let (manifest, store) = bucket.open_with(ManifestOptions::default());
    create(&manifest, "a").await.unwrap();
    for (fail, fail_write) in [(0.0, 1.0), (1.0, 0.0)] {
        store.set(Faults { fail, fail_write, ..Faults::default() });
        let refusal = create(&manifest, "b").await;
        assert!(matches!(refusal, Err(Error::Unavailable(_))));
        assert_eq!(manifest.latest().await.is_err(), fail > 0.0);
    }
    store.set(Faults::default());
    create(&manifest, "b").await.unwrap();
    assert_eq!(bucket.ids().await, ["a", "b"]);
}

#[tokio::test]
async fn a_damaged_file_is_reported_and_nothing_is_written_until_it_is_restored() {
    let bucket = Bucket::default();
    let writer = bucket.open();
    create_many(&writer, 0..300).await;
    remove_many(&writer, 0..1).await;
    for subfolder in ["_versions", "data", "_deletions"] {
        let name = files(&bucket.root(), subfolder).await.remove(0);
        let path = Path::from(format!("root/__manifest/{subfolder}/{name}"));
        let whole = bucket.0.get(&path).await.unwrap().bytes().await.unwrap();
        let (manifest, store) = bucket.open_with(ManifestOptions::default());
        for length in [0, 7, whole.len() - 1] {
            let cut = whole.slice(..length);
            bucket.0.put(&path, cut.into()).await.unwrap();
            for error in [manifest.latest().await.err(), create(&manifest, "t").await.err()] {
                let named = matches!(&error, Some(Error::InvalidState(why)) if why.contains(&name));
                assert!(named, "{name} cut to {length}: {error:?}");
            }
        }
        assert_eq!(store.writes(), 0);
        bucket.0.put(&path, whole.into()).await.unwrap();
        assert_eq!(ids(&manifest.latest().await.unwrap()).len(), 299);
    }
}

#[tokio::test]
async fn data_files_without_any_version_are_damage_and_not_an_empty_catalog() {
    let bucket = Bucket::default();
    let running = bucket.open();
    create(&running, "a").await.unwrap();
    create(&running, "b").await.unwrap();
    let versions = bucket.root().child("__manifest").child("_versions");
    versions.delete_all().await.unwrap();
    for manifest in [running, bucket.open()] {
        let outcome = create(&manifest, "c").await;
        assert!(matches!(outcome, Err(Error::InvalidState(_))), "{outcome:?}");
    }
    assert!(files(&bucket.root(), "_versions").await.is_empty());
}

#[tokio::test]
async fn a_commit_does_not_build_on_a_deleted_or_replaced_folder() {
    for (replaced, expected) in [(false, &["new"][..]), (true, &["new", "other"])] {
        let bucket = Bucket::default();
        let manifest = bucket.open();
        create_many(&manifest, 0..300).await;
        bucket.root().delete_all().await.unwrap();
        if replaced {
            create(&bucket.open(), "other").await.unwrap();
        }
        create(&manifest, "new").await.unwrap();
        assert_eq!(bucket.ids().await, expected);
    }
}

#[tokio::test]
async fn a_reader_notices_that_the_folder_was_deleted() {
    let bucket = Bucket::default();
    let manifest = bucket.open();
    create(&manifest, "t").await.unwrap();
    bucket.root().delete_all().await.unwrap();
    let is_empty = async || manifest.latest().await.unwrap().version() == 0;
    eventually("an empty snapshot", is_empty).await;
}

#[tokio::test]
async fn a_commit_into_a_deleted_folder_is_rolled_back() {
    let bucket = Bucket::default();
    let (manifest, store) = bucket.open_with(ManifestOptions::default());
    create_many(&manifest, 0..300).await;
    store.set(Faults { stall_commit: Duration::from_secs(1), ..Faults::default() });
    let writes = store.writes();
    let deletion = async {
        eventually("the commit", async || store.writes() == writes + 2).await;
        bucket.root().delete_all().await.unwrap();
    };
    let (committed, ()) = tokio::join!(create(&manifest, "t"), deletion);
    committed.unwrap();
    let is_gone = async || files(&bucket.root(), "_versions").await.is_empty();
    eventually("the withdrawal", is_gone).await;
}

#[tokio::test]
async fn a_commit_that_stalls_until_its_version_is_pruned_is_not_acknowledged() {
    let bucket = Bucket::default();
    let (stalled, store) = bucket.open_pruning();
    let (other, _) = bucket.open_pruning();
    create(&stalled, "first").await.unwrap();
    store.set(Faults { stall_commit: SHORT_RETENTION * 4, ..Faults::default() });
    let writes = store.writes();
    let overtaking = async {
        eventually("the commit", async || store.writes() >= writes + 2).await;
        for id in ["a", "b"] {
            create(&other, id).await.unwrap();
        }
    };
    let (outcome, ()) = tokio::join!(create(&stalled, "late"), overtaking);
    assert!(matches!(outcome, Err(Error::Unavailable(_))), "{outcome:?}");
    assert_eq!(bucket.ids().await, ["a", "b", "first"]);
}

#[tokio::test]
async fn a_change_that_takes_longer_than_the_retention_window_still_commits() {
    let bucket = Bucket::default();
    let (manifest, _) = bucket.open_pruning();
    create(&manifest, "first").await.unwrap();
    let commit = manifest.commit(|edit| {
        std::thread::sleep(SHORT_RETENTION);
        edit.put(Entry::namespace("slow"))
    });
    commit.await.unwrap();
    assert_eq!(bucket.ids().await, ["first", "slow"]);
}
