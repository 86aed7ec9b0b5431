//! The commands that make, show, evolve and erase the partitions of a running server.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::{Client, Connection};
use super::terminal::{confirm, harmless, progress, table};
use crate::error::{Error, Result};
use crate::id::DELIMITER;

#[derive(clap::Args)]
pub struct Namespace {
    #[command(subcommand)]
    action: NamespaceAction,
    #[command(flatten)]
    server: Connection,
}

#[derive(clap::Subcommand)]
enum NamespaceAction {
    /// Create a namespace; with --partition-by, a partitioned one
    Create(Create),
}

#[derive(clap::Args)]
struct Create {
    /// Its names, joined by `$`
    id: String,
    /// Such as 'tenant, bucket(user_id, 64)'
    #[arg(long, value_name = "FIELDS")]
    partition_by: Option<String>,
    /// A file with the schema as Lance Namespace JSON
    #[arg(long, value_name = "FILE", requires = "partition_by")]
    schema: Option<PathBuf>,
    /// A ready-made schema: context
    #[arg(long, value_name = "NAME", requires = "partition_by")]
    template: Option<String>,
    /// The length of the template's vectors
    #[arg(long, value_name = "NUMBER", requires = "template")]
    embedding_dim: Option<u32>,
    /// A dataset to take over: a URI, an absolute path, or a path from the root
    #[arg(long, value_name = "LOCATION", requires = "partition_by")]
    adopt: Option<String>,
    /// Commit writes to several partitions as one; all writes then go through the server
    #[arg(long, requires = "partition_by")]
    atomic: bool,
}

impl Namespace {
    pub async fn run(self) -> Result<()> {
        let NamespaceAction::Create(create) = self.action;
        let read = |file: &PathBuf| {
            let text = std::fs::read_to_string(file)
                .map_err(|cause| Error::invalid(format!("{}: {cause}", file.display())))?;
            Ok::<_, Error>(text.trim_start_matches('\u{feff}').to_owned())
        };
        let properties = [
            ("partition_by", create.partition_by),
            ("schema", create.schema.as_ref().map(read).transpose()?),
            ("template", create.template),
            ("embedding_dim", create.embedding_dim.map(|length| length.to_string())),
            ("adopt", create.adopt),
            ("commit_mode", create.atomic.then(|| "atomic".into())),
        ];
        let properties: Value =
            properties.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        let client = self.server.connect()?;
        let body = json!({ "properties": properties });
        let reply: Value = client.post(&["namespace", &create.id, "create"], &body).await?;
        client.report(&reply, |_| format!("created {}", create.id));
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Selected {
    /// A partitioned namespace and any selector, such as 'contexts$tenant=acme'
    id: String,
    #[command(flatten)]
    server: Connection,
}

#[derive(Serialize, Deserialize)]
struct Partition {
    table_id: Vec<String>,
    spec_id: u32,
    values: Value,
    location: String,
    /// Absent if only some of the rows are the caller's.
    version: Option<u64>,
    num_rows: u64,
}

impl Selected {
    pub async fn list(self) -> Result<()> {
        let client = self.server.connect()?;
        client.report(&self.partitions(&client).await?, |found| partition_table(found));
        Ok(())
    }

    pub async fn repartition(self) -> Result<()> {
        let (client, spinner) = (self.server.connect()?, progress("moving rows", None));
        let reply: Value = client.post(&["partition", &self.id, "repartition"], &json!({})).await?;
        drop(spinner);
        client.report(&reply, |reply| format!("partitions moved: {}", reply["partitions_moved"]));
        Ok(())
    }

    async fn partitions(&self, client: &Client) -> Result<Vec<Partition>> {
        #[derive(Deserialize)]
        struct Page {
            partitions: Vec<Partition>,
            page_token: Option<String>,
        }
        let (mut found, mut token, spinner) = (Vec::new(), None, progress("listing", None));
        loop {
            let body = json!({ "load_detailed_metadata": true, "limit": 200, "page_token": token });
            let page: Page = client.post(&["partition", &self.id, "list"], &body).await?;
            found.extend(page.partitions);
            spinner.set_message(found.len().to_string());
            token = page.page_token;
            if token.is_none() {
                return Ok(found);
            }
        }
    }
}

fn partition_table(partitions: &[Partition]) -> String {
    let row = |it: &Partition| {
        let version = it.version.map(|version| version.to_string()).unwrap_or_default();
        vec![it.table_id.join(DELIMITER), it.spec_id.to_string(), it.num_rows.to_string(), version]
    };
    table(&["PARTITION", "SPEC", "ROWS", "VERSION"], partitions.iter().map(row))
}

#[derive(clap::Args)]
pub struct Evolve {
    /// A partitioned namespace
    id: String,
    /// The layout for new rows, such as 'tenant, bucket(user_id, 64)'
    #[arg(long, value_name = "FIELDS")]
    partition_by: String,
    #[command(flatten)]
    server: Connection,
}

impl Evolve {
    pub async fn run(self) -> Result<()> {
        let (client, body) = (self.server.connect()?, json!({ "partition_by": self.partition_by }));
        let reply: Value = client.post(&["partition", &self.id, "evolve"], &body).await?;
        client.report(&reply, |reply| {
            format!(
                "new rows follow spec {}; `pennon repartition` moves the others",
                reply["spec_id"]
            )
        });
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Forget {
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    selected: Selected,
}

impl Forget {
    pub async fn run(self) -> Result<()> {
        let (id, client) = (&self.selected.id, self.selected.server.connect()?);
        let doomed = self.selected.partitions(&client).await?;
        if doomed.is_empty() {
            return Err(Error::invalid(format!("{id:?} matches no partition; nothing was erased")));
        }
        let rows: u64 = doomed.iter().map(|partition| partition.num_rows).sum();
        if !self.yes {
            eprintln!("{}", partition_table(&doomed));
            if !confirm(&format!("Erase these {rows} rows and their history, for good?")) {
                return Err(Error::invalid("nothing was erased; answer y, or give --yes"));
            }
        }
        let spinner = progress("erasing", None);
        client.post::<Value>(&["table", id, "drop"], &json!({})).await?;
        drop(spinner);
        client.report(&doomed, |_| format!("erased {}; rows: {rows}", harmless(id)));
        Ok(())
    }
}
