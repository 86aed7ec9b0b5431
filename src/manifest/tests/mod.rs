//! Tests through the public handle. Storage is in memory unless a test needs a disk.

mod commits;
mod failures;
mod interop;
mod maintenance;
mod snapshots;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::AsArray;
use futures::TryStreamExt;
use object_store::memory::InMemory;

use super::{Entry, Kind, MANIFEST_DIR, Manifest, ManifestOptions, Snapshot};
use crate::cache::MemoryCache;
use crate::error::{Error, Result};
use crate::storage::faulty::{Faults, FaultyStore};
use crate::storage::{LanceAccess, Location};

const SHORT_RETENTION: Duration = Duration::from_millis(600);

/// A bucket that several processes can open.
#[derive(Default)]
struct Bucket(Arc<InMemory>);

impl Bucket {
    fn root(&self) -> Location {
        Location::in_store(self.0.clone())
    }

    fn open(&self) -> Manifest {
        self.open_with(ManifestOptions::default()).0
    }

    fn open_with(&self, options: ManifestOptions) -> (Manifest, FaultyStore) {
        let store = FaultyStore::new(&self.0, rand::random());
        (Manifest::new(store.root(), options).unwrap(), store)
    }

    fn open_pruning(&self) -> (Manifest, FaultyStore) {
        self.open_with(ManifestOptions { retention: SHORT_RETENTION, ..ManifestOptions::default() })
    }

    /// What a new process finds.
    async fn ids(&self) -> Vec<String> {
        ids(&self.open().latest().await.unwrap())
    }
}

async fn create(manifest: &Manifest, id: &str) -> Result<()> {
    let entry = Entry::table(id, id);
    let commit = manifest.commit(move |edit| match edit.get(entry.id()) {
        Some(_) => Err(Error::TableExists(entry.id().into())),
        None => edit.put(entry.clone()),
    });
    commit.await
}

fn numbered(number: usize) -> String {
    format!("t{number:07}")
}

async fn create_many(manifest: &Manifest, numbers: Range<usize>) {
    let commit = manifest.commit(move |edit| {
        let mut ids = numbers.clone().map(numbered);
        ids.try_for_each(|id| edit.put(Entry::table(&id, &id)))
    });
    commit.await.unwrap();
}

async fn remove_many(manifest: &Manifest, numbers: Range<usize>) {
    let commit = manifest
        .commit(move |edit| Ok(numbers.clone().all(|n| edit.remove(&numbered(n)).is_some())));
    assert!(commit.await.unwrap());
}

fn ids(snapshot: &Snapshot) -> Vec<String> {
    let all = snapshot.descendants("", None);
    let mut ids: Vec<_> = all.map(|entry| entry.id().to_owned()).collect();
    ids.sort();
    ids
}

pub(super) fn lance_access(root: &Location) -> LanceAccess {
    let caches = MemoryCache::new(1 << 20);
    LanceAccess::new(&root.child(MANIFEST_DIR), &caches).unwrap()
}

/// The ids that Lance's own reader finds, sorted.
pub(super) async fn ids_by_lance(root: &Location) -> Vec<String> {
    let dataset = lance_access(root).builder().load().await.unwrap();
    dataset.validate().await.unwrap();
    let rows = dataset.scan().try_into_batch().await.unwrap();
    let ids = rows["object_id"].as_string::<i32>().iter().flatten();
    let mut ids: Vec<_> = ids.map(str::to_owned).collect();
    ids.sort();
    ids
}

/// The names of the files in a subfolder of the manifest.
pub(super) async fn files(root: &Location, subfolder: &str) -> Vec<String> {
    let folder = root.child(MANIFEST_DIR).child(subfolder);
    let names = (folder.store().list(Some(folder.path())))
        .map_ok(|file| file.location.filename().unwrap().to_owned());
    names.try_collect().await.unwrap()
}

/// Waits for something that background work brings about. The limit only ends a hung test.
pub(super) async fn eventually<F: Future<Output = bool>>(what: &str, done: impl Fn() -> F) {
    let waiting = async {
        while !done().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let outcome = tokio::time::timeout(Duration::from_mins(1), waiting).await;
    assert!(outcome.is_ok(), "{what} never happened");
}
