//! Update, delete and merge-insert on one dataset.
//!
//! Each is staged into a `PendingCommit`: new rows in data files, and the rows that they replace in
//! deletion files. Unlike Lance's own builders, these respect a row mask, can be staged again on a
//! later version, and leave no predicate in the dataset's files.

pub mod deadline;
pub mod delete;
mod key_index;
pub mod matcher;
pub mod merge;
mod replaced;
pub mod request;
pub mod rewrite;
pub mod source;
pub mod update;
pub mod values;
