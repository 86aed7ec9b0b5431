//! The model of the rows, which knows nothing of versions or files.
//!
//! A key is a register that holds the write that last set it, or nothing. A history is right if,
//! for each key, some order of its events respects real time and explains every read. A refused
//! operation is no event. One of unknown outcome may take effect once, at any later time, or never.

use std::collections::{BTreeSet, HashSet};

use super::rows::{Key, Row, Tenant, Write, tenant_of};

/// A reading of the logical clock.
pub type Time = u64;

pub const NEVER: Time = Time::MAX;

#[derive(Clone, Debug)]
pub enum Effect {
    Put(Vec<Key>, Write),
    /// Changes the row if it is there.
    Update(Key, Write),
    Delete(Vec<Key>),
    /// Leaves exactly these rows to a tenant, or to the table: a drop or a restore.
    Reset(Option<Tenant>, Vec<Row>),
    /// Finds exactly these rows in the table.
    Read(Vec<Row>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Times {
    Once,
    AtMostOnce,
    /// For a task that was cut short, and that whoever resumes it starts from the top.
    Any,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub effect: Effect,
    pub times: Times,
    pub began: Time,
    pub ended: Time,
}

fn write_of(rows: &[Row], key: Key) -> Option<Write> {
    rows.iter().find(|row| row.0 == key).map(|row| row.1)
}

impl Effect {
    fn named_keys(&self) -> Vec<Key> {
        match self {
            Self::Put(keys, _) | Self::Delete(keys) => keys.clone(),
            Self::Update(key, _) => vec![*key],
            Self::Reset(_, rows) | Self::Read(rows) => rows.iter().map(|row| row.0).collect(),
        }
    }

    pub fn concerns(&self, key: Key) -> bool {
        match self {
            Self::Reset(tenant, _) => tenant.is_none_or(|tenant| tenant == tenant_of(key)),
            Self::Read(_) => true,
            _ => self.named_keys().contains(&key),
        }
    }

    /// Whether a key can be in this state when the effect takes place.
    fn allows(&self, key: Key, state: Option<Write>) -> bool {
        let Self::Read(rows) = self else { return true };
        rows.iter().filter(|row| row.0 == key).map(|row| row.1).eq(state)
    }

    fn apply(&self, key: Key, state: Option<Write>) -> Option<Write> {
        match self {
            Self::Put(_, write) => Some(*write),
            Self::Update(_, write) => state.and(Some(*write)),
            Self::Delete(_) => None,
            Self::Reset(_, rows) => write_of(rows, key),
            Self::Read(_) => state,
        }
    }

    /// The rows that are known to have been in the table once this has taken place.
    pub fn proven_rows(&self) -> Vec<Row> {
        match self {
            Self::Put(keys, write) => keys.iter().map(|key| (*key, *write)).collect(),
            Self::Read(rows) => rows.clone(),
            Self::Update(key, write) => vec![(*key, *write)],
            Self::Delete(_) | Self::Reset(..) => Vec::new(),
        }
    }
}

/// The keys whose events no order explains.
pub fn unexplained_keys(history: &[Event]) -> Vec<Key> {
    let keys: BTreeSet<_> = history.iter().flat_map(|event| event.effect.named_keys()).collect();
    keys.into_iter().filter(|key| !is_linearizable(history, *key)).collect()
}

fn is_linearizable(history: &[Event], key: Key) -> bool {
    let events: Vec<_> = history.iter().filter(|event| event.effect.concerns(key)).collect();
    let mut seen = HashSet::new();
    let mut stack = vec![(events.iter().enumerate().map(|(at, _)| at).collect::<Vec<_>>(), None)];
    while let Some((remaining, state)) = stack.pop() {
        if remaining.iter().all(|&at| events[at].times != Times::Once) {
            return true;
        }
        if !seen.insert((remaining.clone(), state)) {
            continue;
        }
        let first_end = remaining.iter().map(|&at| events[at].ended).min().unwrap_or(NEVER);
        for &next in remaining.iter().filter(|&&at| events[at].began < first_end) {
            let Event { effect, times, .. } = events[next];
            let rest: Vec<_> = remaining.iter().copied().filter(|&at| at != next).collect();
            if *times != Times::Once {
                stack.push((rest.clone(), state));
            }
            if effect.allows(key, state) {
                let rest = if *times == Times::Any { remaining.clone() } else { rest };
                stack.push((rest, effect.apply(key, state)));
            }
        }
    }
    false
}

/// A write of which a read found only a part, although nothing else changed its keys.
pub fn torn_write(history: &[Event]) -> Option<Write> {
    let is_read = |event: &&Event| matches!(event.effect, Effect::Read(_));
    let (reads, changes): (Vec<&Event>, Vec<&Event>) = history.iter().partition(is_read);
    let is_changed_once =
        |key: &Key| changes.iter().filter(|it| it.effect.concerns(*key)).count() == 1;
    changes.iter().find_map(|change| {
        let Effect::Put(keys, write) = &change.effect else { return None };
        let sees_a_part = |read: &&Event| {
            let rows = read.effect.proven_rows();
            let found = keys.iter().filter(|key| rows.contains(&(**key, *write))).count();
            0 < found && found < keys.len()
        };
        (keys.iter().all(is_changed_once) && reads.iter().any(sees_a_part)).then_some(*write)
    })
}

mod tests {
    use super::*;

    /// One event after another. An outcome that is not certain stays open.
    fn history(effects: impl IntoIterator<Item = (Effect, Times)>) -> Vec<Event> {
        let event = |((effect, times), step): ((Effect, Times), Time)| {
            let ended = if times == Times::Once { 2 * step + 1 } else { NEVER };
            Event { effect, times, began: 2 * step, ended }
        };
        effects.into_iter().zip(0..).map(event).collect()
    }

    fn read(rows: &[Row]) -> (Effect, Times) {
        (Effect::Read(rows.to_vec()), Times::Once)
    }

    #[test]
    fn an_acknowledged_row_is_there_exactly_once() {
        let put = (Effect::Put(vec![7], 1), Times::Once);
        assert!(unexplained_keys(&history([put.clone(), read(&[(7, 1)])])).is_empty());
        assert_eq!(unexplained_keys(&history([put.clone(), read(&[])])), [7]);
        assert_eq!(unexplained_keys(&history([put, read(&[(7, 1), (7, 1)])])), [7]);
    }

    #[test]
    fn a_write_of_unknown_outcome_may_come_late_but_not_twice() {
        let mut effects = vec![
            (Effect::Put(vec![7], 1), Times::AtMostOnce),
            read(&[]),
            read(&[(7, 1)]),
            (Effect::Delete(vec![7]), Times::Once),
        ];
        assert!(unexplained_keys(&history(effects.clone())).is_empty());
        effects.push(read(&[(7, 1)]));
        assert_eq!(unexplained_keys(&history(effects)), [7]);
    }

    #[test]
    fn a_read_of_half_a_write_is_torn() {
        let put = (Effect::Put(vec![6, 7], 1), Times::AtMostOnce);
        assert_eq!(torn_write(&history([put.clone(), read(&[(6, 1), (7, 1)])])), None);
        assert_eq!(torn_write(&history([put, read(&[(7, 1)])])), Some(1));
    }
}
