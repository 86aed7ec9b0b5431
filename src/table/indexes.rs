//! Building, listing and dropping the indexes of one dataset.
//!
//! A build can hold a thread for minutes, so builds take turns on a runtime of their own.

use std::sync::LazyLock;

use lance::Dataset;
use lance::index::{DatasetIndexExt, IndexDescription};
use lance_index::IndexType;
use lance_namespace::models::IndexContent;
use serde_json::{Map, Value};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use super::commit::Commit;
use super::index_params::resolve;
use super::schema::require_column;
use crate::error::{Error, Result};

const BUILDS_AT_ONCE: usize = 2;
const BUILDS_WAITING: usize = 64;

static RUNNING: Semaphore = Semaphore::const_new(BUILDS_AT_ONCE);
static ADMITTED: Semaphore = Semaphore::const_new(BUILDS_AT_ONCE + BUILDS_WAITING);
static BUILDER: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(BUILDS_AT_ONCE)
        .thread_name("index-build")
        .thread_stack_size(super::THREAD_STACK_BYTES)
        .enable_all()
        .build()
});

#[derive(Debug)]
pub struct NewIndex {
    pub column: String,
    pub kind: IndexType,
    /// `<column>_idx` if none is given.
    pub name: Option<String>,
    pub replace: bool,
    pub settings: Map<String, Value>,
}

impl NewIndex {
    /// Returns when the index is committed. A build that was admitted goes on if the caller leaves.
    pub async fn build(self, mut dataset: Dataset) -> Result<Commit> {
        let field = require_column(dataset.schema(), &self.column)?.id;
        let column = dataset.schema().field_path(field)?;
        let params = resolve(self.kind, self.settings, &dataset, &column)?;
        let name = self.name.unwrap_or_else(|| format!("{column}_idx"));
        if name.starts_with("__") {
            return Err(Error::invalid(
                "index names that start with `__` are Lance's own; give another name",
            ));
        }
        if !self.replace && !dataset.load_indices_by_name(&name).await?.is_empty() {
            return Err(Error::IndexExists(name));
        }
        let admitted = ADMITTED.try_acquire().map_err(|_| {
            Error::Throttled(format!(
                "{BUILDS_WAITING} index builds are waiting already; try again later"
            ))
        })?;
        let build = async move {
            let _permits = (admitted, RUNNING.acquire().await);
            let columns = [column.as_str()];
            let built = dataset.create_index(
                &columns,
                self.kind,
                Some(name),
                params.as_ref(),
                self.replace,
            );
            built.await.map_err(Error::blame_request)?;
            Ok(Commit::of(&dataset).await)
        };
        BUILDER.as_ref().map_err(Error::internal)?.spawn(build).await?
    }
}

/// The indexes that users made, without those that Lance keeps for itself.
pub async fn list_indexes(dataset: &Dataset) -> Result<Vec<IndexContent>> {
    let rows = dataset.count_rows(None).await? as u64;
    let indexes = dataset.describe_indices(None).await?;
    let own =
        indexes.iter().filter(|index| !index.segments().iter().any(lance_index::is_system_index));
    own.map(|index| describe(dataset, index.as_ref(), rows)).collect()
}

fn describe(dataset: &Dataset, index: &dyn IndexDescription, rows: u64) -> Result<IndexContent> {
    let (segments, indexed) = (index.segments(), index.rows_indexed());
    let columns = index.field_ids().iter().map(|id| dataset.schema().field_path(id.cast_signed()));
    Ok(IndexContent {
        index_name: index.name().into(),
        index_uuid: segments.first().map(|segment| segment.uuid.to_string()).unwrap_or_default(),
        columns: columns.collect::<lance::Result<_>>()?,
        status: "SUCCEEDED".into(),
        index_type: Some(index.index_type().into()),
        type_url: Some(index.type_url().into()),
        num_indexed_rows: Some(indexed.cast_signed()),
        num_unindexed_rows: Some(rows.saturating_sub(indexed).cast_signed()),
        size_bytes: index.total_size_bytes().map(u64::cast_signed),
        num_segments: segments.len().try_into().ok(),
        created_at: segments
            .iter()
            .filter_map(|segment| segment.created_at)
            .min()
            .map(|time| time.to_rfc3339()),
        index_version: segments.first().map(|segment| segment.index_version),
        index_details: index.details().ok(),
    })
}

/// The distance that a vector index was built for.
pub fn metric_of(index: &IndexContent) -> Option<String> {
    let details: Value = serde_json::from_str(index.index_details.as_ref()?).ok()?;
    Some(details.get("metric_type")?.as_str()?.to_ascii_lowercase())
}

pub async fn drop_index(mut dataset: Dataset, name: &str) -> Result<Commit> {
    if !list_indexes(&dataset).await?.iter().any(|index| index.index_name == name) {
        return Err(Error::IndexNotFound(name.into()));
    }
    dataset.drop_index(name).await?;
    Ok(Commit::of(&dataset).await)
}
