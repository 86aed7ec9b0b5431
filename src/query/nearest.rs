//! Vector search in one input of a query over many datasets.
//!
//! Most partitions are too small for an index, and planning a Lance scan would cost more than
//! searching them. So their vectors are cached in memory, by data file, and searched by brute
//! force.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, UInt64Array};
use arrow::compute::{concat, take};
use arrow::datatypes::{DataType, Float32Type};
use datafusion::logical_expr::Expr;
use futures::TryStreamExt;
use lance::Dataset;
use lance::dataset::fragment::FileFragment;
use lance::dataset::scanner::{RowAddrMask, RowAddrTreeMap};
use lance::index::DatasetIndexExt;
use lance::index::vector::utils::{default_distance_type_for, get_vector_type};
use lance_core::ROW_ID;
use lance_core::datatypes::Field;
use lance_linalg::distance::DistanceType;

use super::datasets::{DatasetSet, Hit, lowest_first};
use super::fetch::DISTANCE;
use super::quantized::QuantizedVectors;
use super::scan::{Nearest, Projection, Query};
use crate::cache::{CacheKey, MemoryCache};
use crate::dataset::{
    CachedRows, Chunk, MaskedDataset, column, distance_type, list_indexes, metric_of,
    require_column, u64_column,
};
use crate::error::{Error, Result};
use crate::runtime::compute;
use crate::sql::Filter;

/// Among fewer rows for each that is wanted, ruling some out costs more than it saves.
const MIN_ROWS_FOR_EACH_HIT: usize = 24;

pub struct VectorSearch {
    /// The query for an input that Lance searches.
    query: Query,
    nearest: Nearest,
    field: Field,
    metric: DistanceType,
    /// The metric, unless neither the query nor an index names one.
    pub named_metric: Option<DistanceType>,
    k: usize,
}

impl VectorSearch {
    /// One search, or one for each vector of a batch.
    pub async fn for_query(
        datasets: &DatasetSet,
        template: &Dataset,
        query: &Query,
        k: usize,
    ) -> Result<Vec<Self>> {
        let mut nearest = query.nearest.clone().unwrap_or_default();
        let (name, is_batch) = query.check_nearest(template).await?;
        let field = require_column(template.schema(), &name)?;
        let path = template.schema().field_path(field.id)?;
        let fallback = default_distance_type_for(&get_vector_type(template.schema(), &path)?.1);
        let named_metric = match nearest.distance_type {
            Some(given) => Some(given),
            None => indexed_metric(datasets, field, &path, fallback).await?,
        };
        let metric = named_metric.unwrap_or(fallback);
        nearest.column = Some(name);
        nearest.distance_type = Some(metric);
        let vectors = std::mem::take(&mut nearest.vectors);
        let size = if is_batch { 1 } else { vectors.len().max(1) };
        let search = |vectors: &[Vec<f32>]| {
            let nearest = Nearest { vectors: vectors.to_vec(), ..nearest.clone() };
            let query = Query {
                projection: Projection::Columns(vec![DISTANCE.into()]),
                nearest: Some(nearest.clone()),
                limit: Some(k as u64),
                prefilter: true,
                with_row_id: true,
                fast_search: query.fast_search,
                ..Query::default()
            };
            Self { query, nearest, field: field.clone(), metric, named_metric, k }
        };
        Ok(vectors.chunks(size).map(search).collect())
    }

    /// The `k` nearest rows of the input at `position` that pass its mask and `filter`.
    pub async fn run(
        &self,
        position: usize,
        input: &MaskedDataset,
        filter: Option<&Expr>,
    ) -> Result<Vec<Hit>> {
        let allowed = input.allowed(filter).await?;
        if let [vector] = self.nearest.vectors.as_slice()
            && self.can_search_cache(input).await?
        {
            return self.search_cache(position, input, vector, allowed).await;
        }
        let mut batches = self.query.run_on_rows(input, allowed).await?.batches;
        let mut hits = Vec::new();
        while let Some(batch) = batches.try_next().await? {
            let distances = column(&batch, DISTANCE)?.as_primitive_opt::<Float32Type>();
            let pairs = u64_column(&batch, ROW_ID)?.iter().zip(distances.into_iter().flatten());
            hits.extend(pairs.filter_map(|(id, distance)| Some((position, *id, distance?))));
        }
        Ok(hits)
    }

