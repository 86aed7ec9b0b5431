//! Decides whether a history is linearizable, knowing nothing of versions.
//!
//! The model of a name is a register with compare-and-swap, which covers create, replace and drop.
//! Names are independent, so each is checked alone, by a search for an order of its calls.

use std::collections::HashSet;

/// What a name holds. No value is written twice.
pub type Value = Option<u64>;

#[derive(Clone, Debug)]
pub struct Call {
    pub name: usize,
    /// Write the second if the name holds the first. `None` for a read.
    pub swap: Option<(Value, Value)>,
    pub began: u64,
    /// When it returned, and what it found there. `None` if it failed, in which case it may take
    /// effect at any later time, or never.
    pub returned: Option<(u64, Value)>,
}

impl Call {
    fn apply(&self, state: Value) -> Value {
        match self.swap {
            Some((expected, new)) if expected == state => new,
            _ => state,
        }
    }
}

/// The calls on a name that no order explains, if there is such a name.
pub fn violation(history: &[Call]) -> Option<Vec<&Call>> {
    let names: HashSet<usize> = history.iter().map(|call| call.name).collect();
    let calls_on = |name| history.iter().filter(|call| call.name == name).collect();
    let mut names = names.into_iter().map(calls_on);
    names.find(|calls: &Vec<&Call>| !is_linearizable(calls))
}

fn is_linearizable(calls: &[&Call]) -> bool {
    let mut seen = HashSet::new();
    let mut stack = vec![((0..calls.len()).collect::<Vec<_>>(), None)];
    while let Some((remaining, state)) = stack.pop() {
        let returns = remaining.iter().filter_map(|&i| calls[i].returned);
        let Some(first_return) = returns.map(|(at, _)| at).min() else {
            return true;
        };
        for &next in remaining.iter().filter(|&&i| calls[i].began < first_return) {
            let after = calls[next].apply(state);
            let fits = match calls[next].returned {
                Some((_, found)) => found == state,
                None => after != state,
            };
            if fits {
                let rest: Vec<_> = remaining.iter().copied().filter(|&i| i != next).collect();
                if seen.insert((rest.clone(), after)) {
                    stack.push((rest, after));
                }
            }
        }
    }
    false
}

fn call(swap: Option<(Value, Value)>, began: u64, returned: Option<(u64, Value)>) -> Call {
    Call { name: 0, swap, began, returned }
}

#[test]
fn a_read_must_see_a_write_that_returned_before_it() {
    let create = call(Some((None, Some(1))), 0, Some((2, None)));
    assert!(violation(&[create.clone(), call(None, 1, Some((3, None)))]).is_none());
    assert!(violation(&[create, call(None, 3, Some((4, None)))]).is_some());
}

#[test]
fn a_failed_write_may_appear_late_but_may_not_vanish() {
    let read = |at, found| call(None, at, Some((at + 1, found)));
    let mut history = vec![call(Some((None, Some(1))), 0, None), read(1, None), read(3, Some(1))];
    assert!(violation(&history).is_none());
    history.push(read(5, None));
    assert!(violation(&history).is_some());
}
