//! The decoded rows of fragments, cached by the names of their data files.
//!
//! An entry has every stored row, the deleted ones too, so it serves each version that has the same
//! files and schema. A read fetches each file whole, and a small write leaves its own rows here.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::fragment::FileFragment;
use lance_arrow::deepcopy::deep_copy_batch;
use lance_arrow::json::has_json_fields;
use lance_file::version::ConcreteFileVersion;
use lance_table::format::{DataFile, Fragment};
use object_store::ObjectStoreExt;
use object_store::chunked::ChunkedStore;
use object_store::memory::InMemory;
use parking_lot::Mutex;

use super::lance_compat::{found, may_pass_decoded};
use super::masked::BATCH_BYTES;
use super::rows::{Rows, stored_columns};
use super::size::fixed_row_size;
use crate::cache::{CacheKey, MemoryCache};
use crate::disk_cache::DiskCache;
use crate::error::{Error, Result};

/// A larger write is read back when its rows are wanted.
const MAX_WRITTEN_BYTES: usize = 1 << 20;
/// What a fragment takes in memory however few rows it has, for each of its columns.
const COLUMN_BYTES: usize = 512;
/// A fragment whose rows take this many times their estimate is given up.
const MAX_GROWTH: usize = 4;

/// The rows of a fragment in order, or `None` if they have turned out not to be cacheable.
pub type FragmentRows = Option<Vec<RecordBatch>>;

/// The cache, as one version of a dataset uses it.
pub struct CachedFiles {
    cache: MemoryCache,
    dataset: Arc<Dataset>,
    /// Without its metadata, which a direct writer can make large.
    pub schema: SchemaRef,
    /// Tells apart the schemas under which one file is read, as before and after a rename.
    schema_hash: u64,
    /// Each entry keeps a copy of the schema.
    schema_bytes: usize,
}

impl CachedFiles {
    /// `None` unless rows read back as they were written, and a row's id is its address.
    pub fn of(cache: &MemoryCache, dataset: &Arc<Dataset>) -> Option<Self> {
        use ConcreteFileVersion::{V1, V2_0};
        let manifest = dataset.manifest();
        let schema = Arc::new(Schema::new(Schema::from(dataset.schema()).fields));
        let ids = || dataset.iter_fragments().map(|fragment| fragment.id);
        let is_plain = !matches!(manifest.data_storage_format.version, V1 | V2_0)
            && !manifest.uses_stable_row_ids()
            && ids().is_sorted_by(|a, b| a < b)
            && ids().all(|id| u32::try_from(id).is_ok())
            && !dataset.schema().fields_pre_order().any(lance_core::datatypes::Field::is_blob)
            && !schema.fields().iter().any(|field| has_json_fields(field));
        let mut hasher = DefaultHasher::new();
        schema.fields().hash(&mut hasher);
        dataset.schema().fields_pre_order().for_each(|field| field.id.hash(&mut hasher));
        let schema_hash = hasher.finish();
        is_plain.then(|| Self {
            cache: cache.clone(),
            dataset: dataset.clone(),
            schema_bytes: schema.fields().size(),
            schema,
            schema_hash,
        })
    }

    /// About what the rows of all fragments take in memory. `None` if one cannot be cached.
    pub fn estimate(&self) -> Option<usize> {
        let mut estimates = self.dataset.iter_fragments().map(|it| self.estimate_of(it));
        estimates.try_fold(0, |total: usize, bytes| total.checked_add(bytes?))
    }

    pub fn are_resident(&self) -> bool {
        self.dataset.iter_fragments().all(|fragment| self.cache.contains(self.key(fragment)))
    }

    fn estimate_of(&self, fragment: &Fragment) -> Option<usize> {
        let size = |file: &DataFile| {
            let size = file.file_size_bytes.get().filter(|_| file.base_id.is_none())?;
            usize::try_from(size.get()).ok()
        };
        let stored = fragment.files.iter().try_fold(0, |sum: usize, it| sum.checked_add(size(it)?));
        let rows = fragment.physical_rows.filter(|_| fragment.overlays.is_empty())?;
        let decoded = rows.checked_mul(fixed_row_size(&self.schema))?;
        stored?
            .max(decoded)
            .checked_add(self.schema_bytes + self.schema.fields().len() * COLUMN_BYTES)
    }

    pub fn key(&self, fragment: &Fragment) -> CacheKey {
        let mut hasher = DefaultHasher::new();
        (self.schema_hash, fragment.physical_rows).hash(&mut hasher);
        for file in &fragment.files {
            (&file.fields, &file.column_indices).hash(&mut hasher);
        }
        let paths: Vec<_> = fragment.files.iter().map(|file| &file.path).collect();
        let name = format!("{paths:?} {:x}", hasher.finish());
        CacheKey { kind: "rows", dataset: self.dataset.uri().into(), name }
    }

    pub async fn rows(&self, fragment: &Fragment) -> Result<Arc<FragmentRows>> {
        let key = self.key(fragment);
        let load = async || {
            let rows = match self.load(fragment, &self.key(fragment)).await {
                // Lance's scanner has ways to read these, or to tell what is wrong with them.
                Err(error) if may_pass_decoded(&error) => None,
                rows => rows?,
            };
            let bytes = rows.as_deref().map_or(0, |rows| memory_size(rows) + self.schema_bytes);
            Ok((rows, bytes))
        };
        if let Some((disk, path)) = self.on_disk(&key) {
            disk.touch(path).await;
        }
        self.cache.get_or_load(key, load).await
    }

