//! Update, delete and merge-insert on one dataset.

pub mod delete;
pub mod merge;
pub mod request;
pub mod update;
