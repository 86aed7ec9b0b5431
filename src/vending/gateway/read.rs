//! Reading one object, or a range of it, as a stream.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, GetRange, GetResult, GetResultPayload, ObjectStoreExt};
use s3s::dto::{self, ETag, ETagCondition, Timestamp, TimestampFormat};
use s3s::{S3Error, S3Result};

use super::auth::TableAccess;
use super::body::Content;
use super::errors::{is_missing, read_error};
use crate::error::{Error, Result};
use crate::storage::Backend;

/// `object_store` would read a file 8 KiB at a time, with a change of thread for each.
const FILE_CHUNK_BYTES: u64 = 256 << 10;

/// A store's ETag, with or without its quotes.
pub(super) fn etag(stored: Option<&str>) -> Option<ETag> {
    stored.map(|it| ETag::Strong(it.trim_matches('"').into()))
}

pub(super) fn condition_text(condition: &ETagCondition) -> String {
    match condition {
        ETagCondition::Any => "*".into(),
        ETagCondition::ETag(etag) => format!("\"{}\"", etag.value()),
    }
}

/// The four conditional headers of a read.
#[derive(Default, PartialEq)]
#[expect(clippy::struct_field_names, reason = "the fields are named after the headers")]
pub(super) struct Conditions {
    pub if_match: Option<ETagCondition>,
    pub if_none_match: Option<ETagCondition>,
    pub if_modified_since: Option<Timestamp>,
    pub if_unmodified_since: Option<Timestamp>,
}

impl From<Conditions> for GetOptions {
    fn from(conditions: Conditions) -> Self {
        Self {
            if_match: conditions.if_match.as_ref().map(condition_text),
            if_none_match: conditions.if_none_match.as_ref().map(condition_text),
            if_modified_since: conditions.if_modified_since.as_ref().and_then(end_of_second),
            if_unmodified_since: conditions.if_unmodified_since.as_ref().and_then(end_of_second),
            ..Self::default()
        }
    }
}

/// HTTP dates have whole seconds and files have finer times, so a date covers all of its second.
fn end_of_second(time: &Timestamp) -> Option<DateTime<Utc>> {
    let mut text = Vec::new();
    time.format(TimestampFormat::DateTime, &mut text).ok()?;
    let time = DateTime::parse_from_rfc3339(str::from_utf8(&text).ok()?).ok()?;
    DateTime::from_timestamp(time.timestamp(), 999_999_999)
}

pub(super) async fn open(
    access: &TableAccess,
    path: &Path,
    range: Option<dto::Range>,
    conditions: Conditions,
) -> S3Result<GetResult> {
    let size = async || access.store.head(path).await.map(|meta| meta.size).map_err(read_error);
    let mut options = GetOptions::from(conditions);
    options.range = match range {
        None => None,
        Some(dto::Range::Int { first, last: None }) => Some(GetRange::Offset(first)),
        Some(dto::Range::Int { first, last: Some(last) }) => {
            Some((first..last.saturating_add(1)).into())
        }
        // Azure has no suffix ranges, and an empty one is an error.
        Some(suffix @ dto::Range::Suffix { length })
            if length == 0 || matches!(access.table.backend(), Backend::Azure(_)) =>
        {
            Some(suffix.check(size().await?)?.into())
        }
        Some(dto::Range::Suffix { length }) => Some(GetRange::Suffix(length)),
    };
    match (access.store.get_opts(path, options).await, range) {
        (Ok(found), _) => Ok(found),
        // No store reports a range beyond the end in a way that can be told from an outage.
        (Err(error @ object_store::Error::Generic { .. }), Some(range)) if !is_missing(&error) => {
            match size().await? {
                0 if matches!(range, dto::Range::Suffix { .. }) => {
                    access.store.get(path).await.map_err(read_error)
                }
                size => Err(range.check(size).map_or_else(Into::into, |_| read_error(error))),
            }
        }
        (Err(error), _) => Err(read_error(error)),
    }
}

impl From<GetResult> for Content {
    fn from(found: GetResult) -> Self {
        let length = found.range.end - found.range.start;
        let chunks = match found.payload {
            GetResultPayload::File(file, _) => {
                file_chunks(file, found.range).map_err(S3Error::from).boxed()
            }
            GetResultPayload::Stream(chunks) => chunks.map_err(read_error).boxed(),
        };
        Self { length, chunks }
    }
}

fn file_chunks(file: File, range: Range<u64>) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold((Arc::new(file), range), |(file, range)| async move {
        if range.is_empty() {
            return Ok(None);
        }
        let start = range.start;
        let end = range.end.min(range.start + FILE_CHUNK_BYTES);
        let mut chunk = vec![0; usize::try_from(end - start).map_err(Error::internal)?];
        let reader = file.clone();
        let read = move || reader.read_exact_at(&mut chunk, start).map(|()| chunk);
        let chunk = tokio::task::spawn_blocking(read).await?;
        let chunk =
            chunk.map_err(|cause| Error::Unavailable(format!("reading a file: {cause}")))?;
        Ok(Some((chunk.into(), (file, end..range.end))))
    })
}
