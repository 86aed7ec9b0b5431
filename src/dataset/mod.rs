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
pub mod lance_compat;
mod masked;
mod mutation;
mod open;
mod optimize;
mod pending;
mod prepared;
mod refs;
mod restore;
mod revision;
mod rows;
mod schema;
mod size;
mod stats;
mod store;
mod transactions;
mod versions;
mod wal;

pub use backfill::Backfill;
pub use branches::{create_branch, delete_branch};
pub use columns::{Alteration, SchemaChange, change_schema};
pub use commit_info::CommitInfo;
pub use conditions::{CommitConditions, Seal, is_sealed, open_with_conditions, renumber_schema};
pub use erase::{delete_wal, erase_history, ref_holding, rewrite_clean};
pub use field_metadata::FieldUpdate;
pub use index_params::{TEXT_SETTINGS, distance_type, index_type};
pub use indexes::{NewIndex, drop_index, index_names, list_indexes, metric_of};
pub use masked::{BATCH_BYTES, MaskedDataset, READ_AHEAD_BYTES, RowMask, column, u64_column};
pub use mutation::delete::stage_delete;
pub use mutation::merge::{MergePlan, gather};
pub use mutation::request::{Merge, RowCounts, Update, When, delete};
pub use mutation::update::{Check, UpdatePlan};
pub use open::open_revision;
pub use optimize::{Effort, OptimizePlan, Optimized, prune};
pub use pending::{PendingCommit, WriteMode};
pub use prepared::{prepare_version, require_not_prepared, require_preparable, resolve_prepared};
pub use refs::{create_tag, delete_tag, list_refs, move_tag, read_tag};
pub use restore::restore;
pub use revision::{RefKind, Revision};
pub use rows::{Rows, STRICT_CAST, cast_columns, conform, empty_dataset, stored_columns};
pub use schema::{
    difference, field_at, from_ipc, from_json, require_column, to_ipc, to_json_with_ids,
};
pub use size::{conformed_size, size_of_batch};
pub use stats::Stats;
pub use store::{DatasetCache, DatasetStore, LARGEST_MANIFEST_BYTES};
pub use transactions::find_transaction;
pub use versions::{
    StagedVersion, ValidatedVersion, Version, delete_versions, find_version, finish_publishing,
    list_versions, publish_version, require_version, validate_staged,
};
pub use wal::{has_unmerged_wal, require_merged_wal, stage_wal};
