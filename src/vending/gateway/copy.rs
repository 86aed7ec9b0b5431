//! Copying an object: inside the store where it can do what was asked, else as a stream.

use object_store::path::Path;
use object_store::{CopyMode, CopyOptions, ObjectStoreExt, PutMode};
use s3s::S3Result;

use super::auth::Pass;
use super::errors::{on_copy, on_read, on_write};
use super::read::{Conditions, open};
use super::write::Writer;
use crate::storage::Backend;

/// Copies `from`, if it meets `conditions`, and gives the ETag of the copy.
pub(super) async fn copy(
    writer: &Writer,
    pass: &Pass,
    from: &Path,
    to: &Path,
    conditions: Conditions,
    mode: PutMode,
) -> S3Result<Option<String>> {
    let in_store = match mode {
        PutMode::Create => Some(CopyMode::Create),
        // A directory would leave a stray file when the target already is a link to the source.
        PutMode::Overwrite if !matches!(pass.table.backend(), Backend::Local) => {
            Some(CopyMode::Overwrite)
        }
        _ => None,
    };
    let Some(in_store) = in_store.filter(|_| from != to && conditions == Conditions::default())
    else {
        let content = open(pass, from, None, conditions).await.map_err(on_copy)?.into();
        return Ok(writer.write(pass, &pass.store, to, content, mode).await?.e_tag);
    };
    // Stores differ in how a copy reports a missing source, or one that is a folder.
    pass.store.head(from).await.map_err(on_read)?;
    let options = CopyOptions::new().with_mode(in_store);
    pass.store.copy_opts(from, to, options).await.map_err(on_write)?;
    Ok(pass.store.head(to).await.map_err(on_read)?.e_tag)
}
