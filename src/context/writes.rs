//! Converts records to Arrow, and commits them as an append or a merge.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::scalar::ScalarValue;
use futures::TryStreamExt;
use serde_json::Value;

use super::json;
use super::lifecycle::{RowKey, keys_in};
use super::record::{CREATED_AT, EXTERNAL_ID, ID, Record, invalid_record};
use super::table::RecordTable;
use crate::data::{self, Written};
use crate::dataset::{CachedRows, MaskedDataset, Merge, Revision, Rows, When, WriteMode};
use crate::error::{Error, Result};
use crate::runtime::compute;
use crate::sql::Filter;

/// A column with more values than this in one write prunes no partition.
const MAX_OWNER_VALUES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum WriteKind {
    /// The server generated every id, so no record can be stored already.
    Append,
    /// Skips each record whose `id` is already stored.
    InsertIfAbsent,
    /// Replaces the record with the same `external_id`. Its `id` and `created_at` are kept.
    Upsert {
        /// Whether the caller chose any id, which another record may then have.
        has_ids: bool,
    },
}

impl RecordTable {
    /// Converts records to a batch with every column. Fills in the key columns that the selector or
    /// the grant fixes, and fails if a record lies outside them. The records take about `bytes`.
    pub(super) async fn to_batch(&self, records: &[Record], bytes: usize) -> Result<RecordBatch> {
        let owner = self.owner_columns();
        let column = |field: &Arc<arrow::datatypes::Field>| {
            let values: Vec<_> =
                records.iter().map(|it| it.get(field.name()).unwrap_or(&Value::Null)).collect();
            let converted = json::column(field, &values).map_err(|problem| {
                let at = values.iter().position(|value| json::column(field, &[value]).is_err());
                invalid_record(at.unwrap_or(0), &problem)
            });
            let null_at = values.iter().position(|value| value.is_null());
            if let Some(at) =
                null_at.filter(|_| !field.is_nullable() && !owner.contains(field.name()))
            {
                return Err(required_column(at, field.name()));
            }
            Ok((field.name().clone(), converted?, true))
        };
        let columns = compute(bytes, || {
            self.layout.arrow_schema.fields().iter().map(column).collect::<Result<Vec<_>>>()
        })?;
        let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
        let mut admitted =
            data::own_rows(&self.target, Rows::of(batch.schema(), vec![batch]))?.batches;
        admitted.try_next().await?.ok_or_else(|| Error::internal("a batch was lost"))
    }

    /// Commits the batches of several requests together, and returns the ids for each batch.
    pub(super) async fn commit(
        &self,
        write: WriteKind,
        batches: &[RecordBatch],
    ) -> Result<Vec<Vec<String>>> {
        let schema = self.layout.arrow_schema.clone();
        let is_upsert = matches!(write, WriteKind::Upsert { .. });
        let on = self.with_owner(if is_upsert { EXTERNAL_ID } else { ID });
        let mut merge = Merge { nulls_match: true, ..Merge::new(on.clone(), When::Never, true) };
        match write {
            WriteKind::Append => {
                let whole =
                    arrow::compute::concat_batches(&schema, batches).map_err(Error::invalid)?;
                let rows = Rows::of(schema, vec![whole]);
                Box::pin(data::insert(&self.target, &Revision::default(), WriteMode::Append, rows))
                    .await?;
            }
            WriteKind::InsertIfAbsent => drop(
                data::merge_staged(
                    &self.target,
                    &merge,
                    Rows::of(schema, deduplicate(batches, &on, false)?),
                )
                .await?,
            ),
            WriteKind::Upsert { has_ids } => {
                let owners = self.of_owners_in(batches)?.map(Filter::of);
                let preview = self.target.for_preview();
                let opened = data::open_for_reading(&preview, None, owners.as_ref()).await?;
                let is_current = self.is_current(&opened.rows.members).await?;
                merge.update_matched = When::Always;
                merge.keeps = vec![ID.into(), CREATED_AT.into()];
                merge.among = Some(Filter::of(is_current));
                if has_ids {
                    merge.unique = self.with_owner(ID);
                }
                let rows = Rows::of(schema, deduplicate(batches, &on, true)?);
                let written = data::merge_staged(&self.target, &merge, rows).await?;
                let partitions = self.as_written(&written, owners.as_ref()).await?;
                return self.stored_ids(&partitions, batches, &on, merge.among.as_ref()).await;
            }
        }
        batches.iter().map(ids_in).collect()
    }

