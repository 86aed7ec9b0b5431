//! What a seed stands for: the kind of table, the faults, and a few rounds of operations.
//!
//! A seed draws its operations from only a few kinds, so that those kinds meet each other often.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::rows::{Key, TENANTS, Tenant, Write, tenant_of};
use crate::dataset::{CollectorOptions, Safeguard};
use crate::storage::faulty::Faults;

/// A lease or a grace period that a stopped operation outlasts.
pub const SHORT: Duration = Duration::from_millis(30);
/// One that outlasts the run.
const LONG: Duration = Duration::from_hours(1);
const ROUNDS: usize = 3;
/// The keys that operations fight over. The table starts without the last two.
const CONTENDED_KEYS: [Key; 5] = [0, 1, 4, 8, 9];
const FIRST_FRESH_KEY: Key = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Plain,
    Partitioned {
        atomic: bool,
        /// Whether both tenants start in one partition.
        shared: bool,
    },
}

/// How a client that writes a dataset's files by itself commits them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectCommit {
    ToStorage,
    /// It stages a manifest and has a replica publish it, as in managed versioning.
    ThroughServer,
}

#[derive(Clone, Debug)]
pub enum Operation {
    Insert(Vec<Key>),
    Upsert(Vec<Key>),
    Update(Key),
    Delete(Key),
    Purge(Key),
    Drop(Tenant),
    Optimize,
    /// Collects all replaced versions twice, with the lease of their slots running out in between.
    Collect,
    /// The second sweep of an erasure, which deletes the files that no version names.
    Sweep,
    Index(&'static str),
    Tag,
    Restore(Tenant),
    AddColumn,
    Repartition,
    ResumeTask,
    Read,
    DirectAppend(Key),
    /// With `quotes`, the predicate also holds the marker of the key's first row.
    DirectDelete {
        key: Key,
        quotes: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Step {
    pub number: Write,
    pub replica: usize,
    /// The tenant that the request's id selects, if it does not name the whole table.
    pub selector: Option<Tenant>,
    pub operation: Operation,
}

/// Where the first operation of a round is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    AfterFile,
    BeforeCommit,
    AfterCommit,
    BeforeCatalogCommit,
    BeforeTag,
    BeforeRead,
    BeforeDelete,
}

#[derive(Clone, Copy, Debug)]
pub struct Stop {
    pub point: Point,
    /// How often the point is passed first.
    pub skip: usize,
    /// Otherwise the operation goes on once the clients of its round are done.
    pub crashes: bool,
}

#[derive(Debug)]
pub struct Round {
    pub lead: Step,
    pub stop: Option<Stop>,
    /// The clients run beside one another. Each takes its steps in order.
    pub clients: Vec<Vec<Step>>,
    /// A step that follows the clients, while the lead is still stopped.
    pub last: Option<Step>,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub shape: Shape,
    pub replicas: usize,
    /// Whether the store is like a directory, where Lance keeps a hint of the latest version.
    pub has_hints: bool,
    pub direct: Option<DirectCommit>,
    pub collector: CollectorOptions,
    pub faults: Faults,
}

pub struct Plan {
    pub setup: Setup,
    pub rounds: Vec<Round>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Insert,
    Upsert,
    Update,
    Delete,
    Purge,
    Drop,
    Optimize,
    Index,
    Tag,
    Restore,
    AddColumn,
    Repartition,
    Read,
    DirectAppend,
    DirectDelete,
}

impl Setup {
    /// Whether a run can depend on this safeguard at all.
    pub fn relies_on(&self, safeguard: Safeguard) -> bool {
        let CollectorOptions { slot_lease, orphan_grace, .. } = self.collector;
        match safeguard {
            Safeguard::SlotLease => slot_lease == LONG,
            Safeguard::ConfirmHead => slot_lease == SHORT,
            Safeguard::OutcomeLookup => self.faults.repeat > 0.0,
            Safeguard::OrphanGrace => self.direct == Some(DirectCommit::ToStorage),
            Safeguard::OrphanFence => orphan_grace == SHORT,
            Safeguard::HistoryCheck => self.direct.is_some() && slot_lease == SHORT,
            _ => true,
        }
    }
}

impl Operation {
    pub fn is_direct(&self) -> bool {
        matches!(self, Self::DirectAppend(_) | Self::DirectDelete { .. })
    }

    fn points(&self, shape: Shape) -> &'static [Point] {
        use Point::{
            AfterCommit, AfterFile, BeforeCatalogCommit, BeforeCommit, BeforeDelete, BeforeRead,
            BeforeTag,
        };
        let is_atomic = matches!(shape, Shape::Partitioned { atomic: true, .. });
        match self {
            Self::Read => &[BeforeRead],
            Self::Tag => &[BeforeTag],
            Self::Restore(_) => &[BeforeCommit],
            Self::DirectDelete { .. } => &[AfterFile, AfterFile, BeforeCommit],
            Self::Optimize | Self::Purge(_) => {
                &[AfterFile, AfterFile, BeforeCommit, BeforeCommit, AfterCommit, BeforeDelete]
            }
            Self::Drop(_) | Self::Repartition => {
                &[AfterFile, BeforeCommit, AfterCommit, BeforeCatalogCommit, BeforeDelete]
            }
            _ if is_atomic => &[AfterFile, BeforeCommit, BeforeCommit, BeforeCatalogCommit],
            _ => &[AfterFile, AfterFile, BeforeCommit, BeforeCommit, BeforeCommit, AfterCommit],
        }
    }
}

impl Plan {
    /// The replicas run `without` a safeguard, if one is given.
    pub fn draw(seed: u64, without: Option<Safeguard>) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let shape = match rng.random_range(0..5) {
            0 => Shape::Plain,
            draw => Shape::Partitioned { atomic: draw == 1, shared: rng.random_bool(0.5) },
        };
        let kinds = draw_kinds(&mut rng, shape);
        let ways = [DirectCommit::ToStorage, DirectCommit::ThroughServer];
        let has_direct = kinds.contains(&Kind::DirectAppend) || kinds.contains(&Kind::DirectDelete);
        let mut direct = has_direct.then(|| *ways.choose(&mut rng).unwrap());
        // Only the server can hold a partition's writers off while its namespace's schema changes.
        if shape != Shape::Plain && kinds.contains(&Kind::AddColumn) {
            direct = direct.and(Some(DirectCommit::ThroughServer));
        }
        // A commit straight to storage is safe only if it is quicker than both.
        let mut period = || {
            if rng.random_bool(0.5) || direct == Some(DirectCommit::ToStorage) {
                LONG
            } else {
                SHORT
            }
        };
        let collector = CollectorOptions { slot_lease: period(), orphan_grace: period(), without };
        let setup = Setup {
            seed,
            shape,
            replicas: rng.random_range(2..=3),
            has_hints: rng.random_bool(0.5),
            direct,
            collector,
            faults: draw_faults(&mut rng),
        };
        let mut planner =
            Planner { rng, setup: &setup, kinds, steps: 0, next_key: FIRST_FRESH_KEY };
        let mut rounds: Vec<_> = (0..ROUNDS).map(|_| planner.round()).collect();
        quote_markers(&mut rounds);
        Self { setup, rounds }
    }
}

