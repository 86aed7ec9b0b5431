//! Answers a simple query from rows that are cached, with no plan to build and no file to read.
//!
//! It gives the rows that `plan` would, in the same order. Any query that it is not sure of is left
//! to the plan, which also words the errors.

use std::sync::Arc;

use arrow::array::{Float32Array, RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::Schema;
use arrow::row::{RowConverter, SortField};
use lance::dataset::scanner::ColumnOrdering;
use lance_core::ROW_ID;

use super::datasets::{DatasetSet, Hit, first_by, highest_first, lowest_first};
use super::fetch::{DISTANCE, SCORE, row_id_salt};
use super::nearest::search_cached_rows;
use super::plan::saturating_usize;
use super::scan::{DEFAULT_NEIGHBOURS, Projection, Query};
use super::text::match_cached_rows;
use crate::dataset::{CachedRows, with_column};
use crate::error::{Error, Result};
use crate::runtime::compute;
use crate::sql::Filter;

/// `inputs` are the rows of the datasets.
pub async fn run_cached(
    datasets: &DatasetSet,
    inputs: &[CachedRows],
    query: &Query,
) -> Result<Option<Vec<RecordBatch>>> {
    let is_simple = query.offset == 0 && !query.fast_search && query.prefilter;
    let Some(names) = plain_columns(datasets, &query.projection).filter(|_| is_simple) else {
        return Ok(None);
    };
    let filtered: Vec<_>;
    let mut passing = inputs;
    if let Some(filter) = &query.filter {
        let filter = filter.bind(&datasets.schema)?;
        filtered = inputs.iter().map(|rows| rows.filter(&filter)).collect::<Result<_>>()?;
        passing = &filtered;
    }
    let limit = query.limit.or(query.nearest.as_ref().map(|_| DEFAULT_NEIGHBOURS));
    let limit = limit.map_or(usize::MAX, saturating_usize);
    let (hits, rank) = match (&query.nearest, &query.text, query.order.as_slice()) {
        (Some(nearest), None, []) => {
            let hits = search_cached_rows(datasets, passing, nearest, limit).await?;
            (hits.map(|hits| first_by(hits, limit, lowest_first)), Some(DISTANCE))
        }
        (None, Some(text), []) => {
            let hits = match_cached_rows(datasets, inputs, passing, text).await?;
            (hits.map(|hits| first_by(hits, limit, highest_first)), Some(SCORE))
        }
        (None, None, order) => {
            let bytes = passing.iter().map(|rows| rows.bytes).sum();
            (compute(bytes, || sort(&datasets.schema, passing, order, limit))?, None)
        }
        _ => return Ok(None),
    };
    let Some(hits) = hits else {
        return Ok(None);
    };

    let chunk_of = |hit: &Hit| (hit.0, passing.get(hit.0).map(|rows| rows.chunk_of(hit.1)));
    let columns = passing.iter().map(|rows| rows.positions(names.iter().copied()));
    let columns = columns.collect::<Result<Vec<_>>>()?;
    let fetch = |run: &[Hit]| {
        let input =
            |&(at, ..): &Hit| Some((datasets.members.get(at)?, passing.get(at)?, columns.get(at)?));
        let input = run.first().and_then(input);
        let (input, rows, columns) = input.ok_or_else(|| Error::internal("a hit in no dataset"))?;
        let ids: Vec<_> = run.iter().map(|hit| hit.1).collect();
        let mut batch = rows.take(&ids, columns)?;
        if let Some(name) = rank {
            let ranks = Float32Array::from_iter_values(run.iter().map(|hit| hit.2));
            batch = with_column(batch, name, Arc::new(ranks))?;
        }
        if query.with_row_id {
            let salt = row_id_salt(input);
            let ids = UInt64Array::from_iter_values(ids.iter().map(|id| id ^ salt));
            batch = with_column(batch, ROW_ID, Arc::new(ids))?;
        }
        Ok(batch)
    };
    hits.chunk_by(|a, b| chunk_of(a) == chunk_of(b)).map(fetch).collect::<Result<_>>().map(Some)
}

/// The names of a projection that only picks top-level columns.
fn plain_columns<'a>(datasets: &'a DatasetSet, projection: &'a Projection) -> Option<Vec<&'a str>> {
    match projection {
        Projection::All => {
            Some(datasets.schema.fields().iter().map(|field| field.name().as_str()).collect())
        }
        Projection::Aliases(aliases) => {
            let plain = |(name, sql): &'a (String, Filter)| {
                let is_column = Filter::column(name).as_str() == sql.as_str();
                (is_column && datasets.schema.index_of(name).is_ok()).then_some(name.as_str())
            };
            aliases.iter().map(plain).collect()
        }
        Projection::Columns(_) => None,
    }
}

/// The first `limit` rows in `order`, unless that is by anything but top-level columns.
fn sort(
    schema: &Schema,
    inputs: &[CachedRows],
    order: &[ColumnOrdering],
    limit: usize,
) -> Result<Option<Vec<Hit>>> {
    let field = |it: &ColumnOrdering| {
        let options = SortOptions { descending: !it.ascending, nulls_first: it.nulls_first };
        let data_type = schema.field_with_name(&it.column_name).ok()?.data_type();
        (!data_type.is_nested()).then(|| SortField::new_with_options(data_type.clone(), options))
    };
    let Some(fields) = order.iter().map(field).collect() else {
        return Ok(None);
    };
    let converter = RowConverter::new(fields)?;
    let mut keys = converter.empty_rows(0, 0);
    let mut hits = Vec::new();
    for (position, rows) in inputs.iter().enumerate() {
        let columns = rows.positions(order.iter().map(|it| it.column_name.as_str()))?;
        for chunk in &rows.chunks {
            converter.append(&mut keys, rows.selected_columns(chunk, &columns)?.columns())?;
            hits.extend(chunk.selected_rows().map(|(_, id)| (position, id)));
        }
    }
    // With no column to order by there are no keys.
    let keys = keys.iter().map(Some).chain(std::iter::repeat(None));
    let sorted = first_by(keys.zip(hits).collect(), limit, Ord::cmp);
    Ok(Some(sorted.into_iter().map(|(_, (position, id))| (position, id, 0.0)).collect()))
}