    fn on_disk(&self, key: &CacheKey) -> Option<(&DiskCache, PathBuf)> {
        self.cache.disk().map(|disk| (disk, disk.path_of(&[&key.dataset, &key.name])))
    }

    async fn load(&self, fragment: &Fragment, key: &CacheKey) -> Result<FragmentRows> {
        if let Some((disk, path)) = self.on_disk(key)
            && let Some(rows) = disk.get(path).await
        {
            return rows.iter().map(|batch| self.own_copy(batch).map(Some)).collect();
        }
        let rows = self.decode(fragment).await?;
        if let Some(rows) = &rows {
            self.save(key, rows).await;
        }
        Ok(rows)
    }

    async fn save(&self, key: &CacheKey, rows: &[RecordBatch]) {
        if let Some((disk, path)) = self.on_disk(key) {
            disk.put(path, self.schema.clone(), rows.to_vec()).await;
        }
    }

    async fn decode(&self, fragment: &Fragment) -> Result<FragmentRows> {
        let max_bytes = self.estimate_of(fragment).unwrap_or(0).saturating_mul(MAX_GROWTH);
        let stored = Fragment { deletion_file: None, ..fragment.clone() };
        let mut scan = FileFragment::new(Arc::new(self.fetch(fragment).await?), stored).scan();
        let mut batches = scan.batch_size_bytes(BATCH_BYTES).try_into_stream().await?;
        let mut rows = Vec::new();
        while let Some(batch) = batches.try_next().await? {
            rows.push(self.own_copy(&batch)?);
            if memory_size(&rows) > max_bytes {
                return Ok(None);
            }
        }
        Ok(has_all_rows(fragment, &rows).then_some(rows))
    }

    /// The dataset, on a store in memory that has the fragment's files. On a bucket that takes one
    /// request for each file, where Lance would make some for each column.
    async fn fetch(&self, fragment: &Fragment) -> Result<Dataset> {
        let mut store = self.dataset.object_store(None).await?.as_ref().clone();
        let memory = InMemory::new();
        for file in &fragment.files {
            let path = self.dataset.data_dir().join(file.path.as_str());
            let size = file.file_size_bytes.get().map_or(0, Into::into);
            let bytes = found(store.inner.get_range(&path, 0..size).await.map_err(Into::into))?;
            memory.put(&path, bytes.ok_or(Error::MissingFile)?.into()).await?;
        }
        // This copies what it serves. Lance caches pieces, each of which would keep the file alive.
        store.inner = Arc::new(ChunkedStore::new(Arc::new(memory), self.cache.max_read_bytes()));
        Ok(self.dataset.with_object_store(Arc::new(store), None))
    }

    /// A batch that shares no buffer, so that it takes the memory which it is counted for.
    fn own_copy(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        Ok(deep_copy_batch(&stored_columns(batch, &self.schema)?)?)
    }
}

fn memory_size(rows: &[RecordBatch]) -> usize {
    rows.iter().map(RecordBatch::get_array_memory_size).sum()
}

fn has_all_rows(fragment: &Fragment, rows: &[RecordBatch]) -> bool {
    fragment.physical_rows == Some(rows.iter().map(RecordBatch::num_rows).sum())
}

/// Keeps the rows that are on their way into a file, for the cache.
pub struct WrittenRows {
    files: CachedFiles,
    rows: Arc<Mutex<FragmentRows>>,
}

impl WrittenRows {
    /// Taps `rows`, which are to be appended to `base`, if that is being read from the cache.
    pub fn tap(cache: &MemoryCache, base: &Arc<Dataset>, rows: Rows) -> (Rows, Option<Self>) {
        let is_read = |files: &CachedFiles| {
            files.schema.fields() == rows.schema.fields()
                && base.iter_fragments().next().is_some_and(|it| cache.contains(files.key(it)))
        };
        let Some(files) = CachedFiles::of(cache, base).filter(is_read) else {
            return (rows, None);
        };
        let written = Self { files, rows: Arc::new(Mutex::new(Some(Vec::new()))) };
        let kept = written.rows.clone();
        let batches = rows.batches.inspect_ok(move |batch| {
            let mut kept = kept.lock();
            kept.iter_mut().for_each(|rows| rows.push(batch.clone()));
            kept.take_if(|rows| memory_size(rows) > MAX_WRITTEN_BYTES);
        });
        (Rows { schema: rows.schema, batches: batches.boxed() }, Some(written))
    }

    /// Caches the rows as those of the fragment that they have become.
    pub async fn cache_as(self, fragments: &[Fragment]) -> Result<()> {
        let rows = self.rows.lock().take();
        if let ([fragment], Some(rows)) = (fragments, rows)
            && has_all_rows(fragment, &rows)
        {
            let rows = rows.iter().map(|it| self.files.own_copy(it)).collect::<Result<Vec<_>>>()?;
            let bytes = memory_size(&rows) + self.files.schema_bytes;
            let key = self.files.key(fragment);
            self.files.save(&key, &rows).await;
            self.files.cache.put::<FragmentRows>(key, Some(rows), bytes).await;
        }
        Ok(())
    }
}
