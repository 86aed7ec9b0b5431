//! [`CachedRows`]: the rows of a small [`MaskedDataset`] in memory, to be read with no plan.
//!
//! It hides and overwrites what [`MaskedDataset::scan_rows`] does, and likewise shows a caller's
//! filter only the rows that have passed the mask.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, BooleanBufferBuilder, RecordBatch, UInt64Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{filter_record_batch, take};
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use futures::stream::{self, BoxStream, StreamExt};
use lance_core::{ROW_ADDR, ROW_ID};
use lance_datafusion::planner::Planner;
use lance_table::format::Fragment;
use roaring::RoaringTreemap;

use super::cached_files::CachedFiles;
use super::constants::Constants;
use super::deletions::deleted_rows;
use super::masked::{MaskedDataset, verdicts};
use super::repack::repack;
use super::rows::with_column;
use crate::cache::CacheKey;
use crate::error::{Error, Result};
use crate::runtime::{compute, try_map_concurrently};

#[derive(Clone)]
pub struct CachedRows {
    schema: SchemaRef,
    constants: Constants,
    /// In the order of their rows' ids.
    pub chunks: Vec<Chunk>,
    /// About what they take in memory.
    pub bytes: usize,
}

/// Stored rows of one fragment that follow each other.
#[derive(Clone)]
pub struct Chunk {
    /// Not all of these may be shown, and their key columns may be wrong.
    pub stored: Arc<RecordBatch>,
    pub first_id: u64,
    /// The rows that are not deleted, and that pass the mask and the filters so far.
    pub selected: BooleanBuffer,
    fragment_key: Arc<CacheKey>,
}

impl Chunk {
    /// The offset and the id of each selected row.
    pub fn selected_rows(&self) -> impl Iterator<Item = (usize, u64)> {
        self.selected.set_indices().map(|offset| (offset, self.first_id + offset as u64))
    }

    /// The key of something that is worked out from the stored rows alone.
    pub fn key_of(&self, kind: &'static str, name: &str) -> CacheKey {
        let CacheKey { dataset, name: files, .. } = self.fragment_key.as_ref();
        let start = self.first_id & u64::from(u32::MAX);
        let name = format!("{files} {start} {} {name}", self.stored.num_rows());
        CacheKey { kind, dataset: dataset.clone(), name }
    }
}

impl CachedRows {
    /// The rows of each input, unless they are too many together or one cannot be cached.
    pub async fn load(inputs: &[MaskedDataset]) -> Result<Option<Vec<Self>>> {
        let mut total = 0;
        let fit = |input: &MaskedDataset| {
            let files = CachedFiles::of(&input.cache, &input.dataset)?;
            let bytes = files.estimate()?;
            total = bytes.saturating_add(total);
            (total < input.cache.max_read_bytes()).then_some((files, bytes))
        };
        let Some(fitting) = inputs.iter().map(fit).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let loads: Vec<_> = inputs.iter().zip(fitting).collect();
        let loaded = try_map_concurrently(loads, Self::load_guarded).await?;
        Ok(loaded.into_iter().collect())
    }

    /// The rows of `input`, if no data file has to be read for them.
    pub async fn resident(input: &MaskedDataset) -> Result<Option<Self>> {
        let files = CachedFiles::of(&input.cache, &input.dataset).filter(CachedFiles::are_resident);
        match files.and_then(|files| Some((files.estimate()?, files))) {
            Some((bytes, files)) => Self::load_one(input, &files, bytes).await,
            None => Ok(None),
        }
    }

    async fn load_guarded(
        (input, (files, bytes)): (&MaskedDataset, (CachedFiles, usize)),
    ) -> Result<Option<Self>> {
        input.guard(Self::load_one(input, &files, bytes)).await
    }

    async fn load_one(
        input: &MaskedDataset,
        files: &CachedFiles,
        bytes: usize,
    ) -> Result<Option<Self>> {
        let fragments = input.dataset.fragments();
        let read = |position: usize| async move {
            let fragment = fragments.get(position).ok_or_else(|| Error::internal("no fragment"))?;
            chunks_of(input, files, fragment).await
        };
        let chunks = try_map_concurrently(0..fragments.len(), read).await?;
        let Some(chunks) = chunks.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let chunks = chunks.concat();
        let schema = files.schema.clone();
        let all = Self { schema, constants: input.constants.clone(), chunks, bytes };
        match &input.mask {
            Some(mask) => all.narrow(&all.positions(mask.columns())?, |rows| mask.evaluate(rows)),
            None => Ok(all),
        }
        .map(Some)
    }

    /// Where these columns are in a chunk.
    pub fn positions<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Vec<usize>> {
        Ok(names.into_iter().map(|name| self.schema.index_of(name)).collect::<Result<_, _>>()?)
    }

    /// The rows among these that pass a filter, which has been bound.
    pub fn filter(&self, filter: &Expr) -> Result<Self> {
        let columns = self.positions(filter.column_refs().iter().map(|it| it.name.as_str()))?;
        let planner = Planner::new(Arc::new(self.schema.project(&columns)?));
        let test = planner.create_physical_expr(filter)?;
        self.narrow(&columns, |rows| verdicts(&test, rows))
    }

