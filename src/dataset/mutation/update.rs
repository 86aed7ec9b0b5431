//! Updates and deletes that are worked out into a draft, for a commit that comes later.
//!
//! Unlike Lance's own they keep to a mask, and leave no predicate in the dataset's files.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast_with_options;
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use futures::{StreamExt, TryStreamExt};
use lance_core::datatypes::Schema;
use lance_datafusion::planner::Planner;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::request::Update;
use crate::dataset::masked::{Shard, addresses, column, evaluate};
use crate::dataset::pending::Draft;
use crate::dataset::rows::{Rows, STRICT, conform, encode_json};
use crate::dataset::schema::require_column;
use crate::error::{Error, Result};

/// Refuses rows that may not be written where they are going.
pub type Check = Arc<dyn Fn(&RecordBatch) -> Result<()> + Send + Sync>;

#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self {
            inserted: a.inserted + b.inserted,
            updated: a.updated + b.updated,
            deleted: a.deleted + b.deleted,
        })
    }
}

impl Shard {
    pub async fn stage_delete(&self, draft: &mut Draft, filter: Option<&Expr>) -> Result<Tally> {
        let mut batches = self.pick(self.dataset.scan(), filter, |_| false).await?;
        let mut doomed = RoaringTreemap::new();
        while let Some(batch) = batches.try_next().await? {
            doomed.extend(addresses(&batch)?);
        }
        let deleted = doomed.len();
        draft.remove(doomed).await.map(|()| Tally { deleted, ..Tally::default() })
    }
}

/// An update, bound to a schema.
pub struct Assignments {
    schema: SchemaRef,
    pub filter: Option<Expr>,
    values: Vec<(String, Expr)>,
}

impl Assignments {
    pub fn new(update: &Update, stored: &Schema) -> Result<Self> {
        let schema: SchemaRef = Arc::new(stored.into());
        let (planner, mut set, mut values) =
            (Planner::new(schema.clone()), HashSet::new(), Vec::new());
        for (name, value) in &update.values {
            let field = require_column(stored, name)?;
            if stored.fields.iter().all(|top| top.id != field.id) {
                return Err(Error::invalid(format!("{name:?} is nested; set its whole column")));
            }
            if !set.insert(field.id) {
                return Err(Error::invalid(format!("updates sets {name:?} twice; keep one")));
            }
            let value = planner.parse_expr(value.as_str()).and_then(|it| planner.optimize_expr(it));
            values.push((field.name.clone(), value.map_err(Error::blame_request)?));
        }
        if values.is_empty() {
            return Err(Error::invalid("updates is empty; name a column to set"));
        }
        let filter = update.filter.as_ref().map(|filter| filter.bind(&schema)).transpose()?;
        Ok(Self { schema, filter, values })
    }

    pub fn sets(&self, column: &str) -> bool {
        self.values.iter().any(|(name, _)| name == column)
    }

    pub async fn stage(&self, shard: &Shard, draft: &mut Draft, check: Check) -> Result<Tally> {
        let planner = Planner::new(self.schema.clone());
        let compile = |(name, value): &(String, Expr)| {
            Ok((name.clone(), planner.create_physical_expr(value).map_err(Error::blame_request)?))
        };
        let values = self.values.iter().map(compile).collect::<Result<Vec<_>>>()?;
        let (schema, replaced) = (self.schema.clone(), Arc::new(Mutex::new(RoaringTreemap::new())));
        let seen = replaced.clone();
        let rewrite = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            seen.lock().extend(addresses(&batch)?);
            let old = stored_columns(&batch, &schema)?;
            let new = conform(&old, &schema, |field, same| {
                let Some((_, value)) = values.iter().find(|(name, _)| name == field.name()) else {
                    return Ok(same);
                };
                let values = encode_json(&evaluate(value, &old)?, field)?;
                cast_with_options(&values, field.data_type(), &STRICT).map_err(Error::invalid)
            })?;
            check(&new).map(|()| new)
        };
        let batches = shard.pick(shard.dataset.scan(), self.filter.as_ref(), |_| true).await?;
        draft
            .write_derived(Rows {
                schema: self.schema.clone(),
                batches: batches.map(rewrite).boxed(),
            })
            .await?;
        let replaced = std::mem::take(&mut *replaced.lock());
        let updated = replaced.len();
        draft.remove(replaced).await.map(|()| Tally { updated, ..Tally::default() })
    }
}

/// The columns of `schema`, without the ids and addresses that were read with them.
pub fn stored_columns(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = schema.fields().iter().map(|field| column(batch, field.name()).cloned());
    Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
}
