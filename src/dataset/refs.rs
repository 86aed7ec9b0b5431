//! Tags, and what they share with branches: each is a small JSON file in Lance's `_refs` folder.
//!
//! A client can put anything there, so a file that makes no sense is reported as the table's fault
//! and can always be deleted.

use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::refs::{self, TagContents};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::lance_compat::found;
use super::revision::RefKind;
use super::store::DatasetStore;
use crate::error::{Error, Result};
use crate::page::{Page, Paging};

const LARGEST_REF_BYTES: u64 = 1 << 20;
pub const READS_AT_ONCE: usize = 16;

pub fn ref_path(store: &DatasetStore, kind: RefKind, name: &str) -> Path {
    match kind {
        RefKind::Tag => refs::tag_path(store.location().path(), name),
        RefKind::Branch => refs::branch_contents_path(store.location().path(), name),
    }
}

pub async fn ref_names(store: &DatasetStore, kind: RefKind) -> Result<Vec<String>> {
    let folder = match kind {
        RefKind::Tag => refs::base_tags_path(store.location().path()),
        RefKind::Branch => refs::base_branches_contents_path(store.location().path()),
    };
    let objects = &store.access.store.inner;
    let files = objects.list_with_delimiter(Some(&folder)).await?.objects;
    let names = files.iter().filter_map(|file| {
        let stem = file.location.filename()?.strip_suffix(".json")?;
        let name = percent_decode_str(stem).decode_utf8().ok()?;
        kind.check(&name).is_ok().then(|| name.into_owned())
    });
    Ok(names.collect())
}

pub async fn read_ref<T: DeserializeOwned>(
    store: &DatasetStore,
    kind: RefKind,
    name: &str,
) -> Result<Option<T>> {
    let file = store.access.store.inner.get(&ref_path(store, kind, name)).await;
    let Some(file) = found(file.map_err(Into::into))? else {
        return Ok(None);
    };
    let damaged = || {
        Error::InvalidState(format!(
            "the file of {} {name:?} is damaged; delete and create it again",
            kind.noun()
        ))
    };
    if file.meta.size > LARGEST_REF_BYTES {
        return Err(damaged());
    }
    let contents = serde_json::from_slice(&file.bytes().await?);
    contents.map(Some).map_err(|_| damaged())
}

pub async fn has_ref(store: &DatasetStore, kind: RefKind, name: &str) -> Result<bool> {
    Ok(store.access.store.exists(&ref_path(store, kind, name)).await?)
}

pub async fn remove_ref(store: &DatasetStore, kind: RefKind, name: &str) -> Result<()> {
    let deleted = store.access.store.inner.delete(&ref_path(store, kind, name)).await;
    found(deleted.map_err(Into::into)).map(drop)
}

/// One page of tags or branches by name. Only the files of that page are read.
pub async fn list_refs<T: DeserializeOwned>(
    store: &DatasetStore,
    kind: RefKind,
    paging: &Paging,
) -> Result<Page<(String, T)>> {
    let names = ref_names(store, kind).await?;
    let page = paging.sorted_page(names.into_iter().map(|name| (name, ())).collect());
    let reads = stream::iter(page.items).map(|(name, ())| async move {
        let contents = read_ref(store, kind, &name).await?;
        Ok::<_, Error>(contents.map(|contents| (name, contents)))
    });
    let found: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
    Ok(Page { items: found.into_iter().flatten().collect(), token: page.token })
}

pub async fn read_tag(store: &DatasetStore, name: &str) -> Result<TagContents> {
    RefKind::Tag.check(name)?;
    let tag = read_ref(store, RefKind::Tag, name).await?;
    tag.ok_or_else(|| RefKind::Tag.not_found(name))
}

pub async fn create_tag(_store: &DatasetStore, name: &str, at: &Dataset) -> Result<()> {
    RefKind::Tag.check_new(name)?;
    match at.tags().create(name, at.version_id()).await {
        Err(lance::Error::RefConflict { .. }) => Err(Error::TagExists(name.into())),
        outcome => Ok(outcome?),
    }
}

pub async fn move_tag(store: &DatasetStore, name: &str, to: &Dataset) -> Result<()> {
    read_tag(store, name).await?;
    let moved = found(to.tags().update(name, to.version_id()).await)?;
    moved.ok_or_else(|| RefKind::Tag.not_found(name))
}

pub async fn delete_tag(store: &DatasetStore, name: &str) -> Result<()> {
    RefKind::Tag.check(name)?;
    if !has_ref(store, RefKind::Tag, name).await? {
        return Err(RefKind::Tag.not_found(name));
    }
    remove_ref(store, RefKind::Tag, name).await
}
