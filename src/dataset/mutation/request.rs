//! Changing rows that are already in a dataset: update, delete and merge-insert.
//!
//! Each is one Lance commit, so one that fails or is cancelled leaves the rows as they were.

use std::collections::HashSet;
use std::sync::Arc;

use lance::Dataset;
use lance::dataset::{
    DeleteBuilder, MergeInsertBuilder, UpdateBuilder, WhenMatched, WhenNotMatched,
    WhenNotMatchedBySource,
};

use crate::dataset::commit_info::CommitInfo;
use crate::dataset::rows::Rows;
use crate::dataset::schema::require_column;
use crate::error::{Error, Result};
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

impl Update {
    /// Gives the commit and the number of rows changed.
    pub async fn run(&self, dataset: Arc<Dataset>) -> Result<(CommitInfo, u64)> {
        let mut update = UpdateBuilder::new(dataset.clone());
        if let Some(filter) = &self.filter {
            update = update.update_where(filter.as_str()).map_err(Error::blame_request)?;
        }
        let mut set = HashSet::new();
        for (column, value) in &self.values {
            if !set.insert(require_column(dataset.schema(), column)?.id) {
                return Err(Error::invalid(format!("updates sets {column:?} twice; keep one")));
            }
            update = update.set(column, value.as_str()).map_err(Error::blame_request)?;
        }
        let done = Box::pin(update.build().map_err(Error::blame_request)?.execute()).await?;
        Ok((CommitInfo::of(&done.new_dataset).await, done.rows_updated))
    }
}

/// Gives the commit and the number of rows deleted.
pub async fn delete(dataset: Arc<Dataset>, filter: &Filter) -> Result<(CommitInfo, u64)> {
    let done = Box::pin(DeleteBuilder::new(dataset, filter.as_str()).execute()).await?;
    Ok((CommitInfo::of(&done.new_dataset).await, done.num_deleted_rows))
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

    pub async fn run(&self, dataset: Arc<Dataset>, rows: Rows) -> Result<(CommitInfo, RowCounts)> {
        self.on.iter().try_for_each(|column| require_column(dataset.schema(), column).map(drop))?;
        let matched = match &self.update_matched {
            When::Never => WhenMatched::DoNothing,
            When::Always => WhenMatched::UpdateAll,
            When::If(filter) => WhenMatched::UpdateIf(filter.as_str().into()),
        };
        let unmatched = match &self.delete_unmatched {
            When::Never => WhenNotMatchedBySource::Keep,
            When::Always => WhenNotMatchedBySource::Delete,
            When::If(filter) => {
                WhenNotMatchedBySource::DeleteIf(filter.bind(&Arc::new(dataset.schema().into()))?)
            }
        };
        let new = if self.insert_unmatched {
            WhenNotMatched::InsertAll
        } else {
            WhenNotMatched::DoNothing
        };
        let mut merge =
            MergeInsertBuilder::try_new(dataset, self.on.clone()).map_err(Error::blame_request)?;
        merge
            .when_matched(matched)
            .when_not_matched(new)
            .when_not_matched_by_source(unmatched)
            .use_index(self.use_index);
        let merge = merge.try_build().map_err(Error::blame_request)?;
        let (dataset, stats) = rows.write_with(|stream| Box::pin(merge.execute(stream))).await?;
        let (inserted, updated) = (stats.num_inserted_rows, stats.num_updated_rows);
        Ok((
            CommitInfo::of(&dataset).await,
            RowCounts { inserted, updated, deleted: stats.num_deleted_rows },
        ))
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
