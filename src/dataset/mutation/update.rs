//! Updates and deletes that are worked out into a draft, for a commit that comes later.
//!
//! Unlike Lance's own they keep to a mask, and leave no predicate in the dataset's files.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::cast_with_options;
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use futures::StreamExt;
use lance_core::datatypes::Schema;
use lance_datafusion::planner::Planner;
use parking_lot::Mutex;
use roaring::RoaringTreemap;

use super::request::{RowCounts, Update};
use crate::dataset::masked::{MaskedDataset, addresses, evaluate};
use crate::dataset::pending::PendingCommit;
use crate::dataset::rows::{Rows, STRICT_CAST, conform, encode_json, stored_columns};
use crate::dataset::schema::require_column;
use crate::error::{Error, Result};

/// Refuses rows that may not be written where they are going.
pub type Check = Arc<dyn Fn(&RecordBatch) -> Result<()> + Send + Sync>;

/// An update, bound to a schema.
pub struct UpdatePlan {
    schema: SchemaRef,
    pub filter: Option<Expr>,
    values: Vec<(String, Expr)>,
}

impl UpdatePlan {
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

    pub async fn stage(
        &self,
        masked: &MaskedDataset,
        pending: &mut PendingCommit,
        check: Check,
    ) -> Result<RowCounts> {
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
                cast_with_options(&values, field.data_type(), &STRICT_CAST).map_err(Error::invalid)
            })?;
            check(&new).map(|()| new)
        };
        let batches =
            masked.scan_rows(masked.dataset.scan(), self.filter.as_ref(), |_| true).await?;
        pending
            .write_derived(Rows {
                schema: self.schema.clone(),
                batches: batches.map(rewrite).boxed(),
            })
            .await?;
        let replaced = std::mem::take(&mut *replaced.lock());
        let updated = replaced.len();
        pending.remove(replaced).await.map(|()| RowCounts { updated, ..RowCounts::default() })
    }
}
