//! Lance writes each transaction twice: to a file of its own, and then into the manifest.
//!
//! Readers take the manifest's copy, so the file only costs a round trip, or two syncs. Lance has a
//! switch for it that is not public. So a commit goes through a store that leaves the file out, and
//! its name is taken out of the manifest.

use std::sync::Arc;

use lance::Dataset;
use object_store::path::Path;
use prost::Message;

use super::handler::BuiltVersion;
use crate::storage::LanceAccess;

/// Well below the size at which Lance keeps a transaction out of the manifest.
const MAX_OMITTED_BYTES: usize = 1 << 20;

fn is_omitted(path: &Path, bytes: usize) -> bool {
    path.extension() == Some("txn") && bytes <= MAX_OMITTED_BYTES
}

/// A copy of `head` for one commit, whose sink must call [`forget_transaction_file`].
pub fn without_transaction_file(access: &LanceAccess, head: &Dataset) -> Arc<Dataset> {
    Arc::new(head.with_object_store(access.omitting_store(is_omitted), None))
}

pub fn forget_transaction_file(built: &mut BuiltVersion<'_>) {
    if built.transaction.as_ref().is_some_and(|it| it.inner.encoded_len() <= MAX_OMITTED_BYTES) {
        built.manifest.transaction_file = None;
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::one_row_dataset;

    #[tokio::test]
    async fn lance_writes_a_transaction_file_beside_the_copy_in_the_manifest() {
        let mut dataset = one_row_dataset().await;
        Box::pin(dataset.delete("id = 1")).await.unwrap();
        let location = dataset.manifest_location().path.clone();
        let store = dataset.object_store(None).await.unwrap();
        let stored = lance_table::io::manifest::read_manifest(&store, &location, None).await;
        let stored = stored.unwrap();
        assert!(stored.transaction_section.is_some());
        assert_eq!(stored.transaction_file.unwrap().rsplit('.').next(), Some("txn"));
    }
}
