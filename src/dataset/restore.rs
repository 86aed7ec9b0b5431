//! Restoring: a new version that holds what an earlier one held.

use std::sync::Arc;

use lance::Dataset;
use lance::dataset::CommitBuilder;
use lance::dataset::transaction::{Operation, Transaction};

use crate::error::Result;

/// Commits a version that holds what `version` of the dataset's branch held.
pub async fn restore(dataset: &mut Dataset, version: u64) -> Result<()> {
    let transaction = Transaction::new(dataset.version_id(), Operation::Restore { version }, None);
    let commit = CommitBuilder::new(Arc::new(dataset.clone())).with_skip_auto_cleanup(true);
    *dataset = Box::pin(commit.execute(transaction)).await?;
    Ok(())
}