    /// A predicate that the records of these rows' owners pass. It keeps a write under a wide key
    /// from opening the partitions of others.
    pub(super) fn of_owners_in(&self, batches: &[RecordBatch]) -> Result<Option<Expr>> {
        let mut tests = Vec::new();
        for name in self.owner_columns() {
            let mut values = HashSet::new();
            for column in batches.iter().filter_map(|batch| batch.column_by_name(&name)) {
                for row in 0..column.len() {
                    values.insert(ScalarValue::try_from_array(column, row)?);
                }
            }
            if values.len() <= MAX_OWNER_VALUES {
                let (nulls, values): (Vec<_>, Vec<_>) =
                    values.into_iter().partition(ScalarValue::is_null);
                let listed = (!values.is_empty())
                    .then(|| ident(&name).in_list(values.into_iter().map(lit).collect(), false));
                let null = (!nulls.is_empty()).then(|| ident(&name).is_null());
                tests.extend(listed.into_iter().chain(null).reduce(Expr::or));
            }
        }
        Ok(tests.into_iter().reduce(Expr::and))
    }

    /// The versions that a write has made or, if it was a repeat, the latest ones of its owners.
    async fn as_written(
        &self,
        written: &[Written],
        owners: Option<&Filter>,
    ) -> Result<Arc<[MaskedDataset]>> {
        let made = written.iter().map(|it| Some(it.handle.masked(it.made.clone()?)));
        if let Some(made) = made.collect::<Option<Arc<[_]>>>().filter(|made| !made.is_empty()) {
            return Ok(made);
        }
        let target = self.target.refreshed().await?;
        Ok(data::open_for_reading(&target, None, owners).await?.rows.members)
    }

    /// Reads back the id of each upserted record, which is the old record's id if it replaced one.
    async fn stored_ids(
        &self,
        partitions: &[MaskedDataset],
        batches: &[RecordBatch],
        on: &[String],
        current: Option<&Filter>,
    ) -> Result<Vec<Vec<String>>> {
        let keys = batches.iter().map(|batch| keys_in(batch, on)).collect::<Result<Vec<_>>>()?;
        let wanted = keys.iter().flatten().filter_map(|key| key.first()?.as_ref().map(lit));
        let mut test = ident(EXTERNAL_ID).in_list(wanted.collect(), false);
        test = current
            .map(|it| it.bind(&self.layout.arrow_schema))
            .transpose()?
            .into_iter()
            .fold(test, Expr::and);
        let mut stored: HashMap<RowKey, String> = HashMap::new();
        let test = Filter::of(test).bind(&self.layout.arrow_schema)?;
        let is_read = |name: &str| name == ID || on.iter().any(|it| it == name);
        for partition in partitions {
            let partition = partition.without_misplaced_rows();
            let mut found = match CachedRows::resident(&partition).await? {
                Some(rows) => rows.scan(Some(&test), is_read)?,
                None => partition.scan_rows(partition.dataset.scan(), Some(&test), is_read).await?,
            };
            while let Some(batch) = found.try_next().await? {
                stored.extend(keys_in(&batch, on)?.into_iter().zip(ids_in(&batch)?));
            }
        }
        let ids = |(batch, keys): (_, &Vec<RowKey>)| {
            Ok(ids_in(batch)?
                .into_iter()
                .zip(keys)
                .map(|(own, key)| stored.get(key).cloned().unwrap_or(own))
                .collect())
        };
        batches.iter().zip(&keys).map(ids).collect()
    }
}

fn required_column(index: usize, name: &str) -> Error {
    let alteration = serde_json::json!({"alterations": [{"path": name, "nullable": true}]});
    Error::SchemaMismatch(format!(
        "records[{index}].{name}: this column takes no nulls; give it a value in every record, or \
         have an admin send {alteration} to the namespace's alter_columns"
    ))
}

fn ids_in(batch: &RecordBatch) -> Result<Vec<String>> {
    Ok(keys_in(batch, &[ID.into()])?.into_iter().flatten().map(Option::unwrap_or_default).collect())
}

/// Keeps one row for each value of the columns `on`: the last if `keep_last`, or else the first.
pub(super) fn deduplicate(
    batches: &[RecordBatch],
    on: &[String],
    keep_last: bool,
) -> Result<Vec<RecordBatch>> {
    let keys = batches.iter().map(|batch| keys_in(batch, on)).collect::<Result<Vec<_>>>()?;
    let mut winners = HashMap::new();
    for (position, key) in keys.iter().flatten().enumerate() {
        winners
            .entry(key)
            .and_modify(|winner| *winner = if keep_last { position } else { *winner })
            .or_insert(position);
    }
    let winners: HashSet<usize> = winners.into_values().collect();
    let mut positions = 0..;
    let keep = |batch: &RecordBatch| {
        let kept: BooleanArray = positions
            .by_ref()
            .take(batch.num_rows())
            .map(|it| Some(winners.contains(&it)))
            .collect();
        Ok(filter_record_batch(batch, &kept)?)
    };
    batches.iter().map(keep).collect()
}
