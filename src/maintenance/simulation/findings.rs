//! The rules that a run must keep, and the record of those that it broke.

use std::fmt;

use parking_lot::Mutex;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// No live version names a missing file.
    FilesExist,
    /// An acknowledged write is applied once, a refused one never, and a deleted row stays deleted.
    Rows,
    /// The head is the newest version that storage lists.
    Head,
    /// After an erasure no version holds an erased row, and after the second sweep no file does.
    Erasure,
    /// A race or a fault of storage is reported as one, and not as a bug or as damage.
    ErrorCode,
    /// Every operation ends, and the table takes writes once storage behaves.
    Progress,
}

#[derive(Default)]
pub struct Findings(Mutex<Vec<(Rule, String)>>);

impl Findings {
    pub fn add(&self, rule: Rule, what: impl Into<String>) {
        let finding = (rule, what.into());
        let mut all = self.0.lock();
        if !all.contains(&finding) {
            all.push(finding);
        }
    }

    /// Whether rows or files came to harm, and not just a request.
    pub fn shows_harm(&self) -> bool {
        self.0.lock().iter().any(|(rule, _)| !matches!(rule, Rule::ErrorCode | Rule::Progress))
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.lock().iter().try_for_each(|(rule, what)| writeln!(f, "broken: {rule:?}: {what}"))
    }
}