    /// Whether the dataset is small, uses no index for this search, and stores the column as
    /// top-level `f32` vectors whose row ids are their addresses.
    async fn can_search_cache(&self, input: &MaskedDataset) -> Result<bool> {
        let dataset = &input.dataset;
        let DataType::FixedSizeList(item, width) = self.field.data_type() else {
            return Ok(false);
        };
        let rows: Option<usize> = dataset.iter_fragments().map(|it| it.physical_rows).sum();
        let row_bytes = width.unsigned_abs() as usize * size_of::<f32>();
        let bytes = rows.and_then(|rows| rows.checked_mul(row_bytes));
        let is_small = bytes.is_some_and(|bytes| bytes < input.cache.max_read_bytes());
        let is_plain = *item.data_type() == DataType::Float32
            && self.field.parent_id < 0
            && !dataset.manifest().uses_stable_row_ids()
            && dataset.iter_fragments().all(|fragment| fragment.overlays.is_empty());
        Ok(is_small
            && is_plain
            && !self.query.fast_search
            && (self.nearest.bypass_index || !has_index(dataset, &self.field).await?))
    }

    async fn search_cache(
        &self,
        position: usize,
        input: &MaskedDataset,
        vector: &[f32],
        allowed: Option<RowAddrTreeMap>,
    ) -> Result<Vec<Hit>> {
        let allowed = allowed.map_or_else(RowAddrMask::all_rows, RowAddrMask::from_allowed);
        let mut best = BruteForce::new(&self.nearest, vector, self.metric, self.k);
        for fragment in input.dataset.get_fragments() {
            let Some(vectors) = self.vectors_of(input, &fragment).await? else { continue };
            let deleted = fragment.get_deletion_vector().await?;
            let first_address = (fragment.id() as u64) << 32;
            let rows = (0..vectors.len()).zip(0..).filter_map(|(index, offset): (_, u32)| {
                let id = first_address | u64::from(offset);
                let is_live = deleted.as_ref().is_none_or(|deleted| !deleted.contains(offset));
                (is_live && allowed.selected(id)).then_some((index, id))
            });
            best.add(position, &vectors, rows)?;
        }
        Ok(best.hits)
    }

    /// The fragment's vectors, including those of deleted rows, so that an index is a row's offset.
    /// `None` if no data file has the column.
    async fn vectors_of(
        &self,
        input: &MaskedDataset,
        fragment: &FileFragment,
    ) -> Result<Option<Arc<FixedSizeListArray>>> {
        let has_column =
            |file: &&lance_table::format::DataFile| file.fields.contains(&self.field.id);
        let Some(file) = fragment.metadata().files.iter().find(has_column) else {
            return Ok(None);
        };
        let load = async || {
            let mut scan = fragment.scan();
            scan.with_row_id().include_deleted_rows();
            let name = &self.field.name;
            scan.project_with_transform(&[(name, Filter::column(name).as_str())])?;
            let batches: Vec<_> = scan.try_into_stream().await?.try_collect().await?;
            let pieces = batches.iter().map(|batch| Ok(column(batch, name)?.as_ref()));
            let vectors = concat(&pieces.collect::<Result<Vec<_>>>()?)?;
            Ok((as_vectors(&vectors)?.clone(), vectors.get_array_memory_size()))
        };
        let name = format!("{} {}", self.field.id, file.path);
        let key = CacheKey { kind: "vectors", dataset: input.dataset.uri().into(), name };
        input.cache.get_or_load(key, load).await.map(Some)
    }
}

/// The `k` nearest of the selected rows, unless the search takes an index or is no plain one.
pub async fn search_cached_rows(
    datasets: &DatasetSet,
    inputs: &[CachedRows],
    nearest: &Nearest,
    k: usize,
) -> Result<Option<Vec<Hit>>> {
    let (Some(name), [vector], Some(metric)) =
        (&nearest.column, nearest.vectors.as_slice(), nearest.distance_type)
    else {
        return Ok(None);
    };
    let fits = |field: &arrow::datatypes::Field| {
        matches!(field.data_type(), DataType::FixedSizeList(item, width)
            if *item.data_type() == DataType::Float32 && usize::try_from(*width) == Ok(vector.len()))
    };
    if !datasets.schema.field_with_name(name).is_ok_and(fits) {
        return Ok(None);
    }
    let mut best = BruteForce::new(nearest, vector, metric, k);
    for (position, (input, rows)) in datasets.members.iter().zip(inputs).enumerate() {
        let field = require_column(input.dataset.schema(), name)?;
        if input.guard(has_index(&input.dataset, field)).await? {
            return Ok(None);
        }
        for chunk in &rows.chunks {
            best.add_chunk(position, chunk, name, &input.cache).await?;
        }
    }
    Ok(Some(best.hits))
}

