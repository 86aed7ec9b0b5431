//! Operations on Lance datasets, one or many at once, and the cache of open datasets.
//!
//! Nothing here knows who is calling: a [`Table`] is handed out by the catalog, once authorized.

mod backfill;
mod branches;
mod columns;
mod commit_info;
mod conditions;
mod erase;
mod field_metadata;
mod index_params;
mod indexes;
mod masked;
mod mutation;
mod optimize;
mod pending;
mod prepared;
mod refs;
mod restore;
mod rows;
mod schema;
mod size;
mod stats;
mod store;
mod transactions;
mod versions;
mod wal;

pub use backfill::Backfill;
pub use columns::{Alteration, SchemaChange, field_at};
pub use commit_info::Commit;
pub use conditions::{Guard, Seal, is_sealed, renumber_schema};
pub use erase::rewrite_clean;
pub use field_metadata::FieldUpdate;
pub use index_params::{TEXT_SETTINGS, distance_type, index_type};
pub use indexes::{NewIndex, drop_index, index_names, list_indexes, metric_of};
pub use masked::{RowMask, Shard, column, numbers};
pub use mutation::merge::{Matching, gather};
pub use mutation::request::{Merge, Update, When, delete};
pub use mutation::update::{Assignments, Check, Tally, stored_columns};
pub use optimize::{Chores, Effort, Optimized};
pub use pending::{Draft, WriteMode};
pub use refs::RefKind;
pub use restore::restore;
pub use rows::{Rows, STRICT, cast_columns, conform};
pub use schema::{difference, from_ipc, from_json, require_column, to_ipc, to_json_with_ids};
pub use size::{conformed_size, size_of_batch};
pub use stats::Stats;
pub use store::{Revision, Table, Tables};
pub use versions::{LARGEST_MANIFEST_BYTES, StagedVersion, Version, Vetted};
