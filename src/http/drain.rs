//! A request's body that is read to its end even when the request is refused early.
//!
//! Most clients send the whole body before they look for a reply, and reuse the connection after.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::BodyExt;

const DRAIN_FOR: Duration = Duration::from_secs(5);

/// `None` once the body has ended or failed.
struct Draining(Option<Body>);

pub fn draining(body: Body) -> Body {
    if body.is_end_stream() {
        body
    } else {
        Body::new(Draining(Some(body)))
    }
}

impl HttpBody for Draining {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled = self
            .0
            .as_mut()
            .map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context));
        if matches!(polled, Poll::Ready(None | Some(Err(_)))) {
            self.0 = None;
        }
        polled
    }

    fn size_hint(&self) -> SizeHint {
        self.0
            .as_ref()
            .map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Draining {
    fn drop(&mut self) {
        if let Some((mut body, runtime)) = self
            .0
            .take()
            .zip(tokio::runtime::Handle::try_current().ok())
        {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { tokio::time::timeout(DRAIN_FOR, drain).await });
        }
    }
}
