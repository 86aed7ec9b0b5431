//! Adding and upserting records: their defaults, their embeddings, and the commit that they share.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use chrono::{SecondsFormat, Utc};
use datafusion::logical_expr::{ident, lit};
use futures::TryStreamExt;
use serde_json::Value;

use super::lifecycle::{CONTENT_TYPE, Key, STATUS, SUPERSEDES, keys_in};
use super::{CREATED_AT, Contexts, EMBEDDING, EXTERNAL_ID, ID, Record, Store, TEXT, json};
use crate::catalog::Target;
use crate::data;
use crate::dataset::{Merge, Revision, Rows, When, WriteMode};
use crate::error::{Error, Result};
use crate::limits::within;
use crate::sql::Filter;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Write {
    /// Every id was made here, so none can be stored already.
    Append,
    /// A record whose id is stored is passed over.
    AddOnce,
    Upsert,
}

impl Contexts {
    /// Gives the records' ids.
    pub async fn add(
        &self,
        target: Target,
        records: Vec<Record>,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let has_ids = records.iter().any(|record| record.get(ID).is_some_and(|id| !id.is_null()));
        self.write(target, records, if has_ids { Write::AddOnce } else { Write::Append }, dry_run)
            .await
    }

    /// Gives the ids that the records have afterwards.
    pub async fn upsert(
        &self,
        target: Target,
        records: Vec<Record>,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        if let Some(at) =
            records.iter().position(|it| it.get(EXTERNAL_ID).is_none_or(Value::is_null))
        {
            return Err(Error::invalid(format!(
                "records[{at}].external_id: an upsert needs one to match on"
            )));
        }
        self.write(target, records, Write::Upsert, dry_run).await
    }

    async fn write(
        &self,
        target: Target,
        mut records: Vec<Record>,
        write: Write,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let store = Store::of(target)?;
        if records.is_empty() {
            return Ok(Vec::new());
        }
        // A record of a few bytes gets a whole vector.
        let bytes = records.len().saturating_mul(store.dimension * 32 + 1024);
        within(
            "bytes in these records with their vectors",
            bytes,
            self.limits.max_batch_bytes,
            "--max-batch-bytes",
        )?;
        let now = Utc::now();
        for (at, record) in records.iter_mut().enumerate() {
            // A microsecond apart, so that the records of one request keep their order.
            let time = now + chrono::TimeDelta::microseconds(at.try_into().unwrap_or(0));
            complete(record, &store, &time.to_rfc3339_opts(SecondsFormat::Micros, true))
                .map_err(|fault| Error::invalid(format!("records[{at}].{fault}")))?;
        }
        // Checked first, so that a request which is refused costs no call to the model.
        let mut rows = store.rows(&records).await?;
        if dry_run {
            return Ok(Vec::new());
        }
        if self.embed(&store, &mut records).await? {
            rows = store.rows(&records).await?;
        }
        let named = keys_in(&rows, &[SUPERSEDES.into()])?.into_iter().flatten().flatten();
        let (superseded, target): (Vec<_>, _) = (named.map(lit).collect(), store.target.clone());
        let ids = self.lanes.submit(store, write, rows).await?;
        if !superseded.is_empty() {
            // Reads hide the predecessors already, and the records are stored whatever comes of this.
            let mark = async {
                let store = Store::of(target.refreshed().await?)?;
                store.mark_predecessors(&ident(SUPERSEDES).in_list(superseded, false)).await
            };
            if let Err(cause) = Box::pin(mark).await {
                tracing::warn!(%cause, "superseded records were not marked");
            }
        }
        Ok(ids)
    }

    /// Tells whether any record got an embedding.
    async fn embed(&self, store: &Store, records: &mut [Record]) -> Result<bool> {
        fn text(record: &Record) -> Option<&str> {
            let text = record.get(TEXT)?.as_str().filter(|text| !text.trim().is_empty());
            text.filter(|_| record.get(EMBEDDING).is_none_or(Value::is_null))
        }
        let texts: Vec<_> = records.iter().filter_map(text).collect();
        let Some(embedder) = self.embedder.as_ref().filter(|_| !texts.is_empty()) else {
            return Ok(false);
        };
        let vectors = embedder.embed(&texts, store.dimension).await?;
        for (record, vector) in
            records.iter_mut().filter(|record| text(record).is_some()).zip(vectors)
        {
            record.insert(EMBEDDING.into(), vector.into());
        }
        Ok(true)
    }
}

