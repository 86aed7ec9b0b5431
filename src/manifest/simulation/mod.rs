//! Replicas that race over one misbehaving store, checked against a model.
//!
//! `PENNON_SIM_SEEDS` sets how many seeds run, and `PENNON_SIM_SEED` runs one. A seed fixes the
//! workloads, fault rates and random streams. Time is real, so the interleaving still varies.

mod checker;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arrow::array::RecordBatchIterator;
use futures::future::join_all;
use lance::dataset::{WriteMode, WriteParams};
use object_store::memory::InMemory;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::sleep;

use self::checker::{Call, Value, violation};
use super::tests::{eventually, files, ids_by_lance, lance_access};
use super::{Edit, Entry, Kind, Manifest, ManifestOptions, Snapshot, columns};
use crate::error::{Error, Result};
use crate::storage::Location;
use crate::storage::faulty::{Faults, FaultyStore};

const DEFAULT_SEEDS: u64 = 2;
const RETENTION: Duration = Duration::from_millis(400);
const BUSY_REPLICAS: usize = 3;
const CLIENTS_PER_REPLICA: usize = 3;
const CALLS_PER_CLIENT: usize = 60;
const NAMES: usize = 6;

#[derive(Default)]
struct History {
    clock: AtomicU64,
    calls: Mutex<Vec<Call>>,
}

impl History {
    fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Ordering::SeqCst)
    }

    async fn record(
        &self,
        name: usize,
        swap: Option<(Value, Value)>,
        call: impl Future<Output = Result<Value>>,
    ) -> Option<Value> {
        let began = self.tick();
        let found = match call.await {
            Ok(found) => Some(found),
            Err(Error::Unavailable(_)) => None,
            Err(other) => panic!("a fault of the store was reported as {other:?}"),
        };
        self.calls.lock().push(Call {
            name,
            swap,
            began,
            returned: found.map(|found| (self.tick(), found)),
        });
        found
    }

    async fn read(&self, replica: &Manifest, name: usize) -> Option<Value> {
        let read = async { Ok(value(&*replica.snapshot().await?, name)) };
        self.record(name, None, read).await
    }
}

fn id(name: usize) -> String {
    format!("name{name}")
}

fn value(snapshot: &Snapshot, name: usize) -> Value {
    let entry = snapshot.get(&id(name))?;
    Some(entry.location().unwrap().parse().unwrap())
}

fn swap(edit: &mut Edit, name: usize, (expected, new): (Value, Value)) -> Result<Value> {
    let found = value(edit, name);
    match new {
        _ if found != expected => {}
        Some(new) => edit.put(Entry::table(&id(name), &new.to_string()))?,
        None => drop(edit.remove(&id(name))),
    }
    Ok(found)
}

