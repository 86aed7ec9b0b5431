//! Agent memory: JSON records in a partitioned namespace, which can be added, searched and deleted.
//!
//! This layer stores nothing of its own. A record is one row, read and written through a `Target`.

mod delete;
mod embed;
mod filters;
mod group_commit;
mod json;
mod lifecycle;
mod reads;
mod record;
mod service;
mod table;
mod writes;

pub use delete::{Forget, remove_expired};
pub use embed::EmbeddingOptions;
pub use reads::{Get, Hit, List, Listed, Ranked, Retrieve, Search};
pub use record::{Record, RecordText, parse_invalid_record};
pub use service::ContextService;
