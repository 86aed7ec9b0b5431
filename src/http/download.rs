//! Encodes rows as a reply's body: an Arrow IPC file or JSON Lines.
//!
//! Large results are streamed, and encoded only as fast as the client reads them.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::FileWriter;
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::dataset::lance_compat::decoded_schema;
use crate::dataset::{Rows, cast_columns, size_of_batch};
use crate::error::{Error, Result};

pub const ARROW_FILE: &str = "application/vnd.apache.arrow.file";
pub const JSON_LINES: &str = "application/x-ndjson";
/// A result up to this size is read in full before the reply starts, so that a failure can still be
/// reported with an error status.
const MAX_BUFFERED_BYTES: usize = 4 << 20;

pub async fn arrow_file(rows: Rows) -> Result<Response> {
    let schema = rows.schema;
    let mut batches = rows.batches.fuse();
    let mut first = Vec::new();
    let mut bytes = 0;
    while bytes < MAX_BUFFERED_BYTES {
        let Some(batch) = batches.try_next().await? else {
            // Concatenation fails if the merged dictionary overflows its key type. The streaming
            // path below handles that.
            let Ok(whole) = concat_batches(&schema, &first) else {
                break;
            };
            let mut writer = FileWriter::try_new(Vec::with_capacity(bytes), &schema)?;
            writer.write(&whole)?;
            return Ok(([(CONTENT_TYPE, ARROW_FILE)], writer.into_inner()?).into_response());
        };
        bytes += size_of_batch(&batch);
        first.push(batch);
    }
    // An IPC file allows one dictionary for each column, but Lance gives each batch its own. So
    // dictionary columns are sent as plain values.
    let schema = decoded_schema(&schema);
    let chunks = encode(schema, stream::iter(first).map(Ok).chain(batches).boxed())?;
    // The status has been sent. On an error the connection is closed without the IPC footer, so the
    // client cannot mistake the result for a whole one.
    let chunks = chunks
        .inspect_err(|cause| tracing::warn!(%cause, "a query failed after its reply had begun"));
    Ok(([(CONTENT_TYPE, ARROW_FILE)], Body::from_stream(chunks)).into_response())
}

pub async fn json_lines(rows: Rows) -> Result<Response> {
    let mut chunks = rows
        .batches
        .and_then(async |batch| {
            let write = move || {
                let builder = WriterBuilder::new().with_explicit_nulls(true);
                let mut writer = builder.build::<_, LineDelimited>(Vec::new());
                writer.write(&batch).and_then(|()| writer.finish()).map_err(|cause| {
                    Error::invalid(format!("these rows have no JSON form: {cause}; ask for Arrow"))
                })?;
                Ok::<_, Error>(Bytes::from(writer.into_inner()))
            };
            tokio::task::spawn_blocking(write).await?
        })
        .boxed()
        .fuse();
    let mut first = Vec::new();
    let mut bytes = 0;
    while bytes < MAX_BUFFERED_BYTES
        && let Some(chunk) = chunks.try_next().await?
    {
        bytes += chunk.len();
        first.push(chunk);
    }
    let body = Body::from_stream(stream::iter(first).map(Ok).chain(chunks));
    Ok(([(CONTENT_TYPE, JSON_LINES)], body).into_response())
}

fn encode(
    schema: SchemaRef,
    batches: BoxStream<'static, Result<RecordBatch>>,
) -> Result<BoxStream<'static, Result<Bytes>>> {
    let writer = FileWriter::try_new(Vec::new(), &schema)?;
    let chunks = stream::try_unfold(Some((writer, batches, schema)), async |state| {
        let Some((mut writer, mut batches, schema)) = state else {
            return Ok::<_, Error>(None);
        };
        let Some(batch) = batches.try_next().await? else {
            return Ok(Some((writer.into_inner()?.into(), None)));
        };
        let write = move || {
            writer.get_mut().reserve(size_of_batch(&batch));
            writer.write(&cast_columns(&batch, &schema)?)?;
            let chunk = std::mem::take(writer.get_mut()).into();
            Ok(Some((chunk, Some((writer, batches, schema)))))
        };
        tokio::task::spawn_blocking(write).await?
    });
    Ok(chunks.boxed())
}
