//! Partitioned namespaces: specs, transforms, selectors and row routing.
//!
//! Everything here is a pure decision over a manifest snapshot. The manifest's values, never the
//! rows, say whose a partition is.

mod definition;
mod layout;
mod partition_by;
mod route;
mod segment;
mod selection;
mod selector;
mod spec;
mod transform;
pub mod tree;
pub mod value;

pub use definition::define;
pub use layout::Layout;
pub use route::{admit, route};
pub use selection::{RowFilter, Selection};
pub use selector::Selector;
pub use tree::Partition;
