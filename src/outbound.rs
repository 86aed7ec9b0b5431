//! Calls to services that the operator has named. No request chooses where they go.

use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

const LARGEST_REPLY: usize = 64 << 20;

/// It follows no redirect, which would carry credentials elsewhere.
pub fn client(timeout: Duration) -> Result<reqwest::Client> {
    let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    builder
        .connect_timeout(Duration::from_secs(2))
        .timeout(timeout)
        .build()
        .map_err(Error::internal)
}

/// The body of a successful reply. An error never quotes one, since it may hold a secret.
pub async fn body(request: reqwest::RequestBuilder) -> Result<Vec<u8>> {
    let broken = |cause: reqwest::Error| {
        let cause = cause.without_url();
        let first: &dyn std::error::Error = &cause;
        let last = std::iter::successors(Some(first), |cause| cause.source()).last();
        Error::Unavailable(last.map(ToString::to_string).unwrap_or_default())
    };
    let mut reply = request.send().await.map_err(broken)?;
    if !reply.status().is_success() {
        return Err(Error::Unavailable(format!(
            "{} answered {}",
            reply.url().path(),
            reply.status()
        )));
    }
    let mut body = Vec::new();
    while let Some(chunk) = reply.chunk().await.map_err(broken)? {
        body.extend_from_slice(&chunk);
        if body.len() > LARGEST_REPLY {
            return Err(Error::Unavailable("a service's reply is too large".into()));
        }
    }
    Ok(body)
}

pub async fn json<T: DeserializeOwned>(request: reqwest::RequestBuilder) -> Result<T> {
    let read = serde_json::from_slice(&body(request).await?);
    read.map_err(|_| {
        Error::Unavailable("a service's reply is not the JSON that was expected".into())
    })
}
