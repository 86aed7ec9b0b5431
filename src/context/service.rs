//! The entry point for writing records: fills in defaults, validates, embeds and queues the commit.
//!
//! A request is validated in full before the embedding service is called or anything is stored.

use std::sync::Arc;

use chrono::{SecondsFormat, Utc};
use datafusion::logical_expr::{Expr, ident, lit};
use serde_json::Value;
use uuid::Uuid;

use super::embed::{Embedder, EmbeddingOptions};
use super::group_commit::GroupCommit;
use super::lifecycle::keys_in;
use super::reads::Retrieve;
use super::record::{
    CONTENT_TYPE, CREATED_AT, EMBEDDING, EXTERNAL_ID, ID, Record, STATUS, SUPERSEDES, TEXT,
    invalid_record,
};
use super::table::RecordTable;
use super::writes::WriteKind;
use crate::catalog::Target;
use crate::error::Result;
use crate::limits::{Limits, within};
use crate::runtime::compute;

/// The state that requests for records share: the embedding client and the write queues.
pub struct ContextService {
    embedder: Option<Embedder>,
    group_commit: Arc<GroupCommit>,
    limits: Limits,
}

impl ContextService {
    pub fn new(embedding: &EmbeddingOptions, limits: Limits) -> Result<Self> {
        Ok(Self { embedder: Embedder::new(embedding)?, group_commit: Arc::default(), limits })
    }

    /// Embeds the request's text, if it has no vector and an embedding service is configured.
    pub async fn embed_query(&self, target: &Target, request: &mut Retrieve) -> Result<()> {
        request.text.take_if(|text| text.trim().is_empty());
        if let (Some(embedder), Some(text), None) = (&self.embedder, &request.text, &request.vector)
        {
            request.vector =
                embedder.embed(&[text], RecordTable::new(target.clone())?.dimension).await?.pop();
        }
        Ok(())
    }

    /// Stores the records whose `id` is not stored yet, and returns the ids of all.
    pub async fn add(
        &self,
        target: Target,
        records: Vec<Record>,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let has_ids = has_ids(&records);
        // A repeat gets a later `created_at`, which can send it to a partition with no receipt.
        let may_miss_receipt = target.idempotency_key.is_some()
            && target.layout().is_some_and(|it| it.newest.columns().any(|key| key == CREATED_AT));
        let write =
            if has_ids || may_miss_receipt { WriteKind::InsertIfAbsent } else { WriteKind::Append };
        self.write(target, records, write, dry_run).await
    }

    /// Stores records or replaces them by `external_id`, and returns the ids that they have now.
    pub async fn upsert(
        &self,
        target: Target,
        records: Vec<Record>,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        if let Some(index) =
            records.iter().position(|it| it.get(EXTERNAL_ID).is_none_or(Value::is_null))
        {
            return Err(invalid_record(index, "external_id: an upsert needs one to match on"));
        }
        let has_ids = has_ids(&records);
        self.write(target, records, WriteKind::Upsert { has_ids }, dry_run).await
    }

    async fn write(
        &self,
        target: Target,
        mut records: Vec<Record>,
        write: WriteKind,
        dry_run: bool,
    ) -> Result<Vec<String>> {
        let table = RecordTable::new(target)?;
        if records.is_empty() {
            return Ok(Vec::new());
        }
        // Even a tiny record gets a full embedding, so the size of the request says little.
        let bytes = records.len().saturating_mul(table.dimension * 32 + 1024);
        within(
            "bytes in these records with their vectors",
            bytes,
            self.limits.max_batch_bytes,
            "--max-batch-bytes",
        )?;
        // The half that the request's untyped form took is free by now.
        let memory = &table.target.request.memory;
        let reserved = memory.bytes().await / 2 + bytes * 2;
        memory.grow_to(reserved).await?;
        let now = Utc::now();
        let complete = |(index, record): (usize, &mut Record)| {
            // A microsecond apart, so that the records of one request keep their order.
            let time = now + chrono::TimeDelta::microseconds(index.try_into().unwrap_or(0));
            let time = time.to_rfc3339_opts(SecondsFormat::Micros, true);
            let key = table.target.idempotency_key.as_ref();
            let id = key.map_or_else(Uuid::new_v4, |key| key.derived_id(index));
            apply_defaults(record, &table, id, &time)
                .map_err(|problem| invalid_record(index, &problem))
        };
        compute(reserved, || records.iter_mut().enumerate().try_for_each(complete))?;
        // Validate before embedding, so that an invalid request costs no call to the model.
        let mut rows = table.to_batch(&records, reserved).await?;
        if dry_run {
            return Ok(Vec::new());
        }
        if self.embed(&table, &mut records).await? {
            rows = table.to_batch(&records, reserved).await?;
        }
        compute(reserved, || drop(records));
        let named = keys_in(&rows, &[SUPERSEDES.into()])?.into_iter().flatten().flatten();
        let superseded: Vec<_> = named.map(lit).collect();
        let mut owners = None;
        if !superseded.is_empty() {
            owners = table.of_owners_in(std::slice::from_ref(&rows))?;
        }
        let target = table.target.clone().with_idempotency_key(None);
        let ids = self.group_commit.submit(table, write, rows).await?;
        if !superseded.is_empty() {
            // A failure here does not fail the request: the records are stored, and reads hide
            // their predecessors even without the mark.
            let mark = async {
                let table = RecordTable::new(target.refreshed().await?)?;
                let successors = ident(SUPERSEDES).in_list(superseded, false);
                table.mark_predecessors(&owners.into_iter().fold(successors, Expr::and)).await
            };
            if let Err(cause) = Box::pin(mark).await {
                tracing::warn!(%cause, "superseded records were not marked");
            }
        }
        Ok(ids)
    }

    /// Embeds the records that have text and no embedding. Returns whether there were any.
    async fn embed(&self, table: &RecordTable, records: &mut [Record]) -> Result<bool> {
        fn text(record: &Record) -> Option<&str> {
            let text = record.get(TEXT)?.as_str().filter(|text| !text.trim().is_empty());
            text.filter(|_| record.get(EMBEDDING).is_none_or(Value::is_null))
        }
        let texts: Vec<_> = records.iter().filter_map(text).collect();
        let Some(embedder) = self.embedder.as_ref().filter(|_| !texts.is_empty()) else {
            return Ok(false);
        };
        let vectors = embedder.embed(&texts, table.dimension).await?;
        for (record, vector) in
            records.iter_mut().filter(|record| text(record).is_some()).zip(vectors)
        {
            record.insert(EMBEDDING.into(), vector.into());
        }
        Ok(true)
    }
}

fn has_ids(records: &[Record]) -> bool {
    records.iter().any(|record| record.get(ID).is_some_and(|id| !id.is_null()))
}

/// Checks a record's field names, expands `text` to `text_payload`, and fills in defaults.
fn apply_defaults(
    record: &mut Record,
    table: &RecordTable,
    id: Uuid,
    now: &str,
) -> Result<(), String> {
    let schema = &table.layout.arrow_schema;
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
        (ID, &*id.to_string()),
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
