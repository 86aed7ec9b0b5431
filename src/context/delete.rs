//! Deletes records: those that the `forget` route names, and those that have expired.
//!
//! Deleting a record never makes the record that it superseded visible again.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::logical_expr::{Expr, ident, lit};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use serde::Deserialize;
use utoipa::ToSchema;

use super::record::{ID, Record, SUPERSEDED_BY, SUPERSEDES};
use super::table::RecordTable;
use super::writes::deduplicate;
use super::{filters, lifecycle};
use crate::catalog::Target;
use crate::data::{self, Written};
use crate::dataset::{Merge, Rows, When};
use crate::error::{Error, Result};
use crate::maintenance::{self, Erased};
use crate::sql::Filter;

const MAX_IDS: usize = 10_000;

#[derive(Debug, Deserialize, ToSchema)]
#[schema(as = context::Forget)]
pub struct Forget {
    pub ids: Option<Vec<String>>,
    /// Deletes every record that meets all these conditions, even an expired or retired one.
    /// Give at least one, by column or metadata key.
    /// Each is a value, or an object with in, gt, gte, lt, lte or contains.
    /// Example: `{"session_id": "s1", "tags": {"contains": "billing"}}`.
    #[schema(value_type = Option<Object>)]
    pub filters: Option<Record>,
    /// Also erases earlier versions of the partitions that held the records, so that no file holds
    /// them. Slow.
    #[schema(default = false)]
    pub purge: Option<bool>,
}

impl Forget {
    /// Refuses a request that could never run.
    pub fn check(&self, target: Target) -> Result<()> {
        self.predicate(&RecordTable::new(target)?).map(drop)
    }

    /// `None` for an empty list of ids.
    fn predicate(&self, table: &RecordTable) -> Result<Option<Expr>> {
        let predicate = match (&self.ids, &self.filters) {
            (Some(ids), None) if ids.is_empty() => return Ok(None),
            (Some(ids), None) if ids.len() <= MAX_IDS => {
                Some(ident(ID).in_list(ids.iter().map(lit).collect(), false))
            }
            (None, Some(given)) => filters::parse(given, &table.layout.arrow_schema)?,
            _ => None,
        };
        predicate.map(Some).ok_or_else(|| {
            Error::invalid(format!(
                "give either ids, up to {MAX_IDS}, or filters with at least one test"
            ))
        })
    }

    /// Returns the number of records deleted.
    pub async fn run(self, target: Target) -> Result<Erased<u64>> {
        let table = RecordTable::new(target)?;
        let Some(predicate) = self.predicate(&table)? else {
            return Ok(Erased { outcome: 0, sweep_due_at: None });
        };
        if self.purge == Some(true) {
            return maintenance::purge(
                &table.target,
                &Filter::of(predicate.clone()),
                table.delete(predicate),
            )
            .await;
        }
        let deleted = table.delete(predicate).await?.iter().map(|it| it.counts.deleted).sum();
        Ok(Erased { outcome: deleted, sweep_due_at: None })
    }
}

/// Deletes the expired records of one partition. Maintenance calls it for every namespace, and it
/// does nothing in one that holds no records.
pub fn remove_expired(target: Target) -> BoxFuture<'static, Result<()>> {
    let remove = async move {
        let Ok(table) = RecordTable::new(target) else { return Ok(()) };
        let partitions = data::open_for_reading(&table.target, None, None).await?.rows.members;
        if table.may_expire(&partitions).await? {
            table.delete(lifecycle::is_expired()).await?;
        }
        Ok(())
    };
    remove.boxed()
}

impl RecordTable {
    async fn delete(&self, predicate: Expr) -> Result<Vec<Written>> {
        Box::pin(self.mark_predecessors(&predicate)).await?;
        data::delete_staged(&self.target.refreshed().await?, &Filter::of(predicate)).await
    }

    /// Sets `superseded_by_id` in each record that is superseded by a record matching `predicate`.
    /// Without that mark, the old record would reappear once its successor is deleted, or once a
    /// new spec gives the two different owners.
    pub(super) async fn mark_predecessors(&self, predicate: &Expr) -> Result<()> {
        let schema = &self.layout.arrow_schema;
        let successors = Filter::of(predicate.clone().and(ident(SUPERSEDES).is_not_null()));
        let bound = successors.bind(schema)?;
        let owner = self.owner_columns();
        let renames = [(SUPERSEDES, ID), (ID, SUPERSEDED_BY)]
            .into_iter()
            .chain(owner.iter().map(|it| (&**it, &**it)));
        let renames: Vec<_> = renames.collect();
        let mut marks = Vec::new();
        for partition in
            data::open_for_reading(&self.target, None, Some(&successors)).await?.rows.members.iter()
        {
            let is_read = |name: &str| renames.iter().any(|(from, _)| *from == name);
            let partition = partition.without_misplaced_rows();
            let found = partition.scan_rows(partition.dataset.scan(), Some(&bound), is_read);
            let mut found = partition.guard_stream(partition.guard(found).await?);
            while let Some(batch) = found.try_next().await? {
                let columns = renames
                    .iter()
                    .filter_map(|(from, to)| Some((to, batch.column_by_name(from)?.clone(), true)));
                marks.push(RecordBatch::try_from_iter_with_nullable(columns)?);
            }
        }
        let Some(shape) = marks.first().map(|batch| Arc::clone(batch.schema_ref())) else {
            return Ok(());
        };
        let on = self.with_owner(ID);
        let rows = Rows::of(shape, deduplicate(&marks, &on, true)?);
        let merge = Merge { nulls_match: true, ..Merge::new(on, When::Always, false) };
        // A predecessor has the same owner, and may lie in a partition of an older spec.
        data::merge_staged(&self.target.across_specs(), &merge, rows).await.map(drop)
    }
}