    fn narrow(
        &self,
        columns: &[usize],
        test: impl Fn(&RecordBatch) -> Result<BooleanArray>,
    ) -> Result<Self> {
        let narrow = |chunk: &Chunk| {
            let verdicts = test(&self.selected_columns(chunk, columns)?)?;
            let mut selected = BooleanBufferBuilder::new(chunk.selected.len());
            selected.append_n(chunk.selected.len(), false);
            for (offset, verdict) in chunk.selected.set_indices().zip(&verdicts) {
                selected.set_bit(offset, verdict == Some(true));
            }
            Ok(Chunk { selected: selected.finish(), ..chunk.clone() })
        };
        let chunks = compute(self.bytes, || self.occupied().map(narrow).collect::<Result<_>>())?;
        Ok(Self { chunks, schema: self.schema.clone(), constants: self.constants.clone(), ..*self })
    }

    /// The rows among these that have one of the ids.
    #[must_use]
    pub fn among(mut self, ids: &RoaringTreemap) -> Self {
        for chunk in &mut self.chunks {
            let is_named = |offset: usize| ids.contains(chunk.first_id + offset as u64);
            chunk.selected =
                &chunk.selected & &BooleanBuffer::collect_bool(chunk.selected.len(), is_named);
        }
        self
    }

    /// What [`MaskedDataset::scan_rows`] gives for the selected rows.
    pub fn scan(
        &self,
        filter: Option<&Expr>,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let fields = self.schema.fields().iter().enumerate();
        let columns: Vec<_> =
            fields.filter_map(|(position, it)| wanted(it.name()).then_some(position)).collect();
        let rows = filter.map_or_else(|| Ok(self.clone()), |filter| self.filter(filter))?;
        let chunks: Vec<_> = rows.occupied().cloned().collect();
        let read = move |chunk: Chunk| {
            let ids = UInt64Array::from_iter_values(chunk.selected_rows().map(|(_, id)| id));
            let ids: ArrayRef = Arc::new(ids);
            let batch = with_column(rows.selected_columns(&chunk, &columns)?, ROW_ID, ids.clone())?;
            with_column(batch, ROW_ADDR, ids)
        };
        Ok(stream::iter(chunks).map(read).boxed())
    }

    fn occupied(&self) -> impl Iterator<Item = &Chunk> {
        self.chunks.iter().filter(|chunk| chunk.selected.count_set_bits() > 0)
    }

    /// Some columns of a chunk's selected rows.
    pub fn selected_columns(&self, chunk: &Chunk, columns: &[usize]) -> Result<RecordBatch> {
        let selected = BooleanArray::from(chunk.selected.clone());
        let rows = filter_record_batch(&chunk.stored.project(columns)?, &selected)?;
        self.constants.overwrite(repack(&rows)?)
    }

    /// The position of the chunk that has the row with this id, if any has.
    pub fn chunk_of(&self, id: u64) -> usize {
        self.chunks.partition_point(|chunk| chunk.first_id <= id).saturating_sub(1)
    }

    /// Some columns of selected rows that lie in one chunk.
    pub fn take(&self, ids: &[u64], columns: &[usize]) -> Result<RecordBatch> {
        let unselected = || Error::internal("a hit that is not selected");
        let chunk = ids.first().and_then(|id| self.chunks.get(self.chunk_of(*id)));
        let chunk = chunk.ok_or_else(unselected)?;
        let offset = |id: &u64| {
            let offset = id.checked_sub(chunk.first_id)?;
            let index = usize::try_from(offset).ok().filter(|it| *it < chunk.selected.len())?;
            chunk.selected.value(index).then_some(offset)
        };
        let offsets = ids.iter().map(offset).collect::<Option<Vec<_>>>().ok_or_else(unselected)?;
        let offsets = UInt64Array::from(offsets);
        let values = |column: ArrayRef| {
            // Most columns of a record hold nothing, and any of their rows are as good as others.
            let is_blank = column.null_count() == column.len() && offsets.len() <= column.len();
            if is_blank {
                Ok(column.slice(0, offsets.len()))
            } else {
                take(&column, &offsets, None)
            }
        };
        let (schema, columns, _) = chunk.stored.project(columns)?.into_parts();
        let columns = columns.into_iter().map(values).collect::<Result<_, _>>()?;
        let rows = RecordBatch::try_new(schema, columns)?;
        self.constants.overwrite(repack(&rows)?)
    }
}

async fn chunks_of(
    input: &MaskedDataset,
    files: &CachedFiles,
    fragment: &Fragment,
) -> Result<Option<Vec<Chunk>>> {
    let deleted = deleted_rows(&input.cache, &input.dataset, fragment);
    let (rows, deleted) = futures::future::try_join(files.rows(fragment), deleted).await?;
    let fragment_key = Arc::new(files.key(fragment));
    let mut start = 0;
    let chunk = |stored: &RecordBatch| {
        let length = stored.num_rows();
        let selected = match &deleted {
            Some(deleted) => BooleanBuffer::collect_bool(length, |offset| {
                u32::try_from(start + offset).is_ok_and(|offset| !deleted.contains(offset))
            }),
            None => BooleanBuffer::new_set(length),
        };
        let first_id = fragment.id << 32 | start as u64;
        start += length;
        let stored = Arc::new(stored.clone());
        Chunk { stored, first_id, selected, fragment_key: fragment_key.clone() }
    };
    Ok(rows.as_deref().map(|rows| rows.iter().filter(|it| it.num_rows() > 0).map(chunk).collect()))
}
