//! `pennon import` and `pennon export`: a context's records as JSON Lines.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::client::{Client, Connection};
use super::record_file::{self, Found};
use super::terminal::progress;
use crate::context::Record;
use crate::error::{Error, Result};

const BATCH_RECORDS: usize = 1_000;
const BATCH_BYTES: usize = 512 << 10;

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
        let file = std::fs::metadata(&self.file).map_err(|cause| self.fault(&cause))?;
        if !file.is_file() {
            return Err(self.fault(&"the input is read twice, so save it as a file first"));
        }
        self.pass(&client, file.len(), true).await?;
        let records = self.pass(&client, file.len(), false).await.map_err(|cause| {
            Error::invalid(format!(
                "{cause}\nSome records may be stored. A new run stores none twice."
            ))
        })?;
        client.report(&json!({ "records": records }), |_| format!("imported {records} records"));
        Ok(())
    }

    /// Sends every record, and tells how many there are.
    async fn pass(&self, client: &Client, length: u64, dry_run: bool) -> Result<usize> {
        let bar = progress(if dry_run { "checking" } else { "importing" }, Some(length));
        let (mut batch, mut bytes, mut count) = (Vec::new(), 0, 0);
        for found in record_file::open(&self.file).map_err(|fault| self.fault(&fault))? {
            let mut found = found.map_err(|fault| self.fault(&fault))?;
            if found.record.get("id").is_none_or(Value::is_null) && !self.upsert {
                let id = lasting_id(&found.record, count);
                found.record.insert("id".into(), id.into());
            }
            if batch.len() == BATCH_RECORDS || (bytes > 0 && bytes + found.bytes > BATCH_BYTES) {
                self.send(client, &std::mem::take(&mut batch), dry_run).await?;
                bar.inc(std::mem::take(&mut bytes) as u64);
            }
            (bytes, count) = (bytes + found.bytes, count + 1);
            batch.push(found);
        }
        self.send(client, &batch, dry_run).await.map(|()| count)
    }

    async fn send(&self, client: &Client, batch: &[Found], dry_run: bool) -> Result<()> {
        let records: Vec<_> = batch.iter().map(|found| &found.record).collect();
        let body = json!({ "records": records, "dry_run": dry_run });
        let route = ["context", &self.id, if self.upsert { "upsert" } else { "add" }];
        let Err(error) = client.post::<Value>(&route, &body).await else { return Ok(()) };
        let message = error.to_string();
        let located = message.strip_prefix("records[").and_then(|rest| {
            let (position, fault) = rest.split_once(']')?;
            let line = batch.get(position.parse::<usize>().ok()?)?.line;
            Some(format!("line {line}: {}", fault.trim_start_matches(['.', ':', ' '])))
        });
        if let Some(fault) = located {
            return Err(self.fault(&fault));
        }
        // The server has not said which record it refuses, if any. Halving the batch finds it.
        match batch {
            _ if !dry_run || batch.is_empty() => Err(error),
            [only] => {
                Box::pin(self.send(client, &[], true)).await?;
                Err(self.fault(&format!("line {}: {error}", only.line)))
            }
            _ => {
                let (first, second) = batch.split_at(batch.len() / 2);
                Box::pin(self.send(client, first, true)).await?;
                Box::pin(self.send(client, second, true)).await.and(Err(error))
            }
        }
    }

    fn fault(&self, fault: &dyn std::fmt::Display) -> Error {
        Error::invalid(format!("{}: {fault}", self.file.display()))
    }
}

/// The same id on every run, so that an import which broke off can be repeated.
fn lasting_id(record: &Record, position: usize) -> String {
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
        let rows = client.post(&["table", &self.id, "count_rows"], &json!({})).await?;
        let (bar, mut token) = (progress("exporting", Some(rows)), None);
        loop {
            let body = json!({
                "limit": BATCH_RECORDS,
                "page_token": token,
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