fn draw_faults(rng: &mut StdRng) -> Faults {
    let delay = Duration::from_micros(rng.random_range(0..1000));
    if rng.random_bool(0.6) {
        return Faults { delay, ..Faults::default() };
    }
    Faults {
        delay,
        fail: rng.random_range(0.0..0.01),
        lose_reply: rng.random_range(0.0..0.08),
        repeat: rng.random_range(0.0..0.15),
        apply_late: rng.random_range(0.0..0.04),
        ..Faults::default()
    }
}

/// Two kinds that change rows, and one or two others.
fn draw_kinds(rng: &mut StdRng, shape: Shape) -> Vec<Kind> {
    let mut writes = vec![Kind::Insert, Kind::Upsert, Kind::Update, Kind::Delete];
    let mut others = vec![Kind::Optimize, Kind::Optimize, Kind::Index, Kind::Tag, Kind::Restore];
    others.extend([Kind::AddColumn, Kind::Read]);
    if let Shape::Partitioned { .. } = shape {
        others.extend([Kind::Purge, Kind::Purge, Kind::Purge, Kind::Drop, Kind::Repartition]);
    }
    if !matches!(shape, Shape::Partitioned { atomic: true, .. }) {
        writes.extend([Kind::DirectAppend, Kind::DirectDelete]);
    }
    let mut kinds: Vec<_> = writes.choose_multiple(rng, 2).copied().collect();
    let count = rng.random_range(1..=2);
    kinds.extend(others.choose_multiple(rng, count));
    // A restore takes one dataset back, and the model could not say which rows are in it.
    if kinds.contains(&Kind::Repartition) {
        kinds.retain(|kind| *kind != Kind::Restore);
    }
    kinds
}

/// A predicate that is sent after an erasure would bring the marker that it quotes back to storage.
fn quote_markers(rounds: &mut [Round]) {
    for round in rounds {
        let mut steps: Vec<_> = round.clients.iter_mut().flatten().collect();
        steps.push(&mut round.lead);
        if steps.iter().any(|it| matches!(it.operation, Operation::Purge(_) | Operation::Drop(_))) {
            return;
        }
        for step in steps {
            if let Operation::DirectDelete { quotes, .. } = &mut step.operation {
                *quotes = true;
            }
        }
    }
}

