//! Tags, and what they share with branches: each is a small JSON file in Lance's `_refs` folder.
//!
//! A client can put anything there, so a file that makes no sense is reported as the table's fault
//! and can always be deleted.

use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::refs::{self, TagContents};
use object_store::ObjectStoreExt;
use object_store::path::{Path, PathPart};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::store::{Table, found};
use crate::error::{Error, Result};
use crate::page::{Page, Paging};

/// A name becomes a file name, which has 255 bytes for it, its ending and a temporary suffix.
const LONGEST_NAME: usize = 240;
const LARGEST_REF_BYTES: u64 = 1 << 20;
pub const READS_AT_ONCE: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefKind {
    Tag,
    Branch,
}

impl RefKind {
    fn noun(self) -> &'static str {
        match self {
            Self::Tag => "tag",
            Self::Branch => "branch",
        }
    }

    fn refuse(self, name: &str, fault: &str) -> Error {
        Error::invalid(format!("{name:?} cannot name a {}: {fault}", self.noun()))
    }

    /// Refuses a name that no tag or branch can have.
    pub fn check(self, name: &str) -> Result<()> {
        if PathPart::from(name).as_ref().len() > LONGEST_NAME {
            return Err(Error::invalid(format!(
                "the name of a {} takes up to {LONGEST_NAME} bytes, with `/` and all that is not ASCII percent-encoded",
                self.noun()
            )));
        }
        let checked = match self {
            Self::Tag => refs::check_valid_tag(name),
            Self::Branch => refs::check_valid_branch(name),
        };
        match checked {
            Err(lance::Error::InvalidRef { message }) => Err(self.refuse(name, &message)),
            _ if name.split('/').any(|part| part == ".") => {
                Err(self.refuse(name, "`.` is not a folder of its own"))
            }
            other => Ok(other?),
        }
    }

    /// Also refuses the names that Lance would take and then trip over.
    pub fn check_new(self, name: &str) -> Result<()> {
        self.check(name)?;
        match self {
            Self::Tag if !name.is_ascii() => {
                Err(self.refuse(name, "Lance lists only tags that are ASCII"))
            }
            Self::Branch if name.split('/').skip(1).any(is_lance_folder) => Err(self.refuse(
                name,
                "`data` or a leading `_` after a `/` would put it among the files of another",
            )),
            _ => Ok(()),
        }
    }

    pub fn not_found(self, name: &str) -> Error {
        let message = format!("the table has no {} {name:?}", self.noun());
        match self {
            Self::Tag => Error::TagNotFound(message),
            Self::Branch => Error::BranchNotFound(message),
        }
    }
}

/// Whether Lance keeps files of a dataset in a folder of this name.
pub fn is_lance_folder(name: &str) -> bool {
    name == "data" || name.starts_with('_')
}

impl Table {
    pub fn ref_path(&self, kind: RefKind, name: &str) -> Path {
        match kind {
            RefKind::Tag => refs::tag_path(self.location().path(), name),
            RefKind::Branch => refs::branch_contents_path(self.location().path(), name),
        }
    }

    pub async fn ref_names(&self, kind: RefKind) -> Result<Vec<String>> {
        let folder = match kind {
            RefKind::Tag => refs::base_tags_path(self.location().path()),
            RefKind::Branch => refs::base_branches_contents_path(self.location().path()),
        };
        let store = &self.access.store.inner;
        let files = store.list_with_delimiter(Some(&folder)).await?.objects;
        let names = files.iter().filter_map(|file| {
            let stem = file.location.filename()?.strip_suffix(".json")?;
            let name = percent_decode_str(stem).decode_utf8().ok()?;
            kind.check(&name).is_ok().then(|| name.into_owned())
        });
        Ok(names.collect())
    }

    pub async fn read_ref<T: DeserializeOwned>(
        &self,
        kind: RefKind,
        name: &str,
    ) -> Result<Option<T>> {
        let file = self.access.store.inner.get(&self.ref_path(kind, name)).await;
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

    pub async fn has_ref(&self, kind: RefKind, name: &str) -> Result<bool> {
        Ok(self.access.store.exists(&self.ref_path(kind, name)).await?)
    }

    pub async fn remove_ref(&self, kind: RefKind, name: &str) -> Result<()> {
        let deleted = self.access.store.inner.delete(&self.ref_path(kind, name)).await;
        found(deleted.map_err(Into::into)).map(drop)
    }

    /// One page of tags or branches by name. Only the files of that page are read.
    pub async fn refs<T: DeserializeOwned>(
        &self,
        kind: RefKind,
        paging: &Paging,
    ) -> Result<Page<(String, T)>> {
        let names = self.ref_names(kind).await?;
        let page = paging.sort_and_cut(names.into_iter().map(|name| (name, ())).collect());
        let reads = stream::iter(page.items).map(|(name, ())| async move {
            let contents = self.read_ref(kind, &name).await?;
            Ok::<_, Error>(contents.map(|contents| (name, contents)))
        });
        let found: Vec<_> = reads.buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Page { items: found.into_iter().flatten().collect(), token: page.token })
    }

    pub async fn tag(&self, name: &str) -> Result<TagContents> {
        RefKind::Tag.check(name)?;
        let tag = self.read_ref(RefKind::Tag, name).await?;
        tag.ok_or_else(|| RefKind::Tag.not_found(name))
    }

    pub async fn create_tag(&self, name: &str, at: &Dataset) -> Result<()> {
        RefKind::Tag.check_new(name)?;
        match at.tags().create(name, at.version_id()).await {
            Err(lance::Error::RefConflict { .. }) => Err(Error::TagExists(name.into())),
            outcome => Ok(outcome?),
        }
    }

    pub async fn move_tag(&self, name: &str, to: &Dataset) -> Result<()> {
        self.tag(name).await?;
        let moved = found(to.tags().update(name, to.version_id()).await)?;
        moved.ok_or_else(|| RefKind::Tag.not_found(name))
    }

    pub async fn delete_tag(&self, name: &str) -> Result<()> {
        RefKind::Tag.check(name)?;
        if !self.has_ref(RefKind::Tag, name).await? {
            return Err(RefKind::Tag.not_found(name));
        }
        self.remove_ref(RefKind::Tag, name).await
    }
}
