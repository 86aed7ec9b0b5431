//! Replicas and a direct writer that race over the rows of one table, on a store that misbehaves.
//!
//! A seed gives a [`Plan`]: a few rounds of operations, with pauses, crashes and faults. What the
//! operations report, and what storage holds after each round, is checked against a model of the
//! rows and the rules of [`Rule`](findings::Rule).
//!
//! `PENNON_SIM_SEEDS` sets how many seeds run, and `PENNON_SIM_SEED` runs one. Time is real, so the
//! interleaving of one seed still varies. A seed that fails prints its plan and every write.

mod audit;
mod cluster;
mod direct;
mod findings;
mod model;
mod operations;
mod overtaken;
mod plan;
mod rounds;
mod rows;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use parking_lot::Mutex;

use self::findings::{Findings, Rule};
use self::plan::Plan;
use crate::dataset::Safeguard;
use crate::runtime::THREAD_STACK_BYTES;
use crate::storage::faulty::Journal;

const DEFAULT_SEEDS: u64 = 30;
/// A direct delete that is rebased over a pruned compaction. Few seeds come to that.
const STALE_DIRECT_DELETE_SEED: u64 = 876;
/// Within this many seeds, the loss of any safeguard must show.
const SAFEGUARD_SEEDS: u64 = 1000;
/// A seed spends about half of its time waiting.
const SEEDS_PER_CORE: usize = 2;

struct Failure {
    seed: u64,
    findings: Findings,
    journal: Journal,
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

/// Each seed has a runtime of its own, so that its background tasks end with it.
fn run_seed(seed: u64, without: Option<Safeguard>) -> Option<Failure> {
    let findings = Findings::default();
    let journal = Journal::default();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .thread_stack_size(THREAD_STACK_BYTES)
        .enable_all()
        .build()
        .unwrap();
    let run = Box::pin(rounds::simulate(Plan::draw(seed, without), &findings, &journal));
    if catch_unwind(AssertUnwindSafe(|| runtime.block_on(run))).is_err() {
        findings.add(Rule::Progress, "the run panicked");
    }
    runtime.shutdown_background();
    (!findings.is_empty()).then_some(Failure { seed, findings, journal })
}

/// Runs seeds on all cores, and starts no more once one has failed in a way that `is_enough`.
fn run_seeds(
    seeds: impl Iterator<Item = u64> + Send,
    without: Option<Safeguard>,
    is_enough: fn(&Failure) -> bool,
) -> Vec<Failure> {
    let seeds = Mutex::new(seeds);
    let failures = Mutex::new(Vec::new());
    let next_seed = || seeds.lock().next().filter(|_| !failures.lock().iter().any(is_enough));
    let work = || {
        while let Some(seed) = next_seed() {
            if let Some(failure) = run_seed(seed, without) {
                failures.lock().push(failure);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) * SEEDS_PER_CORE {
            let builder = thread::Builder::new().stack_size(THREAD_STACK_BYTES);
            builder.spawn_scoped(scope, work).unwrap();
        }
    });
    failures.into_inner()
}

#[test]
fn no_row_is_lost_doubled_or_brought_back() {
    let seeds: Vec<_> = match (setting("PENNON_SIM_SEED"), setting("PENNON_SIM_SEEDS")) {
        (Some(seed), _) => vec![seed],
        (None, Some(count)) => (1..=count).collect(),
        (None, None) => (1..=DEFAULT_SEEDS).chain([STALE_DIRECT_DELETE_SEED]).collect(),
    };
    let failures = run_seeds(seeds.into_iter(), None, |_| false);
    for Failure { seed, findings, journal } in &failures {
        println!("PENNON_SIM_SEED={seed}\n{journal}{findings}");
    }
    let seeds: Vec<_> = failures.iter().map(|failure| failure.seed).collect();
    assert!(seeds.is_empty(), "these seeds failed: {seeds:?}");
}

#[test]
#[ignore = "takes minutes; `make simulate` runs it"]
fn every_safeguard_is_needed() {
    let is_harm: fn(&Failure) -> bool = |failure| failure.findings.shows_harm();
    let is_unnoticed = |safeguard: &Safeguard| {
        let is_relevant = |seed: &u64| Plan::draw(*seed, None).setup.relies_on(*safeguard);
        let failures =
            run_seeds((1..=SAFEGUARD_SEEDS).filter(is_relevant), Some(*safeguard), is_harm);
        let harmed = failures.into_iter().find(is_harm);
        if let Some(Failure { seed, findings, .. }) = &harmed {
            println!("without {safeguard:?}, seed {seed} fails:\n{findings}");
        }
        harmed.is_none()
    };
    let unnoticed: Vec<_> = Safeguard::ALL.into_iter().filter(is_unnoticed).collect();
    assert!(unnoticed.is_empty(), "no seed fails without {unnoticed:?}");
}