struct Planner<'a> {
    rng: StdRng,
    setup: &'a Setup,
    kinds: Vec<Kind>,
    steps: usize,
    next_key: Key,
}

impl Planner<'_> {
    fn round(&mut self) -> Round {
        let lead = self.random_step(None);
        let stop = self.rng.random_bool(0.8).then(|| self.stop(&lead.operation));
        // The lead may hold a lock of its replica while it is stopped.
        let busy = stop.filter(|stop| !stop.crashes).map(|_| lead.replica);
        let mut clients = Vec::new();
        for _ in 0..self.rng.random_range(1..=2) {
            let steps = if clients.is_empty() { self.rng.random_range(1..=2) } else { 1 };
            clients.push((0..steps).map(|_| self.random_step(busy)).collect::<Vec<_>>());
        }
        let is_task = matches!(
            lead.operation,
            Operation::Drop(_) | Operation::Repartition | Operation::AddColumn
        );
        if is_task && self.setup.shape != Shape::Plain && self.rng.random_bool(0.6) {
            clients[0].insert(0, self.step(Operation::ResumeTask, busy));
        }
        let last = match self.rng.random_range(0..10) {
            0..5 => Some(self.step(Operation::Collect, busy)),
            5 if self.setup.shape != Shape::Plain => Some(self.step(Operation::Sweep, busy)),
            _ => None,
        };
        Round { lead, stop, clients, last }
    }

    fn stop(&mut self, operation: &Operation) -> Stop {
        let point = *operation.points(self.setup.shape).choose(&mut self.rng).unwrap();
        let most_skipped = match operation {
            Operation::Repartition => 3,
            Operation::Purge(_) | Operation::Drop(_) => 2,
            Operation::Optimize => 1,
            _ => 0,
        };
        let crashes = !operation.is_direct() && self.rng.random_bool(0.2);
        Stop { point, skip: self.rng.random_range(0..=most_skipped), crashes }
    }

    fn random_step(&mut self, busy: Option<usize>) -> Step {
        let key = self.known_key();
        let operation = match *self.kinds.choose(&mut self.rng).unwrap() {
            Kind::Insert => {
                let count = self.rng.random_range(1..=2);
                Operation::Insert((0..count).map(|_| self.fresh_key()).collect())
            }
            Kind::Upsert => {
                let choices: [&[Key]; 5] = [&[0], &[8], &[8], &[8, 9], &[1, 8]];
                Operation::Upsert(choices.choose(&mut self.rng).unwrap().to_vec())
            }
            Kind::Update => Operation::Update(key),
            Kind::Delete => Operation::Delete(key),
            Kind::Purge => Operation::Purge(key),
            Kind::Drop => Operation::Drop(tenant_of(key)),
            Kind::Optimize => Operation::Optimize,
            Kind::Index => Operation::Index(["id", "marker"].choose(&mut self.rng).unwrap()),
            Kind::Tag => Operation::Tag,
            Kind::Restore => Operation::Restore(TENANTS[0]),
            Kind::AddColumn => Operation::AddColumn,
            Kind::Repartition => Operation::Repartition,
            Kind::Read => Operation::Read,
            Kind::DirectDelete => Operation::DirectDelete { key, quotes: false },
            Kind::DirectAppend => Operation::DirectAppend(self.fresh_key()),
        };
        self.step(operation, busy)
    }

    fn step(&mut self, operation: Operation, busy: Option<usize>) -> Step {
        let keys = match &operation {
            Operation::Insert(keys) | Operation::Upsert(keys) => keys.as_slice(),
            Operation::Update(key) | Operation::Delete(key) | Operation::Purge(key) => {
                std::slice::from_ref(key)
            }
            _ => &[],
        };
        let is_selected = self.setup.shape != Shape::Plain && self.rng.random_bool(0.6);
        let selector = match keys {
            [key] if is_selected => Some(tenant_of(*key)),
            _ => None,
        };
        let free: Vec<_> = (0..self.setup.replicas).filter(|it| Some(*it) != busy).collect();
        self.steps += 1;
        Step {
            number: self.steps,
            replica: *free.choose(&mut self.rng).unwrap(),
            selector,
            operation,
        }
    }

    fn known_key(&mut self) -> Key {
        if self.next_key > FIRST_FRESH_KEY && self.rng.random_bool(0.2) {
            return self.rng.random_range(FIRST_FRESH_KEY..self.next_key);
        }
        // Most races need two operations in one partition, so one tenant gets most of them.
        let weight = |key: &Key| if *key == 0 { 4 } else { 2 - key % 2 };
        *CONTENDED_KEYS.choose_weighted(&mut self.rng, weight).unwrap()
    }

    fn fresh_key(&mut self) -> Key {
        self.next_key += 1;
        self.next_key - 1
    }
}
