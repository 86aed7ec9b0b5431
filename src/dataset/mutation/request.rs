//! What an update or a merge asks for, and the rows that it turns out to change.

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

#[derive(Debug)]
pub struct Merge {
    pub on: Vec<String>,
    pub update_matched: When,
    pub insert_unmatched: bool,
    /// Rows of the table that match no row sent.
    pub delete_unmatched: When,
    pub use_index: bool,
    /// Whether null equals null in `on`. Like what follows, only a [`MergePlan`](super::Matching) can.
    pub nulls_match: bool,
    /// The columns in which a matched row keeps its own values.
    pub keeps: Vec<String>,
    /// The rows that can match, if not all.
    pub among: Option<Filter>,
}

impl When {
    pub fn filter(&self) -> Option<&Filter> {
        if let Self::If(filter) = self { Some(filter) } else { None }
    }
}

impl Merge {
    pub fn new(on: Vec<String>, update_matched: When, insert_unmatched: bool) -> Self {
        let (delete_unmatched, keeps) = (When::Never, Vec::new());
        Self {
            on,
            update_matched,
            insert_unmatched,
            delete_unmatched,
            use_index: true,
            nulls_match: false,
            among: None,
            keeps,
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
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self {
            inserted: a.inserted + b.inserted,
            updated: a.updated + b.updated,
            deleted: a.deleted + b.deleted,
        })
    }
}
