//! `pennon keys`: a client of a running server's key routes.

use std::time::Duration;

use reqwest::Method;

use super::client::Connection;
use super::terminal::table;
use crate::auth::{Grant, KeyInfo, NewKey, Role};
use crate::error::{Error, Result};
use crate::http::{CreatedKey, KeyList};
use crate::id::{DELIMITER, SelectorText, segments_of};

#[derive(clap::Args)]
pub struct Keys {
    #[command(flatten)]
    server: Connection,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a key and print it; it cannot be shown again
    Create(Create),
    /// List keys and their grants
    List,
    /// Revoke a key
    Revoke {
        /// The id that `list` shows
        id: String,
    },
}

#[derive(clap::Args)]
struct Create {
    /// A name to recognize the key by
    name: String,
    /// The namespace that the key covers, its names joined by `$`; `$` alone is the root
    #[arg(long)]
    namespace: String,
    /// Narrow the key to matching partitions; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    selector: Vec<(String, String)>,
    /// What the key may do there
    #[arg(long, value_enum)]
    role: Role,
    /// How long the key lasts, such as 90d; by default it expires when your own key does
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
}

fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) =
        text.split_once('=').ok_or_else(|| Error::invalid("write it as KEY=VALUE"))?;
    Ok((key.into(), value.into()))
}

impl Create {
    fn request(&self) -> Result<NewKey> {
        let selector = SelectorText(
            self.selector.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect(),
        );
        if selector.0.len() < self.selector.len() {
            return Err(Error::invalid(
                "--selector gives one key twice; a grant takes one value for each",
            ));
        }
        // An unset shell variable must not turn into a grant on everything.
        let namespace = segments_of(&self.namespace);
        if self.namespace != DELIMITER
            && (namespace.is_empty() || namespace.join(DELIMITER) != self.namespace)
        {
            return Err(Error::invalid("--namespace has an empty name; write '$' for the root"));
        }
        let seconds = |ttl: Duration| {
            ttl.as_secs().try_into().map_err(|_| Error::invalid("--ttl is too long; leave it out"))
        };
        Ok(NewKey {
            name: self.name.clone(),
            grants: vec![Grant { namespace, selector, role: self.role }],
            ttl_seconds: self.ttl.map(seconds).transpose()?,
        })
    }
}

impl Keys {
    pub async fn run(self) -> Result<()> {
        let client = self.server.connect()?;
        match &self.action {
            Action::Create(create) => {
                let created: CreatedKey =
                    client.post(&["auth", "keys"], &create.request()?).await?;
                client.report(&created, |created| created.key.clone());
            }
            Action::List => {
                let list: KeyList =
                    client.json(client.request(Method::GET, &["auth", "keys"])).await?;
                client.report(&list, |list| {
                    table(&["ID", "NAME", "EXPIRES", "GRANTS"], list.keys.iter().map(row))
                });
            }
            Action::Revoke { id } => {
                let key: KeyInfo =
                    client.json(client.request(Method::DELETE, &["auth", "keys", id])).await?;
                client.report(&key, |key| format!("revoked {} ({})", key.id, key.name));
            }
        }
        Ok(())
    }
}

fn row(key: &KeyInfo) -> Vec<String> {
    let expires = key.expires_at.map_or("never".into(), |end| end.format("%FT%TZ").to_string());
    let grants: Vec<_> = key.grants.iter().map(describe).collect();
    vec![key.id.clone(), key.name.clone(), expires, grants.join("; ")]
}

fn describe(grant: &Grant) -> String {
    let namespace =
        if grant.namespace.is_empty() { DELIMITER.into() } else { grant.namespace.join(DELIMITER) };
    let pairs = grant.selector.0.iter().map(|(key, value)| {
        value.as_ref().map_or(format!("{key}..null"), |value| format!("{key}={value}"))
    });
    let words: Vec<_> = [grant.role.to_string(), namespace].into_iter().chain(pairs).collect();
    words.join(" ")
}
