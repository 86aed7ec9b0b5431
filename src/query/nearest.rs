//! The nearest rows of one dataset among many.
//!
//! Most partitions are too small for an index, and planning a Lance scan would cost more than
//! searching them. So their vectors are kept in memory, by data file, and compared directly.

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
    MaskedDataset, column, distance_type, list_indexes, metric_of, numbers, require_column,
};
use crate::error::{Error, Result};
use crate::sql::Filter;

const CACHE_BYTES: u64 = 512 << 20;
/// A dataset with more numbers than this is left to Lance, which streams.
const MAX_NUMBERS: usize = 16 << 20;
/// Comparing more numbers than this would hold up the runtime.
const NUMBERS_INLINE: usize = 1 << 20;

/// By the dataset's URI, the name of a data file and a field id. Data files never change.
static VECTORS: LazyLock<Cache<(String, String, i32), FixedSizeListArray>> = LazyLock::new(|| {
    let bytes = |_: &_, vectors: &FixedSizeListArray| {
        u32::try_from(vectors.get_array_memory_size() + 512).unwrap_or(u32::MAX)
    };
    Cache::builder().max_capacity(CACHE_BYTES).weigher(bytes).build()
});

pub struct Search {
    /// What Lance is asked, where it searches.
    query: Query,
    nearest: Nearest,
    field: Field,
    metric: DistanceType,
    k: usize,
}

impl Search {
    /// One search, or one for each vector of a batch.
    pub async fn each(
        whole: &DatasetSet,
        model: &Dataset,
        query: &Query,
        k: usize,
    ) -> Result<Vec<Self>> {
        let mut nearest = query.nearest.clone().unwrap_or_default();
        let (name, is_batch) = query.check_nearest(model).await?;
        let field = require_column(model.schema(), &name)?;
        let metric = match nearest.distance_type {
            Some(given) => given,
            None => usual_metric(whole, model, field).await?,
        };
        (nearest.column, nearest.distance_type) = (Some(name), Some(metric));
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

    pub async fn run(
        &self,
        at: usize,
        masked: &MaskedDataset,
        filter: Option<&Expr>,
    ) -> Result<Vec<Hit>> {
        let allowed = masked.allowed(filter).await?;
        if let [vector] = self.nearest.vectors.as_slice()
            && self.is_direct(&masked.dataset).await?
        {
            return self.compare(at, &masked.dataset, vector, allowed).await;
        }
        let mut batches = self.query.run_among(&masked.dataset, allowed).await?.batches;
        let mut hits = Vec::new();
        while let Some(batch) = batches.try_next().await? {
            let distances = column(&batch, DISTANCE)?.as_primitive_opt::<Float32Type>();
            let pairs = numbers(&batch, ROW_ID)?.iter().zip(distances.into_iter().flatten());
            hits.extend(pairs.filter_map(|(id, distance)| Some((at, *id, distance?))));
        }
        Ok(hits)
    }

    async fn is_direct(&self, dataset: &Dataset) -> Result<bool> {
        let DataType::FixedSizeList(item, width) = self.field.data_type() else {
            return Ok(false);
        };
        let rows: Option<usize> = dataset.iter_fragments().map(|it| it.physical_rows).sum();
        let is_small = rows.is_some_and(|rows| rows * width.unsigned_abs() as usize <= MAX_NUMBERS);
        let is_plain = *item.data_type() == DataType::Float32
            && self.field.parent_id < 0
            && !dataset.manifest().uses_stable_row_ids()
            && dataset.iter_fragments().all(|fragment| fragment.overlays.is_empty());
        Ok(is_small
            && is_plain
            && !self.query.fast_search
            && (self.nearest.bypass_index || !has_index(dataset, &self.field).await?))
    }

    async fn compare(
        &self,
        at: usize,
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
            let (key, measure) =
                (Float32Array::from(vector.to_vec()), self.metric.arrow_batch_func());
            let distances = if vectors.values().len() <= NUMBERS_INLINE {
                measure(&key, &vectors)
            } else {
                tokio::task::spawn_blocking(move || measure(&key, &vectors)).await?
            };
            let (distances, deleted) =
                (distances.map_err(Error::invalid)?, fragment.get_deletion_vector().await?);
            let first = (fragment.id() as u64) << 32;
            hits.extend((0..).zip(distances.iter()).filter_map(|(offset, distance): (u32, _)| {
                let (id, distance) =
                    (first | u64::from(offset), distance.filter(|it| in_range(*it))?);
                let is_live = deleted.as_ref().is_none_or(|deleted| !deleted.contains(offset));
                (is_live && allowed.selected(id)).then_some((at, id, distance))
            }));
            if hits.len() > self.k {
                hits.select_nth_unstable_by(self.k, |a, b| a.2.total_cmp(&b.2).then(a.1.cmp(&b.1)));
                hits.truncate(self.k);
            }
        }
        Ok(hits)
    }

    /// The column in every row of a fragment's files, deleted ones too. `None` if it is all null.
    async fn vectors_of(&self, fragment: &FileFragment) -> Result<Option<FixedSizeListArray>> {
        let holds_it = |file: &&lance_table::format::DataFile| file.fields.contains(&self.field.id);
        let Some(file) = fragment.metadata().files.iter().find(holds_it) else {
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
        VECTORS.try_get_with(key, Box::pin(load)).await.map(Some).map_err(Arc::unwrap_or_clone)
    }
}

async fn has_index(dataset: &Dataset, field: &Field) -> Result<bool> {
    if dataset.manifest().index_section.is_none() {
        return Ok(false);
    }
    Ok(dataset.load_indices().await?.iter().any(|index| index.fields.first() == Some(&field.id)))
}

/// The metric of the column's index, so that datasets which have none yet measure alike.
async fn usual_metric(whole: &DatasetSet, model: &Dataset, field: &Field) -> Result<DistanceType> {
    let path = model.schema().field_path(field.id)?;
    let usual = default_distance_type_for(&get_vector_type(model.schema(), &path)?.1);
    if let Some(index) = whole.indexes.iter().find(|index| index.column == path) {
        let named = index.settings.get("distance_type").and_then(|name| name.as_str());
        return named.map_or(Ok(usual), distance_type);
    }
    for masked in whole.members.iter() {
        if has_index(&masked.dataset, field).await? {
            let indexes = list_indexes(&masked.dataset).await?;
            let named =
                indexes.iter().filter(|index| index.columns.contains(&path)).find_map(metric_of);
            return named.as_deref().map_or(Ok(usual), distance_type);
        }
    }
    Ok(usual)
}
