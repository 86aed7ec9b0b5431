//! Operations on one Lance dataset, and the cache of open datasets.
//!
//! Nothing here knows who is calling: a [`Table`] is handed out by the catalog, once authorized.

mod backfill;
mod branches;
mod change;
mod columns;
mod commit;
mod count;
mod draft;
mod expression;
mod filter;
mod growth;
mod handle;
mod held;
mod index_params;
mod indexes;
mod metadata;
mod query;
mod refs;
mod restore;
mod rows;
pub mod schema;
mod select;
mod size;
mod source;
mod sql;
mod stats;
mod transactions;
mod versions;

pub use backfill::Backfill;
pub use change::{Merge, Update, When, delete};
pub use columns::{SchemaChange, field_at};
pub use commit::Commit;
pub use count::{RowMask, count};
pub use draft::{Draft, WriteMode};
pub use expression::Expression;
pub use filter::Filter;
pub use handle::{Revision, Table, Tables};
pub use index_params::{distance_type, index_type};
pub use indexes::{NewIndex, drop_index, list_indexes, metric_of};
pub use metadata::FieldUpdate;
pub use query::{Nearest, Projection, Query, empty_dataset};
pub use refs::RefKind;
pub use rows::{Rows, STRICT, cast_columns, conform};
pub use select::Select;
pub use size::{conformed_size, size_of_batch};
pub use source::Source;
pub use sql::SqlPlan;
pub use stats::Stats;
pub use versions::{LARGEST_MANIFEST_BYTES, StagedVersion, Version, Vetted};

/// Lance plans queries by deep recursion, which outgrows a thread's default stack of 2 MiB.
pub const THREAD_STACK_BYTES: usize = 16 << 20;
