//! `pennon import` and `pennon export`: move records between a context namespace and JSON Lines.
//!
//! An import validates the whole file before it stores anything, and can be repeated without
//! storing a record twice.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::client::{Client, Connection};
use super::record_file::{self, FileRecord};
use super::terminal::progress;
use crate::context::{Record, parse_invalid_record};
use crate::error::{Error, Result};

const MAX_BATCH_RECORDS: usize = 1_000;
const MAX_BATCH_BYTES: usize = 512 << 10;

#[derive(clap::Args)]
pub struct Import {
    /// A context namespace and any selector, such as 'contexts$tenant=acme'
    id: String,
    /// JSON Lines, or a JSON array
    file: PathBuf,
    /// Replace the records that have the same external_id
    #[arg(long)]
    upsert: bool,
    #[command(flatten)]
    server: Connection,
}

impl Import {
    pub async fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        let file = std::fs::metadata(&self.file).map_err(|cause| self.file_error(&cause))?;
        if !file.is_file() {
            return Err(self.file_error(&"the input is read twice, so save it as a file first"));
        }
        self.send_file(&client, file.len(), true).await?;
        let records = self.send_file(&client, file.len(), false).await.map_err(|cause| {
            Error::invalid(format!(
                "{cause}\nSome records may be stored. A new run stores none twice."
            ))
        })?;
        client.report(&json!({ "records": records }), |_| format!("imported {records} records"));
        Ok(())
    }

    /// Sends every record of the file in batches, and returns their number.
    async fn send_file(&self, client: &Client, length: u64, dry_run: bool) -> Result<usize> {
        let bar = progress(if dry_run { "checking" } else { "importing" }, Some(length));
        let mut batch = Vec::new();
        let mut bytes = 0;
        let mut count = 0;
        for entry in record_file::open(&self.file).map_err(|problem| self.file_error(&problem))? {
            let mut entry = entry.map_err(|problem| self.file_error(&problem))?;
            if entry.record.get("id").is_none_or(Value::is_null) && !self.upsert {
                let id = deterministic_id(&entry.record, count);
                entry.record.insert("id".into(), id.into());
            }
            if batch.len() == MAX_BATCH_RECORDS
                || (bytes > 0 && bytes + entry.bytes > MAX_BATCH_BYTES)
            {
                self.send(client, &std::mem::take(&mut batch), dry_run).await?;
                bar.inc(std::mem::take(&mut bytes) as u64);
            }
            bytes += entry.bytes;
            count += 1;
            batch.push(entry);
        }
        self.send(client, &batch, dry_run).await.map(|()| count)
    }

    async fn send(&self, client: &Client, batch: &[FileRecord], dry_run: bool) -> Result<()> {
        let records: Vec<_> = batch.iter().map(|entry| &entry.record).collect();
        let body = json!({ "records": records, "dry_run": dry_run });
        let route = ["context", &self.id, if self.upsert { "upsert" } else { "add" }];
        let Err(error) = client.post::<Value>(&route, &body).await else { return Ok(()) };
        let message = error.to_string();
        if let Some((index, problem)) = parse_invalid_record(&message)
            && let Some(entry) = batch.get(index)
        {
            return Err(self.file_error(&format!("line {}: {problem}", entry.line)));
        }
        // The error names no record. In a dry run, bisect the batch to find the one at fault.
        match batch {
            _ if !dry_run || batch.is_empty() => Err(error),
            [only] => {
                // If an empty batch fails too, the record is not to blame.
                Box::pin(self.send(client, &[], true)).await?;
                Err(self.file_error(&format!("line {}: {error}", only.line)))
            }
            _ => {
                let (first, second) = batch.split_at(batch.len() / 2);
                Box::pin(self.send(client, first, true)).await?;
                Box::pin(self.send(client, second, true)).await.and(Err(error))
            }
        }
    }

    fn file_error(&self, problem: &dyn std::fmt::Display) -> Error {
        Error::invalid(format!("{}: {problem}", self.file.display()))
    }
}

/// An id derived from a record's content and position, so that a repeated import skips it.
fn deterministic_id(record: &Record, position: usize) -> String {
    let mut content = Value::Object(record.clone());
    content.sort_all_objects();
    let digest = Sha256::digest(format!("{position} {content}"));
    let bytes = digest.first_chunk().copied().unwrap_or_default();
    uuid::Builder::from_custom_bytes(bytes).into_uuid().to_string()
}

#[derive(clap::Args)]
pub struct Export {
    /// A context namespace and any selector, such as 'contexts$tenant=acme'
    id: String,
    /// Leave the vectors out
    #[arg(long)]
    no_embeddings: bool,
    /// Leave out damaged partitions, and name them on standard error
    #[arg(long)]
    skip_damaged: bool,
    #[command(flatten)]
    server: Connection,
}

#[derive(Deserialize)]
struct Page {
    records: Vec<Record>,
    page_token: Option<String>,
}

impl Export {
    pub async fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        let skip_damaged = self.skip_damaged.then_some(true);
        let count = json!({ "skip_damaged": skip_damaged });
        let rows = client.post(&["table", &self.id, "count_rows"], &count).await?;
        let bar = progress("exporting", Some(rows));
        let mut token = None;
        loop {
            let body = json!({
                "limit": MAX_BATCH_RECORDS,
                "page_token": token,
                "skip_damaged": skip_damaged,
                "include_expired": true,
                "include_retired": true,
                "include_embedding": !self.no_embeddings,
            });
            let page: Page = client.post(&["context", &self.id, "list"], &body).await?;
            bar.inc(page.records.len() as u64);
            match (bar.suspend(|| print(page.records)), page.page_token) {
                (Ok(()), Some(next)) => token = Some(next),
                (Err(cause), _) if cause.kind() != ErrorKind::BrokenPipe => {
                    return Err(Error::invalid(format!("the export is incomplete: {cause}")));
                }
                _ => return Ok(()),
            }
        }
    }
}

fn print(records: Vec<Record>) -> std::io::Result<()> {
    let mut output = BufWriter::new(std::io::stdout().lock());
    for mut record in records {
        record.retain(|_, value| !value.is_null());
        writeln!(output, "{}", Value::Object(record))?;
    }
    output.flush()
}