/// The best hits so far of a search that measures the distance to every vector.
struct BruteForce {
    query: Float32Array,
    metric: DistanceType,
    bounds: (Option<f32>, Option<f32>),
    k: usize,
    /// In no order.
    hits: Vec<Hit>,
}

impl BruteForce {
    fn new(nearest: &Nearest, vector: &[f32], metric: DistanceType, k: usize) -> Self {
        Self { query: vector.to_vec().into(), metric, bounds: nearest.bounds, k, hits: Vec::new() }
    }

    /// Considers the selected rows of a chunk, whose vectors are in the column `name`.
    async fn add_chunk(
        &mut self,
        position: usize,
        chunk: &Chunk,
        name: &str,
        cache: &MemoryCache,
    ) -> Result<()> {
        let vectors = as_vectors(column(&chunk.stored, name)?)?;
        if self.bounds != (None, None) || vectors.len() / MIN_ROWS_FOR_EACH_HIT < self.k {
            return self.add(position, vectors, chunk.selected_rows());
        }
        let quantize = async || {
            let bytes = vectors.values().len() * size_of::<f32>();
            let quantized = compute(bytes, || QuantizedVectors::new(vectors));
            let bytes = quantized.as_ref().map_or(0, QuantizedVectors::bytes);
            Ok((quantized, bytes))
        };
        let quantized = cache.get_or_load(chunk.key_of("codes", name), quantize).await?;
        let Some(quantized) = quantized.as_ref() else {
            return self.add(position, vectors, chunk.selected_rows());
        };
        let rows = chunk.selected_rows().filter(|(index, _)| vectors.is_valid(*index));
        let rows = compute(quantized.bytes(), || {
            quantized.candidates(self.query.values(), self.metric, self.k, rows)
        });
        let indices = UInt64Array::from_iter_values(rows.iter().map(|(index, _)| *index as u64));
        let ids = rows.into_iter().map(|(_, id)| id);
        self.add(position, as_vectors(&take(vectors, &indices, None)?)?, ids.enumerate())
    }

    /// Considers some `rows` of the input at `position`, each an index of `vectors` and a row id.
    fn add(
        &mut self,
        position: usize,
        vectors: &FixedSizeListArray,
        rows: impl Iterator<Item = (usize, u64)>,
    ) -> Result<()> {
        let measure = || self.metric.arrow_batch_func()(&self.query, vectors);
        let bytes = vectors.values().len() * size_of::<f32>();
        let distances = compute(bytes, measure).map_err(Error::invalid)?;
        let (lower, upper) = self.bounds;
        self.hits.extend(rows.filter_map(|(index, id)| {
            let distance = *distances.values().get(index)?;
            let is_in_range = !distance.is_nan()
                && lower.is_none_or(|lower| distance >= lower)
                && upper.is_none_or(|upper| distance < upper);
            (is_in_range && distances.is_valid(index)).then_some((position, id, distance))
        }));
        if self.hits.len() > self.k {
            self.hits.select_nth_unstable_by(self.k, lowest_first);
            self.hits.truncate(self.k);
        }
        Ok(())
    }
}

fn as_vectors(values: &ArrayRef) -> Result<&FixedSizeListArray> {
    values.as_fixed_size_list_opt().ok_or_else(|| Error::internal("no vectors"))
}

async fn has_index(dataset: &Dataset, field: &Field) -> Result<bool> {
    if dataset.manifest().index_section.is_none() {
        return Ok(false);
    }
    Ok(dataset.load_indices().await?.iter().any(|index| index.fields.first() == Some(&field.id)))
}

/// The metric of the column's index, if any. Inputs without the index must use it too, or their
/// distances could not be merged.
async fn indexed_metric(
    datasets: &DatasetSet,
    field: &Field,
    path: &String,
    fallback: DistanceType,
) -> Result<Option<DistanceType>> {
    if let Some(index) = datasets.indexes.iter().find(|index| index.column == *path) {
        let named = index.settings.get("distance_type").and_then(|name| name.as_str());
        return named.map_or(Ok(fallback), distance_type).map(Some);
    }
    for input in datasets.members.iter() {
        if has_index(&input.dataset, field).await? {
            let indexes = input.guard(list_indexes(&input.dataset)).await?;
            let named =
                indexes.iter().filter(|index| index.columns.contains(path)).find_map(metric_of);
            return named.as_deref().map_or(Ok(fallback), distance_type).map(Some);
        }
    }
    Ok(None)
}
