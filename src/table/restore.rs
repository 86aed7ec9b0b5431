//! Restoring: a new version that holds what an earlier one held.

use lance::dataset::CommitBuilder;
use lance::dataset::transaction::{Operation, Transaction};
use lance_core::datatypes::Schema;

use super::commit::Commit;
use super::handle::{Revision, Table};
use super::schema::difference;
use crate::error::{Error, Result};

impl Table {
    /// Restores a version of a branch, if it has `schema`. The latest version need not have it:
    /// this is how a partition that got out of line is brought back.
    pub async fn restore(&self, revision: &Revision, schema: Option<&Schema>) -> Result<Commit> {
        let old = self.open(revision).await?.ok_or_else(|| revision.not_found())?;
        if let Some(difference) = schema.and_then(|schema| difference(old.schema(), schema)) {
            return Err(Error::SchemaMismatch(format!(
                "a partition must keep the schema of its namespace, but in version {} {difference}",
                old.version_id()
            )));
        }
        let branch = Revision::on_branch(revision.branch.as_deref())?;
        let _turn = self.commit_turn.lock().await;
        let latest = self.open(&branch).await?.ok_or_else(|| branch.not_found())?;
        let operation = Operation::Restore { version: old.version_id() };
        let transaction = Transaction::new(latest.version_id(), operation, None);
        let commit = CommitBuilder::new(latest).with_skip_auto_cleanup(true);
        let restored = self.keep(commit.execute(transaction).await?)?;
        Ok(Commit::of(&restored).await)
    }
}
