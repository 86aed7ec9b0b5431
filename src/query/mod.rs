//! Scans, vector search and full-text search, as one plan over any number of datasets.
//!
//! Nothing here knows who is calling. Each dataset comes with the mask of the rows that may be read.

mod cached;
mod datasets;
mod fetch;
mod nearest;
mod plan;
mod provider;
mod quantized;
mod scan;
mod sql;
mod text;

pub use self::sql::SqlPlan;
pub use cached::run_cached;
pub use datasets::DatasetSet;
pub use fetch::{DISTANCE, SCORE};
pub use plan::{Plan, nearest_inputs, plan};
pub use provider::Source;
pub use scan::{Nearest, Projection, Query};
