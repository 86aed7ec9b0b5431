//! Prepared versions: committed for a batch that may yet fail, and so not to be built on.
//!
//! A prepared manifest carries a writer feature flag that no Lance knows. So even a client that commits
//! straight to storage cannot add the next version, and that place stays free for taking the prepared
//! one back. No version is deleted or given other rows, which clients' caches rely on.
//!
//! The flag is part of a mark at the end of the manifest's protobuf message:
//!
//! ```text
//! key of an unknown field | length | id of the batch | key of the writer flags | flags
//! ```
//!
//! While the version is prepared the length covers the id alone, and the flags override the manifest's
//! own. Releasing it makes the length cover the flags too. The file thus keeps its size, which
//! readers and tags may have noted.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use chrono::Utc;
use lance::dataset::transaction::{Operation, Transaction};
use lance_table::format::{IndexMetadata, Manifest};
use object_store::ObjectStoreExt;
use uuid::Uuid;

use super::committer::{Slot, put_version};
use super::direct::{ValidatedVersion, put_validated};
use super::lance_compat::encode_manifest;
use super::manifest_file::{FOOTER_BYTES, ManifestFile, append_fields};
use super::store::{DatasetStore, is_prepared};
use crate::error::{Conflict, Error, Result};
use crate::format::PREPARED_FLAG;

/// Field 2047, which has a length.
const UNKNOWN_KEY: [u8; 2] = [0xfa, 0x7f];
/// Field 10, which is a varint. With `PREPARED_FLAG` as its highest bit it takes nine bytes.
const FLAGS_KEY: u8 = 0x50;
const LENGTH_PREPARED: u8 = 16;
const LENGTH_RELEASED: u8 = LENGTH_PREPARED + 1 + 9;

fn marked(manifest: &[u8], flags: u64, batch: Uuid) -> Option<Bytes> {
    let mut mark = [&UNKNOWN_KEY[..], &[LENGTH_PREPARED], batch.as_bytes(), &[FLAGS_KEY]].concat();
    prost::encoding::encode_varint((flags % PREPARED_FLAG) | PREPARED_FLAG, &mut mark);
    append_fields(manifest, &mark)
}

/// The same manifest without its flag, if this batch prepared it.
fn released(manifest: &[u8], batch: Uuid) -> Option<Bytes> {
    let at = manifest.len().checked_sub(FOOTER_BYTES + usize::from(LENGTH_RELEASED) + 1)?;
    let (before, mark) = manifest.split_at_checked(at)?;
    let rest = mark.strip_prefix(&[LENGTH_PREPARED])?;
    rest.starts_with(batch.as_bytes()).then(|| [before, &[LENGTH_RELEASED], rest].concat().into())
}

/// Refuses a branch whose latest version a batch has prepared.
pub async fn require_not_prepared(store: &DatasetStore, branch: Option<&str>) -> Result<()> {
    let Some(head) = store.find_head(branch).await? else {
        return Ok(());
    };
    // A damaged manifest is not prepared, and must stay deletable.
    match store.read(&head.path).await? {
        Some((_, bytes))
            if ManifestFile::decode(bytes.clone())
                .await
                .is_ok_and(|it| is_prepared(&it.manifest)) =>
        {
            Err(Error::Conflict(Conflict::BatchInProgress))
        }
        _ => Ok(()),
    }
}

/// Refuses a version that could not be prepared now, or not be taken back.
pub async fn require_preparable(store: &DatasetStore, validated: &ValidatedVersion) -> Result<()> {
    if !validated.is_next {
        return Err(validated.taken());
    }
    store.require_branch(validated.slot.branch.as_deref()).await?;
    require_not_prepared(store, validated.slot.branch.as_deref()).await
}

/// Commits a version for `batch`, which must go on to [`resolve_prepared`].
pub async fn prepare_version(
    store: &DatasetStore,
    validated: &ValidatedVersion,
    batch: Uuid,
) -> Result<()> {
    let bytes = marked(&validated.bytes, validated.manifest_flags, batch)
        .ok_or_else(|| Error::invalid("the file at manifest_path is not a Lance manifest"))?;
    put_validated(store, validated, bytes).await
}

