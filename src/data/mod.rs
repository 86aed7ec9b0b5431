//! Reading and writing rows through a [`Target`](crate::catalog::Target).
//!
//! Every function here takes a target, or one of its handles, that the catalog has authorized.

mod batch;
mod batch_journal;
mod columns;
mod commit;
mod describe;
mod fanout_writer;
mod history;
mod indexes;
mod insert;
mod mutate;
mod partition_writer;
mod read;
mod snapshots;
mod versions;

pub use batch::Batch;
pub use batch_journal::BATCHES;
pub use columns::Changed;
pub use commit::{Base, dropped, pinned_at};
pub use describe::Details;
pub use fanout_writer::Router;
pub use partition_writer::Change;
pub use read::Reading;
pub use snapshots::{held_by, require_in_no_snapshot};
