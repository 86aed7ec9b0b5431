//! Forgetting records, and removing those that have expired.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::logical_expr::{Expr, ident, lit};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use serde::Deserialize;
use utoipa::ToSchema;

use super::lifecycle::{self, SUPERSEDED_BY, SUPERSEDES};
use super::writes::distinct;
use super::{ID, Record, Store, filters};
use crate::catalog::Target;
use crate::dataset::{Merge, Rows, When};
use crate::error::{Error, Result};
use crate::sql::Filter;
use crate::{data, maintenance};

const MAX_IDS: usize = 10_000;

#[derive(Debug, Deserialize, ToSchema)]
#[schema(as = context::Forget)]
pub struct Forget {
    pub ids: Option<Vec<String>>,
    /// At least one test. Hidden records that pass are forgotten too.
    #[schema(value_type = Option<Object>)]
    pub filters: Option<Record>,
    /// Also erases the history of the selected partitions, so that no file holds the records.
    pub purge: Option<bool>,
}

impl Forget {
    /// Gives the number of records forgotten.
    pub async fn run(self, target: Target) -> Result<u64> {
        let store = Store::of(target)?;
        let test = match (self.ids, self.filters) {
            (Some(ids), None) if ids.is_empty() => return Ok(0),
            (Some(ids), None) if ids.len() <= MAX_IDS => {
                Some(ident(ID).in_list(ids.iter().map(lit).collect(), false))
            }
            (None, Some(given)) => filters::parse(&given, &store.layout.arrow_schema)?,
            _ => None,
        };
        let test = test.ok_or_else(|| {
            Error::invalid(format!(
                "give either ids, up to {MAX_IDS}, or filters with at least one test"
            ))
        })?;
        if self.purge == Some(true) {
            return maintenance::purge(
                &store.target,
                &Filter::of(test.clone()),
                store.delete(test),
            )
            .await;
        }
        store.delete(test).await
    }
}

/// Upkeep's work on one partition of any namespace.
pub fn remove_expired(target: Target) -> BoxFuture<'static, Result<()>> {
    let remove = async move {
        let Ok(store) = Store::of(target) else { return Ok(()) };
        store.delete(lifecycle::is_expired()).await.map(drop)
    };
    remove.boxed()
}

impl Store {
    async fn delete(&self, test: Expr) -> Result<u64> {
        Box::pin(self.mark_predecessors(&test)).await?;
        data::delete_staged(&self.target.refreshed().await?, &Filter::of(test))
            .await
            .map(|(_, count)| count)
    }

    /// Has each record that one of these supersedes say so itself, or it would show again when its
    /// successor goes, or when a new layout gives the two different owners.
    pub(super) async fn mark_predecessors(&self, test: &Expr) -> Result<()> {
        let schema = &self.layout.arrow_schema;
        let successors = Filter::of(test.clone().and(ident(SUPERSEDES).is_not_null()));
        let (bound, owner) = (successors.bind(schema)?, self.owner_columns());
        let renames = [(SUPERSEDES, ID), (ID, SUPERSEDED_BY)]
            .into_iter()
            .chain(owner.iter().map(|it| (&**it, &**it)));
        let (renames, mut marks): (Vec<_>, _) = (renames.collect(), Vec::new());
        for masked in
            data::open_for_reading(&self.target, None, Some(&successors)).await?.rows.members.iter()
        {
            let is_read = |name: &str| renames.iter().any(|(from, _)| *from == name);
            let mut found = masked.pick(masked.dataset.scan(), Some(&bound), is_read).await?;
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
        let rows = Rows::of(shape, distinct(&marks, &on, true)?);
        let merge = Merge { nulls_match: true, ..Merge::new(on, When::Always, false) };
        // A predecessor has the same owner, and may lie in a partition of an older spec.
        data::merge_staged(&self.target.across_specs(), &merge, rows).await.map(drop)
    }
}
