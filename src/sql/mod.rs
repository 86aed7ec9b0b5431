//! Parsing and checking the SQL that callers send: filters, column expressions and SELECT queries.
//!
//! A value of one of these types is a single expression or query within the configured limits.

mod expression;
mod filter;
mod growth;
mod select;

pub use expression::{COMPUTED_KEY, Expression, inputs, is_computed, misfit};
pub use filter::Filter;
pub use select::Select;
