//! Request bodies: streaming, with limits on size and speed, and checksum verification.
//!
//! A [`Content`] from a client ends in an error unless it had the declared length and checksums. A
//! writer that reads it to the end before committing never stores a damaged object.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use futures::stream::{self, BoxStream, Fuse, StreamExt};
use parking_lot::Mutex;
use s3s::checksum::ChecksumHasher;
use s3s::crypto::{Checksum, Md5};
use s3s::dto::StreamingBlob;
use s3s::{S3Request, S3Result, TrailingHeaders, s3_error};
use tokio::time::{Instant, timeout, timeout_at};

/// The most that S3 takes in one request.
const MAX_BYTES: u64 = 5 << 30;

/// `s3s` holds one `aws-chunked` chunk in memory, however long the sender says that it is.
const MAX_CHUNK_BYTES: usize = 16 << 20;

/// How long a sender, which holds buffer memory, may keep the server waiting. Waiting uses this
/// time up, and every [`MIN_BYTES_PER_SECOND`] bytes received give one second back.
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_BYTES_PER_SECOND: u32 = 16 << 10;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A stream of known length.
pub(super) struct Content {
    pub length: u64,
    pub chunks: BoxStream<'static, S3Result<Bytes>>,
}

/// Bytes that `s3s` has taken from the connection and not passed on.
#[derive(Clone, Default)]
struct Backlog(Arc<AtomicUsize>);

/// Whatever of a request's body has not been read.
pub(super) struct UnreadBody(Arc<Mutex<Fuse<BodyDataStream>>>);

impl UnreadBody {
    /// Discards the rest of the body, and returns whether its end was reached. Closing the
    /// connection on a client that is still sending would hide the error reply from it.
    pub async fn drain(self) -> bool {
        let rest = stream::poll_fn(|context| self.0.lock().poll_next_unpin(context));
        let to_end = rest.all(|chunk| std::future::ready(chunk.is_ok()));
        timeout(DRAIN_TIMEOUT, to_end).await.unwrap_or(false)
    }
}

/// Prepares a request for `s3s`. An `aws-chunked` body fails once its backlog is too long.
pub(super) fn limit_buffering(mut request: Request) -> (s3s::HttpRequest, Option<UnreadBody>) {
    if request.body().is_end_stream() {
        return (request.map(|_| s3s::Body::empty()), None);
    }
    let backlog = Backlog::default();
    request.extensions_mut().insert(backlog.clone());
    let is_chunked = request.headers().contains_key("x-amz-decoded-content-length");
    let (head, body) = request.into_parts();
    let shared = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let unread = UnreadBody(shared.clone());
    let chunks = stream::poll_fn(move |context| shared.lock().poll_next_unpin(context));
    let chunks = chunks.map(move |chunk| {
        let chunk = chunk?;
        if is_chunked && backlog.0.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_CHUNK_BYTES {
            return Err(axum::Error::new("an aws-chunked chunk is over 16 MiB"));
        }
        Ok(chunk)
    });
    let body = s3s::Body::http_body_unsync(axum::body::Body::from_stream(chunks));
    (s3s::HttpRequest::from_parts(head, body), Some(unread))
}

impl Content {
    /// The body of a PutObject or UploadPart.
    pub fn from_request<T>(
        request: &S3Request<T>,
        body: Option<StreamingBlob>,
        length: Option<i64>,
    ) -> S3Result<Self> {
        let decoded = request.headers.get("x-amz-decoded-content-length");
        let decoded = decoded.and_then(|value| value.to_str().ok()?.parse().ok());
        let length = decoded.or(length).and_then(|it| u64::try_from(it).ok());
        let length =
            length.ok_or_else(|| s3_error!(MissingContentLength, "send Content-Length"))?;
        if length > MAX_BYTES {
            return Err(s3_error!(
                EntityTooLarge,
                "one request takes 5 GiB; use a multipart upload"
            ));
        }
        let reader = BodyReader {
            body: body.unwrap_or_else(|| s3s::Body::empty().into()),
            missing: length,
            time_left: BODY_TIMEOUT,
            backlog: request.extensions.get().cloned().unwrap_or_default(),
            digests: Digests::new(&request.headers, request.trailing_headers.clone()),
        };
        let chunks = stream::try_unfold(reader, BodyReader::next).fuse().boxed();
        Ok(Self { length, chunks })
    }
}