fn complete(record: &mut Record, store: &Store, now: &str) -> Result<(), String> {
    let schema = &store.layout.arrow_schema;
    if schema.index_of("text").is_err()
        && let Some(text) = record.remove("text").filter(|it| !it.is_null())
    {
        let earlier = record.insert(TEXT.into(), text);
        earlier
            .filter(|it| !it.is_null())
            .map_or(Ok(()), |_| Err("text: give it or text_payload, not both"))?;
    }
    if let Some(name) = record.keys().find(|name| schema.index_of(name).is_err()) {
        return Err(format!("{name}: there is no such field; put data of your own into metadata"));
    }
    record.retain(|_, value| !value.is_null());
    if ![TEXT, EMBEDDING, "binary_payload", "payload_uri", CONTENT_TYPE]
        .iter()
        .any(|it| record.contains_key(*it))
    {
        return Err("text_payload: a record needs text, a payload or an embedding".into());
    }
    let is_binary = record.contains_key("binary_payload") && !record.contains_key(TEXT);
    let defaults = [
        (ID, &*uuid::Uuid::new_v4().to_string()),
        (CREATED_AT, now),
        ("run_id", "default"),
        ("role", "user"),
        (STATUS, "active"),
        (CONTENT_TYPE, if is_binary { "application/octet-stream" } else { "text/plain" }),
    ];
    for (name, value) in defaults.into_iter().filter(|(name, _)| schema.index_of(name).is_ok()) {
        record.entry(name).or_insert_with(|| value.into());
    }
    Ok(())
}

impl Store {
    /// The records with every column, and with the keys that the selector and the grant fix.
    async fn rows(&self, records: &[Record]) -> Result<RecordBatch> {
        let column = |field: &Arc<arrow::datatypes::Field>| {
            let values: Vec<_> =
                records.iter().map(|it| it.get(field.name()).unwrap_or(&Value::Null)).collect();
            let converted = json::column(field, &values).map_err(|fault| {
                let at = values.iter().position(|value| json::column(field, &[value]).is_err());
                Error::invalid(format!("records[{}].{fault}", at.unwrap_or(0)))
            });
            Ok((field.name().clone(), converted?, true))
        };
        let columns =
            self.layout.arrow_schema.fields().iter().map(column).collect::<Result<Vec<_>>>()?;
        let batch = RecordBatch::try_from_iter_with_nullable(columns)?;
        let mut admitted =
            data::own_rows(&self.target, Rows::of(batch.schema(), vec![batch]))?.batches;
        admitted.try_next().await?.ok_or_else(|| Error::internal("a batch was lost"))
    }

    /// Commits batches together, and gives the ids for each.
    pub(super) async fn commit(
        &self,
        write: Write,
        batches: &[RecordBatch],
    ) -> Result<Vec<Vec<String>>> {
        let schema = self.layout.arrow_schema.clone();
        let on = self.with_owner(if write == Write::Upsert { EXTERNAL_ID } else { ID });
        let mut merge = Merge { nulls_match: true, ..Merge::new(on.clone(), When::Never, true) };
        match write {
            Write::Append => {
                let whole =
                    arrow::compute::concat_batches(&schema, batches).map_err(Error::invalid)?;
                let rows = Rows::of(schema, vec![whole]);
                Box::pin(data::insert(&self.target, &Revision::default(), WriteMode::Append, rows))
                    .await?;
            }
            Write::AddOnce => drop(
                data::merge_staged(
                    &self.target,
                    &merge,
                    Rows::of(schema, distinct(batches, &on, false)?),
                )
                .await?,
            ),
            Write::Upsert => {
                let is_current = self
                    .is_current(
                        &data::open_for_reading(&self.target, None, None).await?.rows.members,
                    )
                    .await?;
                (merge.update_matched, merge.keeps) =
                    (When::Always, vec![ID.into(), CREATED_AT.into()]);
                merge.among = Some(Filter::of(is_current));
                data::merge_staged(
                    &self.target,
                    &merge,
                    Rows::of(schema, distinct(batches, &on, true)?),
                )
                .await?;
                return self.stored_ids(batches, &on, merge.among.as_ref()).await;
            }
        }
        batches.iter().map(own_ids).collect()
    }

    /// The id that each upserted record has now: that of the one it replaced, or its own.
    async fn stored_ids(
        &self,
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
            .fold(test, datafusion::logical_expr::Expr::and);
        let mut stored: HashMap<Key, String> = HashMap::new();
        for masked in data::open_for_reading(&self.target.refreshed().await?, None, None)
            .await?
            .rows
            .members
            .iter()
        {
            let mut found = masked
                .pick(masked.dataset.scan(), Some(&test), |name| {
                    name == ID || on.iter().any(|it| it == name)
                })
                .await?;
            while let Some(batch) = found.try_next().await? {
                stored.extend(keys_in(&batch, on)?.into_iter().zip(own_ids(&batch)?));
            }
        }
        let ids = |(batch, keys): (_, &Vec<Key>)| {
            Ok(own_ids(batch)?
                .into_iter()
                .zip(keys)
                .map(|(own, key)| stored.get(key).cloned().unwrap_or(own))
                .collect())
        };
        batches.iter().zip(&keys).map(ids).collect()
    }
}

fn own_ids(batch: &RecordBatch) -> Result<Vec<String>> {
    Ok(keys_in(batch, &[ID.into()])?.into_iter().flatten().map(Option::unwrap_or_default).collect())
}

/// One row for each key: the first, or the last.
pub(super) fn distinct(
    batches: &[RecordBatch],
    on: &[String],
    last: bool,
) -> Result<Vec<RecordBatch>> {
    let keys = batches.iter().map(|batch| keys_in(batch, on)).collect::<Result<Vec<_>>>()?;
    let mut winners = HashMap::new();
    for (position, key) in keys.iter().flatten().enumerate() {
        winners
            .entry(key)
            .and_modify(|winner| *winner = if last { position } else { *winner })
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
