//! Wraps a request's body so that it is read to its end even if the request is refused early.
//!
//! Most clients send the whole body before they read the reply. Closing the connection on them
//! would hide the error, and prevent reuse of the connection.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::{Sleep, sleep};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

struct DrainOnDrop {
    /// `None` once the body has ended or failed.
    body: Option<Body>,
    idle_timer: Option<Pin<Box<Sleep>>>,
    /// The body fails if no data arrives for this long, which frees its `--max-requests` slot.
    idle_timeout: Duration,
}

pub fn drain_on_drop(body: Body, idle_timeout: Duration) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::new(DrainOnDrop { body: Some(body), idle_timer: None, idle_timeout })
}

impl HttpBody for DrainOnDrop {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let polled =
            self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context));
        let frame = if let Poll::Ready(frame) = polled {
            frame
        } else {
            let idle_timeout = self.idle_timeout;
            ready!(
                self.idle_timer
                    .get_or_insert_with(|| Box::pin(sleep(idle_timeout)))
                    .as_mut()
                    .poll(context)
            );
            Some(Err(axum::Error::new("nothing was sent within --client-timeout")))
        };
        self.idle_timer = None;
        if matches!(frame, None | Some(Err(_))) {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if let Some((mut body, runtime)) =
            self.body.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { tokio::time::timeout(DRAIN_TIMEOUT, drain).await });
        }
    }
}
