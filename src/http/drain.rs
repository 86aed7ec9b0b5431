//! A request's body that is read to its end even when the request is refused early.
//!
//! Most clients send the whole body before they look for a reply, and reuse the connection after.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http_body::{Body as HttpBody, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::{Sleep, sleep};

const DRAIN_FOR: Duration = Duration::from_secs(5);

struct Draining {
    /// `None` once the body has ended or failed.
    body: Option<Body>,
    stall: Option<Pin<Box<Sleep>>>,
    /// After this long a silence the body fails, and gives up its place among the requests.
    patience: Duration,
}

pub fn draining(body: Body, patience: Duration) -> Body {
    if body.is_end_stream() {
        return body;
    }
    Body::new(Draining { body: Some(body), stall: None, patience })
}

impl HttpBody for Draining {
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
            let patience = self.patience;
            ready!(
                self.stall.get_or_insert_with(|| Box::pin(sleep(patience))).as_mut().poll(context)
            );
            Some(Err(axum::Error::new("nothing was sent within --client-timeout")))
        };
        self.stall = None;
        if matches!(frame, None | Some(Err(_))) {
            self.body = None;
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Draining {
    fn drop(&mut self) {
        if let Some((mut body, runtime)) =
            self.body.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            runtime.spawn(async { tokio::time::timeout(DRAIN_FOR, drain).await });
        }
    }
}
