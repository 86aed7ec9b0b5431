//! Writing and deleting objects, within one memory budget for the whole gateway.
//!
//! An object appears whole or not at all, and is durable when the write returns.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{
    MultipartUpload, ObjectStore, ObjectStoreExt, PutMode, PutPayload, PutPayloadMut, PutResult,
    UpdateVersion,
};
use s3s::dto::ETagCondition;
use s3s::{S3Result, s3_error};

use super::auth::Pass;
use super::body::Content;
use super::budget::{Budget, Space};
use super::errors::{is_missing, on_write};
use super::read::condition_text;
use crate::error::Error;
use crate::storage::Backend;

/// The limit of what must go to storage in one piece: a conditional write, or a part for a bucket.
const MAX_WHOLE_BYTES: u64 = 128 << 20;

/// Longer content is passed on in pieces of this size.
const PIECE_BYTES: usize = 8 << 20;

/// What the conditional headers of a write ask for.
pub(super) fn put_mode(
    same: Option<&ETagCondition>,
    different: Option<&ETagCondition>,
) -> S3Result<PutMode> {
    match (same, different) {
        (None, None) => Ok(PutMode::Overwrite),
        (None, Some(ETagCondition::Any)) => Ok(PutMode::Create),
        (Some(etag @ ETagCondition::ETag(_)), None) => {
            Ok(PutMode::Update(UpdateVersion { e_tag: Some(condition_text(etag)), version: None }))
        }
        _ => {
            Err(s3_error!(NotImplemented, "a write takes `If-None-Match: *` or `If-Match: <ETag>`"))
        }
    }
}

#[derive(Clone)]
pub(super) struct Writer {
    budget: Arc<Budget>,
}

impl Writer {
    pub fn new() -> Self {
        let budget = Arc::new(Budget::new());
        Self { budget }
    }

    /// Stores `content` at `path`, provided that `pass` is still good when all of it is here.
    pub async fn write(
        &self,
        pass: &Pass,
        store: &dyn ObjectStore,
        path: &Path,
        content: Content,
        mode: PutMode,
    ) -> S3Result<PutResult> {
        if content.length <= PIECE_BYTES as u64 || mode != PutMode::Overwrite {
            let (payload, _space) = self.whole(pass, content).await?;
            pass.confirm().await?;
            return store.put_opts(path, payload, mode.into()).await.map_err(on_write);
        }
        let _space = self.budget.reserve(&pass.key_id, PIECE_BYTES as u64).await?;
        let mut upload = store.put_multipart(path).await.map_err(on_write)?;
        let outcome = in_pieces(pass, &mut *upload, content).await;
        if outcome.is_err()
            && let Err(cause) = upload.abort().await
        {
            tracing::debug!(%cause, "a failed write was not aborted");
        }
        outcome
    }

    /// Reads all of `content` into memory, which is accounted for while the space is held.
    pub async fn whole(
        &self,
        pass: &Pass,
        mut content: Content,
    ) -> S3Result<(PutPayload, Space<'_>)> {
        if content.length > MAX_WHOLE_BYTES {
            return Err(s3_error!(
                EntityTooLarge,
                "the gateway takes at most 128 MiB in a conditional put or in one part"
            ));
        }
        let space = self.budget.reserve(&pass.key_id, content.length).await?;
        let mut payload = PutPayloadMut::new();
        while let Some(chunk) = content.chunks.try_next().await? {
            append(&mut payload, chunk);
        }
        Ok((payload.freeze(), space))
    }
}

/// A small chunk is copied, because it may pin a far larger buffer of the connection.
fn append(payload: &mut PutPayloadMut, chunk: Bytes) {
    if chunk.len() < 32 << 10 {
        payload.extend_from_slice(&chunk);
    } else {
        payload.push(chunk);
    }
}

/// Sends pieces of exactly one size, as some stores demand.
async fn in_pieces(
    pass: &Pass,
    upload: &mut dyn MultipartUpload,
    mut content: Content,
) -> S3Result<PutResult> {
    let mut piece = PutPayloadMut::new();
    while let Some(mut chunk) = content.chunks.try_next().await? {
        while !chunk.is_empty() {
            let room = PIECE_BYTES - piece.content_length();
            append(&mut piece, chunk.split_to(room.min(chunk.len())));
            if piece.content_length() == PIECE_BYTES {
                let full = std::mem::take(&mut piece).freeze();
                upload.put_part(full).await.map_err(on_write)?;
            }
        }
    }
    if !piece.is_empty() {
        upload.put_part(piece.freeze()).await.map_err(on_write)?;
    }
    pass.confirm().await?;
    upload.complete().await.map_err(on_write)
}

/// Deletes files. One that does not exist counts as deleted.
pub(super) async fn delete(pass: &Pass, paths: Vec<Path>) -> S3Result<()> {
    let local = paths.iter().filter(|_| matches!(pass.table.backend(), Backend::Local));
    let folder = |path: &Path| Some(PathBuf::from(format!("/{}", path.parent()?)));
    let folders: BTreeSet<PathBuf> = local.filter_map(folder).collect();
    let mut outcomes = pass.store.delete_stream(stream::iter(paths).map(Ok).boxed());
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Err(error) if !is_missing(&error) => return Err(on_write(error)),
            _ => {}
        }
    }
    if folders.is_empty() {
        return Ok(());
    }
    // The local store syncs a directory after a write, but not after a delete.
    let sync = move || {
        let mut existing = folders.iter().filter(|folder| folder.is_dir());
        existing.try_for_each(|folder| File::open(folder)?.sync_all())
    };
    match tokio::task::spawn_blocking(sync).await.map_err(Error::from)? {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(Error::Unavailable(format!("syncing {}: {cause}", pass.table)).into())
        }
        _ => Ok(()),
    }
}
