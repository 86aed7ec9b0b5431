//! Serves one connection, in HTTP/1.1 or HTTP/2 as the client chooses.

use std::convert::Infallible;
use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::HOST;
use axum::http::{HeaderValue, Request, Response, Uri, Version};
use futures::FutureExt;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::dispatch::Dispatcher;

const MAX_STREAMS: u32 = 100;
/// What a client may send of one body before the server has read it.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// An upload that waits for memory is not read, and must not take the window of the others.
const CONNECTION_WINDOW_BYTES: u32 = MAX_STREAMS * STREAM_WINDOW_BYTES;
/// As much as HTTP/1.1 takes here. Tokens and selectors can make a head long.
const MAX_HEAD_BYTES: u32 = 400 << 10;
/// At shutdown, how long the end of the last reply gets to reach the client.
const LINGER: Duration = Duration::from_secs(3);

/// Once `closing` is cancelled, or the connection has been idle for `timeout`, it takes no further
/// request, and ends with those in progress.
pub async fn serve_connection(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    dispatcher: Dispatcher,
    closing: CancellationToken,
    timeout: Duration,
) {
    // It is `None` in HTTP/1.1, where hyper times the wait for the next request.
    let last_request = Mutex::new(Some(Instant::now()));
    let streams = TaskTracker::new();
    let service = hyper::service::service_fn(|request: Request<_>| {
        let stream = (request.version() == Version::HTTP_2).then(|| streams.token());
        *last_request.lock() = stream.as_ref().map(|_| Instant::now());
        let reply = serve_request(dispatcher.clone(), request.map(Body::new), stream);
        reply.map(Ok::<_, Infallible>).boxed()
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(timeout);
    http.http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_header_list_size(MAX_HEAD_BYTES)
        // A client that does not acknowledge the end of its connection does not answer this either.
        .keep_alive_interval(timeout)
        .keep_alive_timeout(timeout);
    let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
    let last_request = || *last_request.lock();
    let idle = async {
        while let Some(since) = last_request() {
            sleep_until(since + timeout).await;
            if last_request() == Some(since) {
                return;
            }
        }
        pending::<()>().await;
    };
    tokio::select! {
        // A client that hangs up or stays silent is no fault of the server's.
        _ = &mut connection => return,
        () = idle => {}
        () = closing.cancelled() => {}
    }
    connection.as_mut().graceful_shutdown();
    // HTTP/2 waits for an acknowledgement, which a client that is not reading never sends.
    let drained = async {
        closing.cancelled().await;
        if last_request().is_none() {
            pending::<()>().await;
        }
        streams.close();
        streams.wait().await;
        sleep(LINGER).await;
        streams.wait().await;
    };
    tokio::select! {
        _ = connection => {}
        () = drained => {}
    }
}

/// An HTTP/2 request comes with a token for its `stream`, which is kept until its reply has ended.
async fn serve_request(
    dispatcher: Dispatcher,
    mut request: Request<Body>,
    stream: Option<TaskTrackerToken>,
) -> Response<Body> {
    let Some(stream) = stream else {
        return dispatcher.handle(request).await;
    };
    // HTTP/2 names the host in the URI. Signatures, vended endpoints and routes expect a header.
    let host = request.uri().authority().and_then(|it| HeaderValue::from_str(it.as_str()).ok());
    if let Some(host) = host {
        request.headers_mut().insert(HOST, host);
    }
    if let Some(path) = request.uri().path_and_query() {
        *request.uri_mut() = Uri::from(path.clone());
    }
    let hold = move |error| {
        let _ = &stream;
        error
    };
    dispatcher.handle(request).await.map(|body| Body::new(body.map_err(hold)))
}
