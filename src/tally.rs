//! [`StorageTally`]: counts the calls to storage that a request waits for, by method.
//!
//! A task counts for the requests that it works for. Lance's scans read in tasks of their own, which
//! count for none.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

tokio::task_local! {
    static CURRENT: StorageTally;
}

/// The counts of one request, or of each request that shares some work.
#[derive(Clone, Default)]
pub struct StorageTally(Vec<Arc<Mutex<BTreeMap<&'static str, u64>>>>);

impl StorageTally {
    pub fn for_one_request() -> Self {
        Self(vec![Arc::default()])
    }

    /// That of the running task.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    /// Runs `work` with its calls counted here.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// Counts a call of the running task.
    pub fn count(method: &'static str) {
        let _ = CURRENT.try_with(|tally| {
            for counts in &tally.0 {
                *counts.lock().entry(method).or_default() += 1;
            }
        });
    }
}

impl<'a> FromIterator<&'a Self> for StorageTally {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(tallies: I) -> Self {
        Self(tallies.into_iter().flat_map(|tally| &tally.0).cloned().collect())
    }
}

/// As in `get=2 put=1`.
impl fmt::Display for StorageTally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.0.iter().flat_map(|counts| counts.lock().clone());
        let counts: Vec<_> = counts.map(|(method, count)| format!("{method}={count}")).collect();
        f.write_str(&counts.join(" "))
    }
}
