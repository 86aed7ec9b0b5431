//! The details that DescribeTable gives about a target: its version, schema and size.

use std::collections::HashMap;

use arrow::datatypes::Schema;

use crate::catalog::{Target, read_with_restarts};
use crate::dataset::Revision;
use crate::error::Result;

pub struct TableDetails {
    pub version: u64,
    pub schema: Schema,
    pub metadata: HashMap<String, String>,
    /// The numbers of fragments and of deleted rows, which a virtual table does not give.
    pub stats: Option<(usize, usize)>,
}

/// Returns `None` for a table that is only declared.
pub async fn describe_table(target: &Target, revision: &Revision) -> Result<Option<TableDetails>> {
    read_with_restarts(target, |target| read_details(target, revision)).await
}

async fn read_details(target: Target, revision: &Revision) -> Result<Option<TableDetails>> {
    if let Some(partitioned) =
        target.partitioned.as_ref().filter(|_| target.is_virtual() && revision.is_latest())
    {
        let layout = &partitioned.view.layout;
        return Ok(Some(TableDetails {
            version: target.nominal_version(),
            schema: (&layout.schema).into(),
            metadata: HashMap::new(),
            stats: None,
        }));
    }
    let Some(dataset) = target.single_handle()?.open(revision).await? else {
        return Ok(None);
    };
    Ok(Some(TableDetails {
        version: dataset.version_id(),
        schema: dataset.schema().into(),
        metadata: dataset.metadata().clone(),
        stats: Some((dataset.count_fragments(), dataset.count_deleted_rows().await?)),
    }))
}
