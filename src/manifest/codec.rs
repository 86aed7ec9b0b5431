//! Encodes and decodes Lance's data, deletion and version files in memory.
//!
//! Nothing here touches storage, so each file costs its caller exactly one request. Every function
//! blocks: call it from `spawn_blocking`.

use std::collections::BTreeMap;
use std::io::{self, Cursor};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use lance_core::cache::LanceCache;
use lance_core::datatypes::Schema;
use lance_encoding::decoder::FilterExpression;
use lance_file::format::{MAGIC, MAJOR_VERSION, MINOR_VERSION};
use lance_file::reader::{FileReader, FileReaderOptions};
use lance_file::version::ConcreteFileVersion;
use lance_file::versions::{create_writer, data_file_columns, reader_projection_from_field_ids};
use lance_file::writer::FileWriterOptions;
use lance_io::ReadBatchParams;
use lance_io::object_store::ObjectStore;
use lance_io::object_writer::WriteResult;
use lance_io::scheduler::{ScanScheduler, SchedulerConfig};
use lance_io::traits::{WriteExt, Writer};
use lance_io::utils::CachedFileSize;
use lance_table::format::{DataFile, DeletionFileType, Manifest as LanceManifest, pb};
use lance_table::io::manifest::write_manifest;
use lance_table::transaction::{Operation, Transaction};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use parking_lot::Mutex;
use prost::Message;
use roaring::RoaringBitmap;
use tokio::io::AsyncWrite;
use tokio::runtime::Handle;

use crate::error::{Error, Result};

/// Rows in one Arrow batch. It keeps a batch of large rows within Arrow's 32-bit offsets.
pub(super) const BATCH_ROWS: u32 = 4096;

const FOOTER_BYTES: usize = 16;

pub(super) fn encode_data(
    name: String,
    schema: &Schema,
    version: ConcreteFileVersion,
    batches: impl Iterator<Item = Result<RecordBatch>>,
) -> Result<(DataFile, Bytes)> {
    let buffer = Buffer::default();
    Handle::current().block_on(async {
        let sink = Box::new(buffer.clone());
        let options = FileWriterOptions::default();
        let mut writer = create_writer(version, sink, schema.clone(), options)?;
        for batch in batches {
            writer.write_batch(&batch?).await?;
        }
        let size = writer.finish().await?.size_bytes.try_into().ok();
        let (fields, columns) = data_file_columns(version, schema);
        let file = DataFile::new(name, fields, columns, version, size, None);
        Ok((file, buffer.take()))
    })
}

/// The columns of `schema` that the file holds, in batches of [`BATCH_ROWS`].
pub(super) fn decode_data(
    file: &DataFile,
    schema: &Schema,
    bytes: Bytes,
) -> Result<Vec<RecordBatch>> {
    let schema = file.schema(schema);
    if schema.fields.is_empty() {
        return Ok(Vec::new());
    }
    let columns: BTreeMap<u32, u32> = std::iter::zip(&*file.fields, &*file.column_indices)
        .filter_map(|(&field, &column)| Some((field.try_into().ok()?, column.try_into().ok()?)))
        .collect();
    let projection = reader_projection_from_field_ids(file.file_version()?, &schema, &columns)?;
    Handle::current().block_on(async {
        let store = Arc::new(ObjectStore::memory());
        let path = Path::from("file");
        store.inner.put(&path, bytes.into()).await?;
        let config = SchedulerConfig::max_bandwidth(&store).with_lite_scheduler();
        let scheduler = ScanScheduler::new(store, config);
        let input = scheduler.open_file(&path, &CachedFileSize::unknown()).await?;
        let cache = LanceCache::no_cache();
        let options = FileReaderOptions::default();
        let reader = FileReader::try_open(input, Some(projection), Arc::default(), &cache, options);
        let all = ReadBatchParams::RangeFull;
        let unfiltered = FilterExpression::no_filter();
        let reader = reader.await?;
        let batches = reader.read_stream(all, BATCH_ROWS, 1, unfiltered).await?;
        Ok(batches.try_collect().await?)
    })
}

pub(super) fn encode_deletions(deleted: &RoaringBitmap) -> Result<Bytes> {
    let mut bytes = Vec::with_capacity(deleted.serialized_size());
    deleted.serialize_into(&mut bytes).map_err(Error::internal)?;
    Ok(bytes.into())
}

pub(super) fn decode_deletions(format: &DeletionFileType, bytes: Bytes) -> Result<RoaringBitmap> {
    if *format == DeletionFileType::Bitmap {
        return RoaringBitmap::deserialize_from(bytes.reader()).map_err(Error::internal);
    }
    let mut deleted = RoaringBitmap::new();
    for batch in arrow::ipc::reader::FileReader::try_new(Cursor::new(bytes), None)? {
        let batch = batch?;
        let offsets = batch.columns().first();
        let offsets = offsets.and_then(AsArray::as_primitive_opt::<UInt32Type>);
        let offsets = offsets.ok_or_else(|| Error::internal("it holds no row offsets"))?;
        deleted.extend(offsets.iter().flatten());
    }
    Ok(deleted)
}

/// Encodes a version file. Each call embeds a new transaction id, so a writer can recognize its own
/// version by comparing bytes.
pub(super) fn encode_manifest(manifest: &mut LanceManifest) -> Result<Bytes> {
    // Lance workaround: a Lance writer that loses a race rebases onto the winner if their
    // transactions look compatible. Recording an overwrite makes it report a conflict instead.
    let operation = Operation::Overwrite {
        fragments: manifest.fragments.to_vec(),
        schema: manifest.schema.clone(),
        config_upsert_values: None,
        initial_bases: None,
    };
    let transaction = Transaction::new(manifest.version - 1, operation, None);
    let transaction = Some((&transaction).try_into()?);
    let mut buffer = Buffer::default();
    Handle::current().block_on(async {
        let position = write_manifest(&mut buffer, manifest, None, transaction).await?;
        buffer.write_magics(position, MAJOR_VERSION, MINOR_VERSION, MAGIC).await?;
        Ok(buffer.take())
    })
}

pub(super) fn decode_manifest(bytes: &[u8]) -> Result<LanceManifest> {
    let message = || {
        let (body, footer) = bytes.split_last_chunk::<FOOTER_BYTES>()?;
        let position = usize::try_from(u64::from_le_bytes(*footer.first_chunk()?)).ok()?;
        let (length, message) = body.get(position..)?.split_first_chunk()?;
        let length = usize::try_from(u32::from_le_bytes(*length)).ok()?;
        (footer.ends_with(MAGIC) && length == message.len()).then_some(message)
    };
    let message = message().ok_or_else(|| Error::internal("it is not a Lance manifest"))?;
    let message = pb::Manifest::decode(message).map_err(Error::internal)?;
    Ok(message.try_into()?)
}

/// A Lance writer that collects its bytes. Clones share them.
#[derive(Clone, Default)]
struct Buffer(Arc<Mutex<Vec<u8>>>);

impl Buffer {
    fn take(&self) -> Bytes {
        std::mem::take(&mut *self.0.lock()).into()
    }
}

impl AsyncWrite for Buffer {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0.lock().extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[async_trait]
impl Writer for Buffer {
    async fn tell(&mut self) -> lance::Result<usize> {
        Ok(self.0.lock().len())
    }

    async fn shutdown(&mut self) -> lance::Result<WriteResult> {
        let size = self.0.lock().len();
        Ok(WriteResult { size, e_tag: None })
    }
}
