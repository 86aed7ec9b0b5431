//! HTTP calls to external services, such as an identity provider or a cloud's token service.
//!
//! Their addresses come from the operator's configuration, never from a request.

use std::time::Duration;

use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

const MAX_REPLY_BYTES: usize = 64 << 20;

/// An HTTP client that follows no redirects, since one could carry credentials elsewhere.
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
    let transport_error = |cause: reqwest::Error| {
        let cause = cause.without_url();
        let first: &dyn std::error::Error = &cause;
        let last = std::iter::successors(Some(first), |cause| cause.source()).last();
        Error::Unavailable(last.map(ToString::to_string).unwrap_or_default())
    };
    let mut reply = request.send().await.map_err(transport_error)?;
    if !reply.status().is_success() {
        return Err(Error::Unavailable(format!(
            "{} answered {}",
            reply.url().path(),
            reply.status()
        )));
    }
    let mut body = Vec::new();
    while let Some(chunk) = reply.chunk().await.map_err(transport_error)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_REPLY_BYTES {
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
