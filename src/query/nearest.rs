//! Vector search in one input of a query over many datasets.
//!
//! Most partitions are too small for an index, and planning a Lance scan would cost more than
//! searching them. So their vectors are cached in memory, by data file, and searched by brute
//! force.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, AsArray, FixedSizeListArray, Float32Array};
use arrow::compute::concat;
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
use moka::future::Cache;

use super::datasets::{DatasetSet, Hit};
use super::fetch::DISTANCE;
use super::scan::{Nearest, Projection, Query};
use crate::dataset::{
    MaskedDataset, column, distance_type, list_indexes, metric_of, require_column, u64_column,
};
use crate::error::{Error, Result};
use crate::sql::Filter;

const MAX_CACHE_BYTES: u64 = 512 << 20;
/// A dataset whose vectors have more floats than this is searched by Lance, which streams them.
const MAX_CACHED_FLOATS: usize = 16 << 20;
/// A fragment with more floats than this is searched on a blocking thread.
const MAX_INLINE_FLOATS: usize = 1 << 20;

/// Keyed by dataset URI, data file name and field id. Data files never change, so no entry goes
/// stale.
static VECTOR_CACHE: LazyLock<Cache<(String, String, i32), FixedSizeListArray>> =
    LazyLock::new(|| {
        let bytes = |_: &_, vectors: &FixedSizeListArray| {
            u32::try_from(vectors.get_array_memory_size() + 512).unwrap_or(u32::MAX)
        };
        Cache::builder().max_capacity(MAX_CACHE_BYTES).weigher(bytes).build()
    });

pub struct VectorSearch {
    /// The query for an input that Lance searches.
    query: Query,
    nearest: Nearest,
    field: Field,
    metric: DistanceType,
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
        let metric = match nearest.distance_type {
            Some(given) => given,
            None => default_metric(datasets, template, field).await?,
        };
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
            Self { query, nearest, field: field.clone(), metric, k }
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
            && self.can_search_cache(&input.dataset).await?
        {
            return self.search_cache(position, &input.dataset, vector, allowed).await;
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
    async fn can_search_cache(&self, dataset: &Dataset) -> Result<bool> {
        let DataType::FixedSizeList(item, width) = self.field.data_type() else {
            return Ok(false);
        };
        let rows: Option<usize> = dataset.iter_fragments().map(|it| it.physical_rows).sum();
        let is_small =
            rows.is_some_and(|rows| rows * width.unsigned_abs() as usize <= MAX_CACHED_FLOATS);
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
        dataset: &Dataset,
        vector: &[f32],
        allowed: Option<RowAddrTreeMap>,
    ) -> Result<Vec<Hit>> {
        let allowed = allowed.map_or_else(RowAddrMask::all_rows, RowAddrMask::from_allowed);
        let (lower, upper) = self.nearest.bounds;
        let in_range = |it: f32| {
            !it.is_nan()
                && lower.is_none_or(|lower| it >= lower)
                && upper.is_none_or(|upper| it < upper)
        };
        let mut hits = Vec::new();
        for fragment in dataset.get_fragments() {
            let Some(vectors) = self.vectors_of(&fragment).await? else { continue };
            let key = Float32Array::from(vector.to_vec());
            let distances_to = self.metric.arrow_batch_func();
            let distances = if vectors.values().len() <= MAX_INLINE_FLOATS {
                distances_to(&key, &vectors)
            } else {
                tokio::task::spawn_blocking(move || distances_to(&key, &vectors)).await?
            };
            let distances = distances.map_err(Error::invalid)?;
            let deleted = fragment.get_deletion_vector().await?;
            let first_address = (fragment.id() as u64) << 32;
            hits.extend((0..).zip(distances.iter()).filter_map(|(offset, distance): (u32, _)| {
                let id = first_address | u64::from(offset);
                let distance = distance.filter(|it| in_range(*it))?;
                let is_live = deleted.as_ref().is_none_or(|deleted| !deleted.contains(offset));
                (is_live && allowed.selected(id)).then_some((position, id, distance))
            }));
            if hits.len() > self.k {
                hits.select_nth_unstable_by(self.k, |a, b| a.2.total_cmp(&b.2).then(a.1.cmp(&b.1)));
                hits.truncate(self.k);
            }
        }
        Ok(hits)
    }

    /// The fragment's vectors, including those of deleted rows, so that an index is a row's offset.
    /// `None` if no data file has the column.
    async fn vectors_of(&self, fragment: &FileFragment) -> Result<Option<FixedSizeListArray>> {
        let has_column =
            |file: &&lance_table::format::DataFile| file.fields.contains(&self.field.id);
        let Some(file) = fragment.metadata().files.iter().find(has_column) else {
            return Ok(None);
        };
        let load = async {
            let mut scan = fragment.scan();
            scan.with_row_id().include_deleted_rows();
            let name = &self.field.name;
            scan.project_with_transform(&[(name, Filter::column(name).as_str())])?;
            let batches: Vec<_> = scan.try_into_stream().await?.try_collect().await?;
            let pieces = batches.iter().map(|batch| Ok(column(batch, name)?.as_ref()));
            let vectors = concat(&pieces.collect::<Result<Vec<_>>>()?)?;
            vectors.as_fixed_size_list_opt().cloned().ok_or_else(|| Error::internal("no vectors"))
        };
        let key = (fragment.dataset().uri().to_owned(), file.path.clone(), self.field.id);
        VECTOR_CACHE.try_get_with(key, Box::pin(load)).await.map(Some).map_err(Arc::unwrap_or_clone)
    }
}

async fn has_index(dataset: &Dataset, field: &Field) -> Result<bool> {
    if dataset.manifest().index_section.is_none() {
        return Ok(false);
    }
    Ok(dataset.load_indices().await?.iter().any(|index| index.fields.first() == Some(&field.id)))
}

/// The metric of the column's index, if any. Inputs without the index must use it too, or their
/// distances could not be merged.
async fn default_metric(
    datasets: &DatasetSet,
    template: &Dataset,
    field: &Field,
) -> Result<DistanceType> {
    let path = template.schema().field_path(field.id)?;
    let fallback = default_distance_type_for(&get_vector_type(template.schema(), &path)?.1);
    if let Some(index) = datasets.indexes.iter().find(|index| index.column == path) {
        let named = index.settings.get("distance_type").and_then(|name| name.as_str());
        return named.map_or(Ok(fallback), distance_type);
    }
    for input in datasets.members.iter() {
        if has_index(&input.dataset, field).await? {
            let indexes = input.guard(list_indexes(&input.dataset)).await?;
            let named =
                indexes.iter().filter(|index| index.columns.contains(&path)).find_map(metric_of);
            return named.as_deref().map_or(Ok(fallback), distance_type);
        }
    }
    Ok(fallback)
}