/// The range of the filler rows, which exist to trigger compaction. The range is itself a row.
fn filler(snapshot: &Snapshot) -> Range<u64> {
    let bounds = snapshot.get("filler").and_then(Entry::location);
    let (start, end) = bounds.unwrap_or("0..0").split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

fn filler_id(number: u64) -> String {
    format!("filler${number:08}")
}

fn shift_filler(edit: &mut Edit, remove: u64, add: u64) -> Result<()> {
    let old = filler(edit);
    let new = (old.start + remove).min(old.end)..old.end + add;
    for number in old.start..new.start {
        let gone = edit.remove(&filler_id(number));
        gone.ok_or_else(|| Error::internal("a row was lost"))?;
    }
    for number in old.end..new.end {
        edit.put(Entry::table(&filler_id(number), "somewhere"))?;
    }
    edit.put(Entry::table("filler", &format!("{new:?}")))
}

fn assert_whole(snapshot: &Snapshot) {
    let rows = snapshot.children("filler", Kind::Table, None);
    let whole = rows.map(Entry::id).eq(filler(snapshot).map(filler_id));
    assert!(whole, "{snapshot:?} shows part of a commit");
}

async fn client(replica: Manifest, history: Arc<History>, seed: u64, calls: usize) {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut last_seen = [None; NAMES];
    for _ in 0..calls {
        let name = rng.random_range(0..NAMES);
        if rng.random_bool(0.4) {
            last_seen[name] = history.read(&replica, name).await.flatten();
            continue;
        }
        let expected = last_seen[name];
        let new = (expected.is_none() || rng.random_bool(0.5)).then(|| history.tick());
        let shift = (rng.random_range(0..100), rng.random_range(0..400));
        let shift = rng.random_bool(0.2).then_some(shift);
        let commit = replica.commit(move |edit| {
            if let Some((remove, add)) = shift {
                shift_filler(edit, remove, add)?;
            }
            swap(edit, name, (expected, new))
        });
        let found = history.record(name, Some((expected, new)), commit).await;
        last_seen[name] = found.and_then(|found| if found == expected { new } else { found });
    }
    if let Some(snapshot) = replica.cached() {
        assert_whole(&snapshot);
    }
}

fn random_faults(rng: &mut StdRng) -> Faults {
    Faults {
        delay: Duration::from_micros(rng.random_range(0..3000)),
        fail: rng.random_range(0.0..0.02),
        lose_reply: rng.random_range(0.0..0.05),
        repeat: rng.random_range(0.0..0.1),
        apply_late: rng.random_range(0.0..0.02),
        ..Faults::default()
    }
}

fn open(store: &FaultyStore, seed: u64) -> Manifest {
    let options = ManifestOptions { retention: RETENTION, ..ManifestOptions::default() };
    Manifest::seeded(store.root(), options, seed).unwrap()
}

async fn simulate(seed: u64) {
    let mut rng = StdRng::seed_from_u64(seed);
    let shared = Arc::new(InMemory::new());
    let history = Arc::new(History::default());
    let stores: Vec<_> =
        (0..BUSY_REPLICAS + 2).map(|_| FaultyStore::new(&shared, rng.random())).collect();
    let replicas: Vec<_> = stores.iter().map(|s| open(s, rng.random())).collect();
    let (busy, idle) = replicas.split_at(BUSY_REPLICAS);
    let root = stores[0].root();
    let versions = async || files(&Location::in_store(shared.clone()), "_versions").await;

    // The idle replicas learn of an early version, and then sleep until its successor is pruned.
    let first = async || busy[0].commit(|edit| shift_filler(edit, 0, 1)).await;
    eventually("the first commit", async || first().await.is_ok()).await;
    for replica in idle {
        eventually("the first read", async || replica.latest().await.is_ok()).await;
    }
    let asleep_at = idle[1].cached().unwrap().version();
    let successor = format!("{:020}.manifest", u64::MAX - (asleep_at + 1));
    eventually("the second commit", async || first().await.is_ok()).await;

    let mut clients = Vec::new();
    for (replica, store) in busy.iter().zip(&stores) {
        store.set(random_faults(&mut rng));
        for _ in 0..CLIENTS_PER_REPLICA {
            let calls = client(replica.clone(), history.clone(), rng.random(), CALLS_PER_CLIENT);
            clients.push(tokio::spawn(calls));
        }
    }
    eventually("pruning", async || {
        sleep(RETENTION / 4).await;
        drop(first().await);
        !versions().await.contains(&successor)
    })
    .await;
    // One wakes up to read, and the other to write.
    for name in 0..NAMES {
        history.read(&idle[0], name).await;
    }
    let create = (None, Some(history.tick()));
    let commit = idle[1].commit(move |edit| swap(edit, 0, create));
    history.record(0, Some(create), commit).await;
    for (replica, store) in idle.iter().zip(&stores[BUSY_REPLICAS..]) {
        store.set(random_faults(&mut rng));
        let calls = client(replica.clone(), history.clone(), rng.random(), 10);
        clients.push(tokio::spawn(calls));
    }
    for outcome in join_all(clients).await {
        outcome.unwrap();
    }

    // Once storage behaves, all agree with a new process and with Lance itself.
    for store in &stores {
        store.set(Faults::default());
    }
    sleep(RETENTION * 2).await;
    let newcomer = Manifest::new(root.clone(), ManifestOptions::default()).unwrap();
    let expected = newcomer.latest().await.unwrap();
    assert_whole(&expected);
    let ids = expected.descendants("", None).map(|e| e.id().to_owned());
    let ids: BTreeSet<String> = ids.collect();
    assert!(ids_by_lance(&root).await.iter().eq(&ids));
    for replica in &replicas {
        eventually("a last read", async || replica.latest().await.is_ok()).await;
        let snapshot = replica.cached().unwrap();
        let rows = snapshot.descendants("", None);
        assert!(rows.eq(expected.descendants("", None)));
    }
    for name in 0..NAMES {
        history.read(&newcomer, name).await.unwrap();
    }

    let calls = history.calls.lock();
    if let Some(calls) = violation(&calls) {
        panic!("no order explains {calls:#?}");
    }
    let swapped =
        |call: &&Call| matches!((call.swap, call.returned), (Some(s), Some(r)) if s.0 == r.1);
    assert!(calls.iter().filter(swapped).count() > NAMES, "nothing was committed");
}

#[tokio::test]
async fn racing_replicas_on_a_faulty_store_are_linearizable() {
    let setting = |name| std::env::var(name).ok().map(|n| n.parse::<u64>().unwrap());
    let seeds = match setting("PENNON_SIM_SEED") {
        Some(seed) => seed..=seed,
        None => 1..=setting("PENNON_SIM_SEEDS").unwrap_or(DEFAULT_SEEDS),
    };
    for seed in seeds {
        let outcome = tokio::spawn(simulate(seed)).await;
        assert!(outcome.is_ok(), "failed with PENNON_SIM_SEED={seed}");
    }
}

/// Creates a name as a replica would that let Lance commit, and so rebase after a lost race.
async fn create_with_lance(
    replica: &Manifest,
    both_checked: &tokio::sync::Barrier,
    new: u64,
) -> Result<Value> {
    let snapshot = replica.latest().await?;
    let access = lance_access(replica.root());
    let builder = access.builder().with_version(snapshot.version());
    let mut dataset = builder.load().await?;
    let found = value(&snapshot, 0);
    both_checked.wait().await;
    if found.is_none() {
        let schema = snapshot.header.arrow.clone();
        let row = columns::to_batch(&schema, &[Entry::table(&id(0), &new.to_string())])?;
        let params = WriteParams { mode: WriteMode::Append, ..access.write_params() };
        let rows = RecordBatchIterator::new([Ok(row)], schema);
        dataset.append(rows, Some(params)).await?;
    }
    Ok(found)
}

#[tokio::test]
async fn the_checker_fails_when_lance_rebases_the_losing_commit() {
    for lance_commits in [false, true] {
        let shared = Arc::new(InMemory::new());
        let history = History::default();
        let open = |seed| {
            Manifest::new(FaultyStore::new(&shared, seed).root(), ManifestOptions::default())
        };
        let replicas = [0, 1].map(|seed| open(seed).unwrap());
        let first = replicas[0].commit(|edit| shift_filler(edit, 0, 1));
        first.await.unwrap();
        let both_checked = tokio::sync::Barrier::new(2);
        let create = async |replica: &Manifest, new| {
            if lance_commits {
                return create_with_lance(replica, &both_checked, new).await;
            }
            replica.latest().await?;
            both_checked.wait().await;
            let commit = replica.commit(move |edit| swap(edit, 0, (None, Some(new))));
            commit.await
        };
        let racing = (replicas.iter().zip(1..))
            .map(|(replica, new)| history.record(0, Some((None, Some(new))), create(replica, new)));
        join_all(racing).await;
        assert_eq!(violation(&history.calls.lock()).is_some(), lance_commits);
    }
}
