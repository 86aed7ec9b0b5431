//! Operations on one Lance dataset, and the cache of open datasets.
//!
//! Nothing here knows who is calling: a [`Table`] is handed out by the catalog, once authorized.

mod commit;
mod count;
mod draft;
mod filter;
mod handle;
mod rows;
pub mod schema;
mod versions;

pub use commit::Commit;
pub use count::{RowMask, count};
pub use draft::{Draft, WriteMode};
pub use filter::Filter;
pub use handle::{Revision, Table, Tables};
pub use rows::{Rows, conform};
pub use versions::{StagedVersion, Version};
