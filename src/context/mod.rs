//! Agent records in a partitioned namespace: add, search, retrieve and forget, as JSON.
//!
//! This is a thin layer on virtual tables. It keeps no data of its own.

mod delete;
mod embed;
mod filters;
mod group_commit;
mod json;
mod lifecycle;
mod reads;
mod writes;

use std::sync::Arc;

use arrow::datatypes::DataType;

use crate::catalog::Target;
use crate::error::{Error, Result};
use crate::limits::Limits;
use crate::partition::Layout;

pub use delete::{Forget, remove_expired};
pub use embed::EmbeddingOptions;
pub use reads::{Get, Hit, List, Listed, Ranked, Retrieve, Search};

/// An object whose keys are the schema's column names.
pub type Record = serde_json::Map<String, serde_json::Value>;

const ID: &str = "id";
const EXTERNAL_ID: &str = "external_id";
const CREATED_AT: &str = "created_at";
const TEXT: &str = "text_payload";
const EMBEDDING: &str = "embedding";
const METADATA: &str = "metadata";

pub struct Contexts {
    embedder: Option<embed::Embedder>,
    lanes: Arc<group_commit::Lanes>,
    limits: Limits,
}

impl Contexts {
    pub fn new(embedding: &EmbeddingOptions, limits: Limits) -> Result<Self> {
        Ok(Self { embedder: embed::Embedder::new(embedding)?, lanes: Arc::default(), limits })
    }
}

/// The records that one caller has selected.
#[derive(Clone)]
struct Store {
    target: Target,
    layout: Arc<Layout>,
    dimension: usize,
}

impl Store {
    fn of(target: Target) -> Result<Self> {
        let needed =
            [ID, EXTERNAL_ID, CREATED_AT, TEXT, METADATA].into_iter().chain(lifecycle::COLUMNS);
        let fits = |layout: &&Arc<Layout>| {
            needed.clone().all(|name| layout.arrow_schema.index_of(name).is_ok())
        };
        let layout = target.layout().filter(fits).cloned();
        let embedding =
            layout.as_ref().and_then(|it| it.arrow_schema.field_with_name(EMBEDDING).ok());
        match (embedding.map(|field| field.data_type().clone()), layout) {
            (Some(DataType::FixedSizeList(_, size)), Some(layout)) => {
                Ok(Self { target, layout, dimension: size.unsigned_abs() as usize })
            }
            _ => Err(Error::invalid(
                "this id holds no context records; create a namespace with template=context",
            )),
        }
    }

    /// The columns that say whose a record is. An id or an external id is unique among their values.
    /// A key of an older spec still counts, or a new layout would merge the records of two owners.
    fn owner_columns(&self) -> Vec<String> {
        let fields = self.layout.arrow_schema.fields().iter().map(|field| field.name());
        let is_key =
            |name: &&String| self.layout.specs().any(|spec| spec.columns().any(|key| key == *name));
        fields
            .filter(is_key)
            .filter(|name| ![ID, EXTERNAL_ID, CREATED_AT].contains(&name.as_str()))
            .cloned()
            .collect()
    }

    fn with_owner(&self, column: &str) -> Vec<String> {
        std::iter::once(column.to_owned()).chain(self.owner_columns()).collect()
    }
}
