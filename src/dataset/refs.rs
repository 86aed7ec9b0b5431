//! Tags, and what they share with branches: each is a small JSON file in Lance's `_refs` folder.
//!
//! A client can put anything there, so a file that makes no sense is reported as the table's fault
//! and can always be deleted.

use std::collections::{HashMap, HashSet};

use chrono::Utc;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::refs::{self, BranchContents, TagContents};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::collector::delete_files;
use super::fence::Fence;
use super::lance_compat::found;
use super::revision::{RefKind, Revision};
use super::safeguard::Safeguard;
use super::store::{DatasetStore, Put};
use crate::error::{Error, Result};
use crate::page::{Page, Paging};
use crate::runtime::{MAX_CONCURRENCY, try_map_concurrently};

const MAX_REF_BYTES: u64 = 1 << 20;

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
    if file.meta.size > MAX_REF_BYTES {
        return Err(damaged());
    }
    let contents = serde_json::from_slice(&file.bytes().await?);
    contents.map(Some).map_err(|_| damaged())
}

pub async fn has_ref(store: &DatasetStore, kind: RefKind, name: &str) -> Result<bool> {
    Ok(store.access.store.exists(&ref_path(store, kind, name)).await?)
}

pub async fn remove_ref(store: &DatasetStore, kind: RefKind, name: &str) -> Result<()> {
    delete_files(store, vec![ref_path(store, kind, name)]).await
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
    let found: Vec<_> = reads.buffered(MAX_CONCURRENCY).try_collect().await?;
    Ok(Page { items: found.into_iter().flatten().collect(), token: page.token })
}

pub async fn read_tag(store: &DatasetStore, name: &str) -> Result<TagContents> {
    RefKind::Tag.check(name)?;
    let tag = read_ref(store, RefKind::Tag, name).await?;
    tag.ok_or_else(|| RefKind::Tag.not_found(name))
}

/// Writes the file of a new tag or branch, and says whether the name was free.
pub async fn create_ref(
    store: &DatasetStore,
    kind: RefKind,
    name: &str,
    contents: &(impl Serialize + Sync),
) -> Result<bool> {
    let bytes = serde_json::to_vec_pretty(contents).map_err(Error::internal)?;
    Ok(matches!(
        store.put_if_absent(&ref_path(store, kind, name), bytes.into()).await?,
        Put::Stored(_)
    ))
}

/// The size of a version's manifest, which the file of a tag or branch notes.
pub async fn manifest_size(store: &DatasetStore, version: &Dataset) -> Result<usize> {
    let file = store.access.store.inner.head(&version.manifest_location().path).await;
    let file = found(file.map_err(Into::into))?;
    let file = file.ok_or_else(|| Revision::at(version.version_id()).not_found())?;
    file.size.try_into().map_err(Error::internal)
}

pub async fn create_tag(store: &DatasetStore, name: &str, at: &Dataset) -> Result<()> {
    RefKind::Tag.check_new(name)?;
    let now = Some(Utc::now());
    let contents = TagContents {
        branch: at.manifest().branch.clone(),
        version: at.version_id(),
        created_at: now,
        updated_at: now,
        manifest_size: manifest_size(store, at).await?,
        metadata: HashMap::new(),
    };
    let is_new = create_ref(store, RefKind::Tag, name, &contents).await?;
    is_new.then_some(()).ok_or_else(|| Error::TagExists(name.into()))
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

/// Every tag or every branch, with its name. A damaged one holds nothing, and is left out.
pub async fn all_refs<T: DeserializeOwned>(
    store: &DatasetStore,
    kind: RefKind,
) -> Result<Vec<(String, T)>> {
    let read = |name: String| async move {
        match read_ref(store, kind, &name).await {
            Err(Error::InvalidState(_)) => Ok(None),
            contents => Ok(contents?.map(|contents| (name, contents))),
        }
    };
    Ok(try_map_concurrently(ref_names(store, kind).await?, read)
        .await?
        .into_iter()
        .flatten()
        .collect())
}

/// The versions of the main branch that tags and branches hold, but for the one named in `except`.
pub async fn referenced_versions(
    store: &DatasetStore,
    except: Option<(RefKind, &str)>,
) -> Result<HashSet<u64>> {
    let (tags, branches) = tokio::try_join!(
        all_refs::<TagContents>(store, RefKind::Tag),
        all_refs::<BranchContents>(store, RefKind::Branch)
    )?;
    let mut versions = HashSet::new();
    for (name, tag) in tags {
        if tag.branch.is_none() && except != Some((RefKind::Tag, &name)) {
            versions.insert(tag.version);
        }
    }
    for (name, branch) in branches {
        if except != Some((RefKind::Branch, &name)) {
            // The lineage of a branch of a branch starts at a version of the main branch too.
            let origin = branch.identifier.version_mapping.first().map(|(version, _)| *version);
            versions.extend(if branch.parent_branch.is_none() {
                Some(branch.parent_version)
            } else {
                origin
            });
        }
    }
    Ok(versions)
}

/// Whether a version of the branch of `head` lies behind its fence, with nothing that holds it.
pub async fn is_collected(store: &DatasetStore, head: &Dataset, version: u64) -> Result<bool> {
    Ok(head.manifest().branch.is_none()
        && version < Fence::of(head.manifest()).collected_before
        && store.keeps(Safeguard::VersionFence)
        && !referenced_versions(store, None).await?.contains(&version))
}
