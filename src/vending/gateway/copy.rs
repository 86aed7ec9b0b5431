//! CopyObject: a copy inside the store where the store supports the request, else a streamed one.

use object_store::path::Path;
use object_store::{CopyMode, CopyOptions, ObjectStoreExt, PutMode};
use s3s::S3Result;

use super::auth::TableAccess;
use super::errors::{copy_error, read_error, write_error};
use super::read::{Conditions, open};
use super::write::Writer;
use crate::storage::Backend;

/// Copies `from`, if it meets `conditions`, and gives the ETag of the copy.
pub(super) async fn copy(
    writer: &Writer,
    access: &TableAccess,
    from: &Path,
    to: &Path,
    conditions: Conditions,
    mode: PutMode,
) -> S3Result<Option<String>> {
    let in_store = match mode {
        PutMode::Create => Some(CopyMode::Create),
        // The local store copies by hard link, and leaves a temporary file behind if the target is
        // already a link to the source.
        PutMode::Overwrite if !matches!(access.table.backend(), Backend::Local) => {
            Some(CopyMode::Overwrite)
        }
        _ => None,
    };
    let Some(in_store) = in_store.filter(|_| from != to && conditions == Conditions::default())
    else {
        let content = open(access, from, None, conditions).await.map_err(copy_error)?.into();
        return Ok(writer.write(access, &access.store, to, content, mode).await?.e_tag);
    };
    // Stores differ in how a copy reports a missing source, or one that is a folder.
    access.store.head(from).await.map_err(read_error)?;
    let options = CopyOptions::new().with_mode(in_store);
    access.store.copy_opts(from, to, options).await.map_err(write_error)?;
    Ok(access.store.head(to).await.map_err(read_error)?.e_tag)
}
