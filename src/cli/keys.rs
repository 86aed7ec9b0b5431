//! `pennon keys`: a client of a running server's key routes.

use std::time::Duration;

use lance_namespace::models::ErrorResponse;
use reqwest::Method;
use serde::Serialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::say;
use crate::auth::{Grant, KeyInfo, NewKey, Role};
use crate::error::{Error, Result};
use crate::http::{CreatedKey, KeyList};
use crate::id::{DELIMITER, SelectorText, segments_of};
use crate::secret::Secret;

#[derive(clap::Args)]
pub struct Keys {
    /// The server
    #[arg(long, global = true, env = "PENNON_URL", default_value = "http://127.0.0.1:2333")]
    url: Url,
    /// A key with an admin grant; by default PENNON_ADMIN_KEY
    #[arg(long, global = true, env = "PENNON_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<Secret>,
    /// Print the server's reply as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key and print it, this once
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
    /// A label for people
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
    /// How long the key lasts, such as 90d; by default as long as yours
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
        match &self.action {
            Action::Create(create) => {
                self.call(Method::POST, None, Some(create.request()?), |made: CreatedKey| made.key)
                    .await
            }
            Action::List => {
                self.call(Method::GET, None, None, |list: KeyList| table(&list.keys)).await
            }
            Action::Revoke { id } => {
                self.call(Method::DELETE, Some(id), None, |key: KeyInfo| {
                    format!("revoked {} ({})", key.id, key.name)
                })
                .await
            }
        }
    }

    async fn call<T: Serialize + DeserializeOwned>(
        &self,
        method: Method,
        id: Option<&str>,
        body: Option<NewKey>,
        for_people: fn(T) -> String,
    ) -> Result<()> {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .map_err(|()| Error::invalid("--url must start with http:// or https://"))?
            .pop_if_empty()
            .extend(["v1", "auth", "keys"])
            .extend(id);
        let client = reqwest::Client::builder()
            .timeout(Duration::from_secs(30))
            .redirect(reqwest::redirect::Policy::none());
        let mut request = client.build().map_err(Error::internal)?.request(method, url);
        if let Some(key) = self
            .api_key
            .clone()
            .or_else(|| std::env::var("PENNON_ADMIN_KEY").ok().map(Secret::from))
        {
            request = request.bearer_auth(key.expose());
        }
        if let Some(body) = body {
            request = request.json(&body);
        }
        let no_answer = |cause: reqwest::Error| {
            Error::invalid(format!(
                "no answer from Pennon at {}: {}; start it, or give --url",
                self.url,
                cause.without_url()
            ))
        };
        let response = request.send().await.map_err(no_answer)?;
        if !response.status().is_success() {
            let refusal: ErrorResponse = response.json().await.map_err(no_answer)?;
            let advice = if refusal.code == 16 {
                " (here: --api-key, PENNON_API_KEY or PENNON_ADMIN_KEY)"
            } else {
                ""
            };
            return Err(Error::invalid(refusal.error.unwrap_or_default() + advice));
        }
        let reply: T = response.json().await.map_err(no_answer)?;
        say(&if self.json { serde_json::json!(reply).to_string() } else { for_people(reply) });
        Ok(())
    }
}

fn table(keys: &[KeyInfo]) -> String {
    let width = keys.iter().map(|key| key.name.chars().count()).fold("NAME".len(), usize::max);
    let line = |id: &str, name: &str, expires: &str, grants: &str| {
        format!("{id:16}  {name:width$}  {expires:20}  {grants}")
    };
    let rows = keys.iter().map(|key| {
        let expires = key.expires_at.map_or("never".into(), |end| end.format("%FT%TZ").to_string());
        let grants: Vec<_> = key.grants.iter().map(describe).collect();
        line(&key.id, &key.name, &expires, &grants.join("; "))
    });
    let lines: Vec<_> =
        std::iter::once(line("ID", "NAME", "EXPIRES", "GRANTS")).chain(rows).collect();
    lines.join("\n")
}

fn describe(grant: &Grant) -> String {
    let namespace =
        if grant.namespace.is_empty() { DELIMITER.into() } else { grant.namespace.join(DELIMITER) };
    let pairs = grant.selector.0.iter().map(|(key, value)| {
        value.as_ref().map_or(format!("{key}..null"), |value| format!("{key}={value}"))
    });
    let words: Vec<_> = [grant.role.to_string(), namespace].into_iter().chain(pairs).collect();
    words.join(" ").escape_debug().to_string()
}
