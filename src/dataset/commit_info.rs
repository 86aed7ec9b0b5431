//! The version and transaction id of a commit, as replies report them.

use lance::Dataset;

use super::open::open_revision;
use super::revision::Revision;
use super::store::DatasetStore;

#[derive(Debug, Clone)]
pub struct CommitInfo {
    pub version: u64,
    /// The uuid of Lance's transaction, which DescribeTransaction takes after the table's id.
    pub transaction_id: Option<String>,
}

impl CommitInfo {
    /// Describes the commit that made `dataset`. The change has happened by now, so a transaction
    /// that cannot be read back is left out and is no failure.
    pub async fn of(dataset: &Dataset) -> Self {
        let transaction = dataset.read_transaction().await.ok().flatten();
        Self {
            version: dataset.version_id(),
            transaction_id: transaction.map(|transaction| transaction.uuid),
        }
    }

    /// Describes an earlier commit to a branch. Its transaction is left out once it is collected.
    pub async fn of_version(store: &DatasetStore, branch: &Revision, version: u64) -> Self {
        let revision = Revision { version: Some(version), ..branch.clone() };
        match open_revision(store, &revision).await {
            Ok(Some(dataset)) => Self::of(&dataset).await,
            _ => Self { version, transaction_id: None },
        }
    }
}
