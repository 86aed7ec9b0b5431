//! Finds a Lance transaction by its version or its uuid.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::transaction::Transaction;

use super::lance_compat::found;
use super::open::open_revision;
use super::revision::Revision;
use super::store::DatasetStore;
use super::versions::list_versions;
use crate::error::Result;

/// Nothing maps a uuid to its version, so each version searched costs a read.
const MAX_VERSIONS_SEARCHED: usize = 1000;
const MAX_CONCURRENT_READS: usize = 16;

type Properties = HashMap<String, String>;

/// The properties of a transaction that is part of `main` or of a branch. `name` is its uuid,
/// or a version of `main`.
pub async fn find_transaction(
    store: &DatasetStore,
    main: &Dataset,
    name: &str,
) -> Result<Option<Properties>> {
    if let Ok(version) = name.parse() {
        return read_properties(main, version).await;
    }
    if uuid::Uuid::try_parse(name).is_err() {
        return Ok(None);
    }
    let mut budget = MAX_VERSIONS_SEARCHED;
    if let Some(properties) = search_branch(store, main, name, &mut budget).await? {
        return Ok(Some(properties));
    }
    for branch in main.list_branches().await?.into_keys() {
        if budget == 0 {
            break;
        }
        let Some(head) = open_revision(store, &Revision::on_branch(Some(&branch))?).await? else {
            continue;
        };
        if let Some(mut properties) = search_branch(store, &head, name, &mut budget).await? {
            properties.insert("branch".into(), branch);
            return Ok(Some(properties));
        }
    }
    Ok(None)
}

/// Searches the branch of `head`, newest version first, and takes the versions out of `budget`.
async fn search_branch(
    store: &DatasetStore,
    head: &Dataset,
    uuid: &str,
    budget: &mut usize,
) -> Result<Option<Properties>> {
    let versions = list_versions(store, head.manifest().branch.as_deref()).await?;
    let newest = versions.iter().rev().take(*budget);
    let reads: Vec<_> = newest.map(|version| read_properties(head, version.number)).collect();
    *budget -= reads.len();
    let mut reads = stream::iter(reads).buffered(MAX_CONCURRENT_READS);
    while let Some(properties) = reads.try_next().await? {
        if properties.as_ref().and_then(|properties| properties.get("uuid"))
            == Some(&uuid.to_owned())
        {
            return Ok(properties);
        }
    }
    Ok(None)
}

async fn read_properties(head: &Dataset, version: u64) -> Result<Option<Properties>> {
    if version > head.version_id() {
        return Ok(None);
    }
    let transaction = found(Box::pin(head.read_transaction_by_version(version)).await)?;
    Ok(transaction.flatten().map(|found| properties_of(version, found)))
}

fn properties_of(version: u64, transaction: Transaction) -> Properties {
    let own = transaction.transaction_properties.as_deref();
    let mut properties = own.cloned().unwrap_or_default();
    properties.extend(transaction.tag.map(|tag| ("tag".into(), tag)));
    properties.extend([
        ("uuid".into(), transaction.uuid),
        ("version".into(), version.to_string()),
        ("read_version".into(), transaction.read_version.to_string()),
        ("operation".into(), transaction.operation.to_string()),
    ]);
    properties
}