struct BodyReader {
    body: StreamingBlob,
    missing: u64,
    time_left: Duration,
    backlog: Backlog,
    digests: Digests,
}

impl BodyReader {
    async fn next(mut self) -> S3Result<Option<(Bytes, Self)>> {
        let wrong_length = || s3_error!(IncompleteBody, "the body is not of the declared length");
        let deadline = Instant::now() + self.time_left;
        let next = timeout_at(deadline, self.body.next()).await;
        let chunk =
            match next.map_err(|_| s3_error!(RequestTimeout, "the body arrives too slowly"))? {
                Some(Ok(chunk)) => chunk,
                Some(Err(cause)) => {
                    return Err(s3_error!(
                        BadDigest,
                        "the body is cut short or not as signed: {cause}"
                    ));
                }
                None if self.missing > 0 => return Err(wrong_length()),
                None => return self.digests.verify().map(|()| None),
            };
        let size = u32::try_from(chunk.len()).map_err(|_| wrong_length())?;
        self.missing = self.missing.checked_sub(size.into()).ok_or_else(wrong_length)?;
        let earned = Duration::from_secs(size.into()) / MIN_BYTES_PER_SECOND;
        self.time_left = BODY_TIMEOUT.min(deadline.duration_since(Instant::now()) + earned);
        self.backlog.0.store(0, Ordering::Relaxed);
        self.digests.update(&chunk);
        Ok(Some((chunk, self)))
    }
}

/// The checksums that a sender gave in headers, or announced as trailers.
struct Digests {
    md5: Option<Md5>,
    others: ChecksumHasher,
    headers: HeaderMap,
    trailers: Option<TrailingHeaders>,
}

impl Digests {
    fn new(headers: &HeaderMap, trailers: Option<TrailingHeaders>) -> Self {
        let announced = headers.get("x-amz-trailer");
        let given =
            |name: &str| headers.contains_key(name) || announced.is_some_and(|it| it == name);
        Self {
            md5: given("content-md5").then(Md5::new),
            others: ChecksumHasher {
                crc32: given("x-amz-checksum-crc32").then(Checksum::new),
                crc32c: given("x-amz-checksum-crc32c").then(Checksum::new),
                crc64nvme: given("x-amz-checksum-crc64nvme").then(Checksum::new),
                sha1: given("x-amz-checksum-sha1").then(Checksum::new),
                sha256: given("x-amz-checksum-sha256").then(Checksum::new),
            },
            headers: headers.clone(),
            trailers,
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.others.update(bytes);
        if let Some(md5) = &mut self.md5 {
            md5.update(bytes);
        }
    }

    fn verify(mut self) -> S3Result<()> {
        self.headers.extend(self.trailers.and_then(|it| it.take()).unwrap_or_default());
        let others = self.others.finalize();
        let computed = [
            ("content-md5", self.md5.map(|it| STANDARD.encode(it.finalize()))),
            ("x-amz-checksum-crc32", others.checksum_crc32),
            ("x-amz-checksum-crc32c", others.checksum_crc32c),
            ("x-amz-checksum-crc64nvme", others.checksum_crc64nvme),
            ("x-amz-checksum-sha1", others.checksum_sha1),
            ("x-amz-checksum-sha256", others.checksum_sha256),
        ];
        for (name, digest) in computed {
            if digest.is_some_and(|digest| self.headers.get(name).is_none_or(|it| *it != digest)) {
                return Err(s3_error!(BadDigest, "the body does not match its {name}"));
            }
        }
        Ok(())
    }
}
