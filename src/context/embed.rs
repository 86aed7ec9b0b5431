//! A client for an OpenAI-compatible embeddings API. It returns one finite vector for each text, or
//! fails.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::error::{Error, Result};
use crate::outbound;
use crate::secret::Secret;

const MAX_TEXTS_PER_CALL: usize = 64;
const MAX_CONCURRENT_CALLS: usize = 4;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Embeddings")]
#[expect(clippy::struct_field_names, reason = "the fields name the flags")]
pub struct EmbeddingOptions {
    /// Base of an OpenAI-compatible API, such as https://api.openai.com/v1, that embeds agents' text
    #[arg(long, value_name = "URL")]
    embedding_url: Option<Url>,
    /// Name of the embedding model
    #[arg(long, value_name = "NAME")]
    embedding_model: Option<String>,
    /// Key for the embedding API; prefer the environment variable, which `ps` does not show
    #[arg(long, value_name = "KEY")]
    embedding_api_key: Option<Secret>,
}

pub(super) struct Embedder {
    url: Url,
    model: String,
    key: Option<Secret>,
    http: reqwest::Client,
}

#[derive(Deserialize)]
struct Reply {
    data: Vec<Embedded>,
}

#[derive(Deserialize)]
struct Embedded {
    #[serde(default)]
    index: usize,
    embedding: Vec<f32>,
}

impl Embedder {
    pub fn new(options: &EmbeddingOptions) -> Result<Option<Self>> {
        let (mut url, model) = match (
            options.embedding_url.clone(),
            options.embedding_model.clone(),
        ) {
            (None, None) => return Ok(None),
            (Some(url), Some(model)) if ["http", "https"].contains(&url.scheme()) => (url, model),
            _ => {
                return Err(Error::invalid(
                    "give --embedding-model together with an http:// or https:// --embedding-url",
                ));
            }
        };
        url.set_path(&format!(
            "{}/embeddings",
            url.path().trim_end_matches('/').trim_end_matches("/embeddings")
        ));
        let http = outbound::client(Duration::from_mins(1))?;
        Ok(Some(Self { url, model, key: options.embedding_api_key.clone(), http }))
    }

    pub async fn embed(&self, texts: &[&str], dimension: usize) -> Result<Vec<Vec<f32>>> {
        let calls: Vec<_> =
            texts.chunks(MAX_TEXTS_PER_CALL).map(|texts| self.call(texts)).collect();
        let vectors: Vec<Vec<f32>> =
            stream::iter(calls).buffered(MAX_CONCURRENT_CALLS).try_concat().await?;
        match vectors.iter().find(|vector| vector.len() != dimension) {
            None => Ok(vectors),
            Some(vector) => Err(Error::InvalidState(format!(
                "the server's embedding model gives {} dimensions and this namespace has {dimension}; send vectors",
                vector.len()
            ))),
        }
    }

    async fn call(&self, texts: &[&str]) -> Result<Vec<Vec<f32>>> {
        let mut request =
            self.http.post(self.url.clone()).json(&json!({"model": self.model, "input": texts}));
        if let Some(key) = &self.key {
            request = request.bearer_auth(key.expose());
        }
        let failed = |cause: Error| {
            tracing::warn!(%cause, "the embedding service failed");
            Error::Upstream(
                "the embedding service failed, and nothing was stored; try again shortly".into(),
            )
        };
        let mut data = outbound::json::<Reply>(request).await.map_err(failed)?.data;
        data.sort_by_key(|item| item.index);
        if data.len() != texts.len()
            || !data.iter().flat_map(|item| &item.embedding).all(|it| it.is_finite())
        {
            return Err(failed(Error::internal(
                "its reply does not have a finite vector for each text",
            )));
        }
        Ok(data.into_iter().map(|item| item.embedding).collect())
    }
}
