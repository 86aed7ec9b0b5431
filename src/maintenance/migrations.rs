//! Running the numbered migrations of `migrations/`.
//!
//! Each finds its own work in the root, so none is recorded as done and any can be run again.

#[path = "../../migrations/0001_listing_to_manifest.rs"]
mod listing_to_manifest;

use serde::Serialize;

use crate::catalog::Catalog;
use crate::error::Result;

#[derive(Serialize)]
pub struct Step {
    pub migration: &'static str,
    pub change: String,
}

/// Gives what was changed, or with `dry_run` what would be.
pub async fn migrate(catalog: &Catalog, dry_run: bool) -> Result<Vec<Step>> {
    let changes = listing_to_manifest::run(catalog, dry_run).await?.into_iter();
    Ok(changes.map(|change| Step { migration: "0001_listing_to_manifest", change }).collect())
}
