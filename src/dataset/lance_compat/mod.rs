//! Workarounds for the pinned release of Lance, and every match on the text of its errors.
//!
//! Each has a canary: a test that fails once Lance no longer behaves in the way that is worked
//! around. A few workarounds must live in lower layers, and only their canaries are here.

#[cfg(test)]
mod error_canaries;
mod errors;
#[cfg(test)]
mod fixtures;
mod handler;
mod input_errors;
#[cfg(test)]
mod lower_layer_canaries;
mod ref_names;
mod stored_types;
mod zero_limit;

pub use errors::{found, without_source_locations};
pub use handler::{BuiltVersion, VersionSink, encode_manifest, pinned_handler};
pub use input_errors::write_keeping_input_error;
pub use ref_names::{can_list_tag, collides_with_branch_files, has_dot_segment, is_lance_folder};
pub use stored_types::read_stored;
pub use zero_limit::{empty_if_zero_limit, nonzero_limit};
