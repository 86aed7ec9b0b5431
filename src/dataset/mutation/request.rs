//! The arguments of an update or a merge, and the counts of the rows that it changed.

use super::deadline::Deadline;
use crate::sql::Filter;

/// New values, as SQL expressions over the old row, for the rows that pass a filter.
#[derive(Debug)]
pub struct Update {
    pub filter: Option<Filter>,
    pub values: Vec<(String, Filter)>,
}

/// Which rows an action of a merge applies to.
#[derive(Debug)]
pub enum When {
    Never,
    Always,
    If(Filter),
}

/// How the *source* rows, which the caller sends, are merged into the table's *target* rows.
#[derive(Debug)]
pub struct Merge {
    /// The key columns. A source row matches the target rows that have its values in them.
    pub on: Vec<String>,
    pub update_matched: When,
    pub insert_unmatched: bool,
    /// Applies to the target rows that no source row matches.
    pub delete_unmatched: When,
    pub use_index: bool,
    /// Treat null keys as equal. Otherwise a row with a null key matches nothing.
    pub nulls_match: bool,
    /// The columns in which a matched target row keeps its own values.
    pub keeps: Vec<String>,
    /// If set, only the target rows that pass this filter can match.
    pub among: Option<Filter>,
    /// The columns of a second key, if any. The merge fails rather than insert a row whose values
    /// in them another row has.
    pub unique: Vec<String>,
    pub deadline: Deadline,
}

impl When {
    pub fn filter(&self) -> Option<&Filter> {
        if let Self::If(filter) = self { Some(filter) } else { None }
    }
}

impl Merge {
    pub fn new(on: Vec<String>, update_matched: When, insert_unmatched: bool) -> Self {
        Self {
            on,
            update_matched,
            insert_unmatched,
            delete_unmatched: When::Never,
            use_index: true,
            nulls_match: false,
            keeps: Vec::new(),
            among: None,
            unique: Vec::new(),
            deadline: Deadline::default(),
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct RowCounts {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl std::iter::Sum for RowCounts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |a, b| Self {
            inserted: a.inserted + b.inserted,
            updated: a.updated + b.updated,
            deleted: a.deleted + b.deleted,
        })
    }
}
