//! Scans, vector search and full-text search, as one plan over any number of datasets.
//!
//! Nothing here knows who is calling. Each dataset comes with the mask of the rows that may be read.

mod fetch;
mod nearest;
mod plan;
mod provider;
mod scan;
mod sql;
mod text;

pub use self::sql::SqlPlan;
pub use fetch::{DISTANCE, SCORE};
pub use plan::{FAN_OUT, FanOut, Plan};
pub use provider::{Source, read_stored};
pub use scan::{BATCH_BYTES, Nearest, Projection, Query, READ_AHEAD_BYTES, empty_dataset};
