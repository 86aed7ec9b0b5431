//! Rows as a reply's body, an Arrow IPC file or JSON Lines, encoded as fast as the client reads.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use arrow::ipc::writer::FileWriter;
use arrow::json::WriterBuilder;
use arrow::json::writer::LineDelimited;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::dataset::{Rows, cast_columns, size_of_batch};
use crate::error::{Error, Result};

pub const ARROW_FILE: &str = "application/vnd.apache.arrow.file";
pub const JSON_LINES: &str = "application/x-ndjson";
/// A result up to this size is complete before the reply starts, so its failure gets a status.
const HELD_BACK_BYTES: usize = 4 << 20;

pub async fn arrow_file(rows: Rows) -> Result<Response> {
    let (schema, mut batches) = (rows.schema, rows.batches.fuse());
    let (mut first, mut bytes) = (Vec::new(), 0);
    while bytes < HELD_BACK_BYTES {
        let Some(batch) = batches.try_next().await? else {
            // This fails if the dictionaries together have more values than their keys can number.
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
    // A file has one dictionary for a column, and Lance gives each batch its own.
    let schema = Arc::new(Schema::new_with_metadata(
        schema.fields().iter().map(decoded).collect::<Vec<_>>(),
        schema.metadata().clone(),
    ));
    let chunks = encode(schema, stream::iter(first).map(Ok).chain(batches).boxed())?;
    // The status is sent by now. The connection is cut, so the client gets no footer and fails.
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
    // Awaited here, so that a query which fails at once gets a status.
    let first = chunks.try_next().await?;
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

/// A field with each dictionary in it replaced by the type of its values.
fn decoded(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Dictionary(_, values) => values.as_ref().clone(),
        DataType::List(item) => DataType::List(decoded(item)),
        DataType::LargeList(item) => DataType::LargeList(decoded(item)),
        DataType::FixedSizeList(item, size) => DataType::FixedSizeList(decoded(item), *size),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(decoded).collect()),
        _ => return field.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}
