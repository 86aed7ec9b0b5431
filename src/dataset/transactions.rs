//! Finding the Lance transaction behind a version, or by its uuid.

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
const VERSIONS_SEARCHED: usize = 1000;
const READS_AT_ONCE: usize = 16;

type Facts = HashMap<String, String>;

/// The properties of a transaction that is part of `main` or of a branch. `name` is its uuid,
/// or a version of `main`.
pub async fn find_transaction(
    store: &DatasetStore,
    main: &Dataset,
    name: &str,
) -> Result<Option<Facts>> {
    if let Ok(version) = name.parse() {
        return read(main, version).await;
    }
    if uuid::Uuid::try_parse(name).is_err() {
        return Ok(None);
    }
    let mut left = VERSIONS_SEARCHED;
    if let Some(facts) = search_branch(store, main, name, &mut left).await? {
        return Ok(Some(facts));
    }
    for branch in main.list_branches().await?.into_keys() {
        if left == 0 {
            break;
        }
        let Some(head) = open_revision(store, &Revision::on_branch(Some(&branch))?).await? else {
            continue;
        };
        if let Some(mut facts) = search_branch(store, &head, name, &mut left).await? {
            facts.insert("branch".into(), branch);
            return Ok(Some(facts));
        }
    }
    Ok(None)
}

async fn search_branch(
    store: &DatasetStore,
    head: &Dataset,
    uuid: &str,
    left: &mut usize,
) -> Result<Option<Facts>> {
    let versions = list_versions(store, head.manifest().branch.as_deref()).await?;
    let newest = versions.iter().rev().take(*left);
    let reads: Vec<_> = newest.map(|version| read(head, version.number)).collect();
    *left -= reads.len();
    let mut reads = stream::iter(reads).buffered(READS_AT_ONCE);
    while let Some(facts) = reads.try_next().await? {
        if facts.as_ref().and_then(|facts| facts.get("uuid")) == Some(&uuid.to_owned()) {
            return Ok(facts);
        }
    }
    Ok(None)
}

async fn read(head: &Dataset, version: u64) -> Result<Option<Facts>> {
    if version > head.version_id() {
        return Ok(None);
    }
    let transaction = found(Box::pin(head.read_transaction_by_version(version)).await)?;
    Ok(transaction.flatten().map(|found| facts(version, found)))
}

fn facts(version: u64, transaction: Transaction) -> Facts {
    let own = transaction.transaction_properties.as_deref();
    let mut facts = own.cloned().unwrap_or_default();
    facts.extend(transaction.tag.map(|tag| ("tag".into(), tag)));
    facts.extend([
        ("uuid".into(), transaction.uuid),
        ("version".into(), version.to_string()),
        ("read_version".into(), transaction.read_version.to_string()),
        ("operation".into(), transaction.operation.to_string()),
    ]);
    facts
}
