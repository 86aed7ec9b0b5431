//! Compaction and pruning.

use futures::future::join_all;

use super::*;
use crate::manifest::fragment::Fragment;
use crate::storage::{Storage, StorageOptions};

fn fragments(manifest: &Manifest) -> Vec<Fragment> {
    manifest.0.tracker.view().unwrap().version.fragments.clone()
}

async fn versions(root: &Location) -> Vec<u64> {
    let number = |name: &String| u64::MAX - name[..20].parse::<u64>().unwrap();
    let mut numbers: Vec<_> = files(root, "_versions").await.iter().map(number).collect();
    numbers.sort_unstable();
    numbers
}

/// Makes one commit. It retries, as on a busy machine an attempt can outlast the short retention.
async fn touch(manifest: &Manifest) {
    let id = uuid::Uuid::new_v4().to_string();
    let attempt = async || !matches!(create(manifest, &id).await, Err(Error::Unavailable(_)));
    eventually("a commit", attempt).await;
}

#[tokio::test]
async fn fragments_stay_few_and_rows_dropped_during_a_merge_stay_dropped() {
    let bucket = Bucket::default();
    let manifest = bucket.open();
    let follower = bucket.open();
    for round in 0..120 {
        create_many(&manifest, round * 100..(round + 1) * 100).await;
        remove_many(&manifest, round * 10..(round + 1) * 10).await;
        follower.latest().await.unwrap();
    }
    let merged = async || fragments(&manifest).iter().any(|f| f.live_rows() > 4096);
    eventually("a merge", merged).await;
    assert!(fragments(&manifest).len() <= 12);
    let expected: Vec<_> = (1200..12000).map(numbered).collect();
    assert_eq!(ids(&follower.latest().await.unwrap()), expected);
    assert_eq!(ids_by_lance(&bucket.root()).await, expected);
}

#[tokio::test]
async fn a_mostly_deleted_fragment_is_rewritten() {
    let bucket = Bucket::default();
    let manifest = bucket.open();
    create_many(&manifest, 0..2000).await;
    remove_many(&manifest, 0..1500).await;
    let stored = || fragments(&manifest).iter().map(Fragment::physical_rows).sum::<u64>();
    eventually("the rewrite", async || stored() == 500).await;
    assert_eq!(bucket.ids().await.len(), 500);
}

#[tokio::test]
async fn pruning_on_a_disk_leaves_one_version_and_its_files() {
    let dir = tempfile::tempdir().unwrap();
    let uri = dir.path().to_str().unwrap();
    let options = StorageOptions::default();
    let root = Storage::open(uri, &[], &options);
    let root = root.await.unwrap().root().clone();
    let options = ManifestOptions { retention: SHORT_RETENTION * 4, ..ManifestOptions::default() };
    let replicas = [(); 2].map(|()| Manifest::new(root.clone(), options.clone()).unwrap());
    for _ in 0..5 {
        join_all(replicas.iter().map(touch)).await;
    }
    let pruned = async || versions(&root).await == [10] && files(&root, "data").await.len() == 1;
    eventually("pruning", pruned).await;
    assert_eq!(ids_by_lance(&root).await.len(), 10);
}

#[tokio::test]
async fn pruning_stops_asking_once_it_is_done() {
    let bucket = Bucket::default();
    let (manifest, store) = bucket.open_pruning();
    touch(&manifest).await;
    let rests = async || {
        let before = store.requests();
        tokio::time::sleep(SHORT_RETENTION * 2).await;
        store.requests() == before
    };
    eventually("silence", rests).await;
}

#[tokio::test]
async fn pruning_keeps_tagged_versions_and_the_one_an_idle_stock_client_probes_for() {
    let bucket = Bucket::default();
    let root = bucket.root();
    let (manifest, _) = bucket.open_pruning();
    let unpruned = bucket.open();
    touch(&unpruned).await;
    touch(&unpruned).await;
    let mut lance = lance_access(&root).builder().load().await.unwrap();
    lance.tags().create("kept", 1).await.unwrap();
    // Version 3 erases the config, as a stock writer does.
    let erased = [("lance.auto_cleanup.older_than", None::<&str>)];
    lance.update_config(erased).await.unwrap();
    for _ in 4..=7 {
        touch(&manifest).await;
    }
    eventually("pruning", async || versions(&root).await == [1, 3, 4, 7]).await;
    let tagged = lance.checkout_version("kept").await.unwrap();
    assert_eq!(tagged.scan().try_into_batch().await.unwrap().num_rows(), 1);
}

#[tokio::test]
async fn a_file_that_no_version_ever_took_is_deleted_in_the_end() {
    use object_store::ObjectStoreExt;

    let bucket = Bucket::default();
    let (manifest, _) = bucket.open_pruning();
    let orphan = "root/__manifest/data/orphan.lance".into();
    bucket.0.put(&orphan, "left by a crash".into()).await.unwrap();
    let is_gone = async || {
        touch(&manifest).await;
        bucket.0.head(&orphan).await.is_err()
    };
    eventually("its removal", is_gone).await;
    assert_eq!(bucket.ids().await, ids(&manifest.latest().await.unwrap()));
}

#[tokio::test]
async fn a_large_fragment_is_purged_later_even_if_its_writer_has_gone() {
    let bucket = Bucket::default();
    let writer = bucket.open();
    create_many(&writer, 0..5000).await;
    let before = files(&bucket.root(), "data").await;
    let purge = writer.commit(|edit| {
        edit.purge();
        Ok(edit.remove(&numbered(7)).is_some())
    });
    assert!(purge.await.unwrap());
    assert_eq!(files(&bucket.root(), "data").await, before);
    drop(writer);

    let (heir, _) = bucket.open_pruning();
    heir.latest().await.unwrap();
    heir.resume_purge().await.unwrap();
    let is_gone = async || !files(&bucket.root(), "data").await.contains(&before[0]);
    eventually("the deletion of the file that held the row", is_gone).await;
    let expected: Vec<_> = (0..5000).filter(|it| *it != 7).map(numbered).collect();
    assert_eq!(ids_by_lance(&bucket.root()).await, expected);
}
