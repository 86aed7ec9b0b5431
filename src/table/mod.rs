//! Operations on Lance datasets, one or many at once, and the cache of open datasets.
//!
//! Nothing here knows who is calling: a [`Table`] is handed out by the catalog, once authorized.

mod backfill;
mod branches;
mod change;
mod columns;
mod commit;
mod draft;
mod erase;
mod expression;
mod fan_out;
mod fetch;
mod filter;
mod growth;
mod guard;
mod handle;
mod held;
mod index_params;
mod indexes;
mod log;
mod matching;
mod metadata;
mod nearest;
mod query;
mod refs;
mod restore;
mod rows;
pub mod schema;
mod select;
mod shard;
mod size;
mod source;
mod sql;
mod staged;
mod stats;
mod text;
mod transactions;
mod upkeep;
mod versions;

pub use backfill::Backfill;
pub use change::{Merge, Update, When, delete};
pub use columns::{Alteration, SchemaChange, field_at};
pub use commit::Commit;
pub use draft::{Draft, WriteMode};
pub use erase::rewrite_clean;
pub use expression::Expression;
pub use fan_out::{FAN_OUT, FanOut, Plan};
pub use fetch::{DISTANCE, SCORE};
pub use filter::Filter;
pub use guard::{Guard, Seal, is_sealed, renumber_schema};
pub use handle::{Revision, Table, Tables};
pub use index_params::{distance_type, index_type};
pub use indexes::{NewIndex, drop_index, heavy, index_names, list_indexes, metric_of};
pub use matching::{Matching, gather};
pub use metadata::FieldUpdate;
pub use query::{Nearest, Projection, Query, empty_dataset};
pub use refs::RefKind;
pub use restore::restore;
pub use rows::{Rows, STRICT, cast_columns, conform};
pub use select::Select;
pub use shard::{RowMask, Shard};
pub use size::{conformed_size, size_of_batch};
pub use source::Source;
pub use sql::SqlPlan;
pub use staged::{Assignments, Check, Tally, stored_columns};
pub use stats::Stats;
pub use upkeep::{Chores, Effort, Optimized};
pub use versions::{LARGEST_MANIFEST_BYTES, StagedVersion, Version, Vetted};

/// Lance plans queries by deep recursion, which outgrows a thread's default stack of 2 MiB.
pub const THREAD_STACK_BYTES: usize = 16 << 20;
