//! Pennon, a Lance REST Namespace server with partitioned namespaces and scoped credentials.
//!
//! The product is the `pennon` binary and its HTTP API. `docs/architecture.md` maps the modules.

// Lance's futures nest deeper than the compiler's default allows.
#![recursion_limit = "256"]

mod auth;
mod cache;
mod catalog;
mod cli;
mod context;
mod data;
mod dataset;
mod disk_cache;
mod error;
mod format;
#[cfg(test)]
mod fuzz;
mod http;
mod id;
mod limits;
mod maintenance;
mod manifest;
mod memory;
mod metrics;
mod outbound;
mod page;
mod partition;
mod progress;
mod query;
mod retry;
mod runtime;
mod secret;
mod spelling;
mod sql;
mod storage;
mod tally;
mod vending;

pub use cli::run;
