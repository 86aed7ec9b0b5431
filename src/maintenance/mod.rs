//! Work that spans datasets or outlasts a request: compaction, indexing, erasure, repartitioning,
//! schema changes, backfills and garbage collection.
//!
//! Every step can be repeated, so any replica finishes what another left open.

mod alter_schema;
mod check;
mod erase;
mod gc;
mod jobs;
mod migrations;
mod repartition;
mod scheduler;
mod tasks;

pub use check::{Finding, Problem};
pub use jobs::{
    Action, BackfillTask, IfPresent, JobOptions, Jobs, NewView, RefreshTask, Status, off_runtime,
};
pub use repartition::{TOOK, require_moving};
pub use scheduler::{Upkeep, UpkeepOptions};
pub use tasks::Task;
