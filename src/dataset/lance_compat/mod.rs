//! Every workaround for the pinned release of Lance, and every match on the text of its errors.
//!
//! Each has a canary test that fails once Lance no longer needs it.

mod errors;

pub use errors::{found, without_source_locations};