/// Releases a version, if `batch` prepared it. Unless it is to `stand`, it is first followed by
/// one that takes it back. Any number of processes may do this at once.
pub async fn resolve_prepared(
    store: &DatasetStore,
    branch: Option<&str>,
    number: u64,
    batch: Uuid,
    stand: bool,
) -> Result<()> {
    let folder = store.branch_folder(branch)?;
    let seen_at = Instant::now();
    let Some(head) = store.find_head(branch).await? else {
        return Ok(());
    };
    let path = |number| head.naming_scheme.manifest_path(folder.path(), number);
    let stored = store.read(&path(number)).await?;
    let Some(bytes) = stored.and_then(|(_, bytes)| released(&bytes, batch)) else {
        return Ok(());
    };
    if !stand && head.version == number {
        let before = store.read(&path(number.saturating_sub(1))).await?;
        // A client can have put anything there, and Lance may panic on it.
        let undo = tokio::spawn(undoing(bytes.clone(), before.map(|(_, bytes)| bytes)));
        match undo.await.map_err(Error::from).flatten() {
            Ok(undo) => {
                let number = number.saturating_add(1);
                let branch = branch.map(str::to_owned);
                let slot = Slot { branch, number, path: path(number), seen_at, new_file: None };
                match put_version(store, &slot, undo).await {
                    // Only another process that settles this batch can have taken the slot.
                    Ok(_) | Err(Error::Conflict(Conflict::SlotTaken)) => {}
                    Err(error) => return Err(error),
                }
            }
            Err(cause) => {
                tracing::error!(%cause, table = %folder, number, "a failed batch's version stands");
            }
        }
    }
    store.access.store.inner.put(&path(number), bytes.into()).await?;
    Ok(())
}

/// The manifest that follows `prepared` and has the content of the one `before` it. Before the first
/// version there were no rows.
async fn undoing(prepared: Bytes, before: Option<Bytes>) -> Result<Bytes> {
    let mut prepared = ManifestFile::decode(prepared).await?.manifest;
    let number = prepared.version;
    if number == 1 {
        let operation = Operation::Overwrite {
            fragments: Vec::new(),
            schema: prepared.schema.clone(),
            config_upsert_values: None,
            initial_bases: None,
        };
        prepared.fragments = Arc::default();
        return encode_after(number, prepared, Vec::new(), operation).await;
    }
    let before = before.ok_or_else(|| Error::internal("a client deleted the version before"))?;
    let ManifestFile { mut manifest, indices, .. } = ManifestFile::decode(before).await?;
    // Ids that the prepared version gave out are not used again.
    manifest.max_fragment_id = manifest.max_fragment_id.max(prepared.max_fragment_id);
    manifest.next_row_id = manifest.next_row_id.max(prepared.next_row_id);
    if let Some(id) = &mut manifest.max_allocated_field_id {
        *id = prepared.max_field_id().max(*id);
    }
    let version = manifest.version;
    encode_after(number, manifest, indices, Operation::Restore { version }).await
}

/// Encodes `manifest` as the version after `number`. A commit through Lance would refuse the flag.
pub async fn encode_after(
    number: u64,
    mut manifest: Manifest,
    indices: Vec<IndexMetadata>,
    operation: Operation,
) -> Result<Bytes> {
    let now = Utc::now().timestamp_nanos_opt().unwrap_or_default();
    manifest.version = number.saturating_add(1);
    manifest.set_timestamp(now.unsigned_abs().into());
    manifest.index_section = None;
    manifest.transaction_file = None;
    let transaction = (&Transaction::new(number, operation, None)).try_into()?;
    encode_manifest(&mut manifest, indices, Some(transaction)).await
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use arrow::datatypes::{DataType, Field, Schema};
    use lance_table::feature_flags::ensure_can_write_manifest;
    use lance_table::format::DataStorageFormat;

    use super::*;

    async fn decode(bytes: &Bytes) -> Result<Manifest> {
        Ok(ManifestFile::decode(bytes.clone()).await?.manifest)
    }

    #[tokio::test]
    async fn only_its_own_batch_releases_a_manifest_and_lance_writes_on_it_only_then() {
        let schema = Schema::new(vec![Field::new("id", DataType::Int64, true)]);
        let schema = (&schema).try_into().unwrap();
        let format = DataStorageFormat::default();
        let mut manifest = Manifest::new(schema, Arc::default(), format, HashMap::new());
        manifest.writer_feature_flags = 1;
        let restore = Operation::Restore { version: 1 };
        let plain = encode_after(1, manifest, Vec::new(), restore).await.unwrap();
        let batch = Uuid::new_v4();

        let prepared = marked(&plain, 1, batch).unwrap();
        let refusal = ensure_can_write_manifest(&decode(&prepared).await.unwrap()).unwrap_err();
        assert_eq!(Error::from(refusal), Error::Conflict(Conflict::BatchInProgress));
        assert_eq!(released(&prepared, Uuid::new_v4()), None);

        let free = released(&prepared, batch).unwrap();
        assert_eq!(free.len(), prepared.len());
        assert_eq!(decode(&free).await, decode(&plain).await);
        assert_eq!(released(&free, batch), None);
    }
}
