//! Tags on a target. On a virtual table a tag is a snapshot of its partitions.
//!
//! Each partition gets a Lance tag, which keeps its version from being pruned. One commit to the
//! manifest then says which partitions, at which versions, the snapshot is.

use std::collections::BTreeMap;

use arrow::datatypes::DataType;
use lance::dataset::refs::TagContents;

use crate::catalog::{Part, Target, View, across, require_unchanged};
use crate::dataset::{self, RefKind, Revision, Shard};
use crate::error::{Error, Result};
use crate::maintenance::Task;
use crate::manifest::Entry;
use crate::page::{Page, Paging};

/// A column of the manifest: JSON of the partition's version in each snapshot.
const SNAPSHOTS: &str = "pennon_snapshots";

/// What a tag points at.
pub struct Tag {
    pub branch: Option<String>,
    pub version: u64,
    pub manifest_size: usize,
}

impl From<TagContents> for Tag {
    fn from(tag: TagContents) -> Self {
        Self { branch: tag.branch, version: tag.version, manifest_size: tag.manifest_size }
    }
}

pub fn snapshots_of(row: &Entry) -> BTreeMap<String, u64> {
    let text = row.column(SNAPSHOTS).and_then(|value| value.try_as_str()?);
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

/// Refuses to remove rows that a snapshot holds.
pub fn require_in_no_snapshot(row: &Entry) -> Result<()> {
    snapshots_of(row).keys().next().map_or(Ok(()), |tag| Err(held_by(&format!("tag {tag:?}"))))
}

pub fn held_by(reference: &str) -> Error {
    Error::InvalidState(format!("the {reference} still holds these rows; delete it first"))
}

impl Target {
    /// The selected partitions that are in a snapshot, each with its version there.
    fn members(&self, tag: &str) -> Result<Vec<(Part, u64)>> {
        let member =
            |part: Part| snapshots_of(&part.entry).get(tag).map(|version| (part, *version));
        let members: Vec<_> = self.parts(None)?.into_iter().filter_map(member).collect();
        if members.is_empty() {
            return Err(RefKind::Tag.not_found(tag));
        }
        Ok(members)
    }

    pub async fn open_snapshot(&self, tag: &str) -> Result<Vec<(Part, Shard)>> {
        let open = |(part, version): (Part, u64)| async move {
            let shard = part.shard(part.written(&Revision::at(version)).await?);
            Ok((part, shard))
        };
        let opened = across(self.members(tag)?, open).await?;
        let mut neighbours = opened.iter().zip(opened.iter().skip(1));
        if neighbours
            .any(|(a, b)| dataset::difference(a.1.dataset.schema(), b.1.dataset.schema()).is_some())
        {
            return Err(Error::InvalidState(format!(
                "snapshots named {tag:?} were taken with different schemas; read each by its own selector"
            )));
        }
        Ok(opened)
    }

    fn snapshot_tag(&self) -> Tag {
        Tag { branch: None, version: self.nominal_version(), manifest_size: 0 }
    }

    pub async fn tags(&self, paging: &Paging) -> Result<Page<(String, Tag)>> {
        if !self.is_virtual() {
            let page = self.whole()?.table()?.refs::<TagContents>(RefKind::Tag, paging).await?;
            return Ok(page.map(|(name, tag)| (name, tag.into())));
        }
        // The name of a snapshot of a shared partition may be about someone else.
        let own = self.parts(None)?.into_iter().filter(|part| part.role.is_some());
        let names = own.flat_map(|part| snapshots_of(&part.entry).into_keys());
        Ok(paging.sort_and_cut(names.map(|name| (name, self.snapshot_tag())).collect()))
    }

    pub async fn tag(&self, name: &str) -> Result<Tag> {
        if self.is_virtual() {
            return self.members(name).map(|_| self.snapshot_tag());
        }
        Ok(self.whole()?.table()?.tag(name).await?.into())
    }

    pub async fn create_tag(&self, name: &str, at: &Revision) -> Result<()> {
        if !self.is_virtual() || at.branch.is_some() {
            let part = self.whole()?;
            let dataset = part.to_name(at).await?;
            return part.table()?.create_tag(name, &dataset).await;
        }
        if self.members(name).is_ok() {
            return Err(Error::TagExists(name.into()));
        }
        self.take_snapshot(name).await
    }

    pub async fn move_tag(&self, name: &str, to: &Revision) -> Result<()> {
        if self.is_virtual() && to.branch.is_none() {
            self.members(name)?;
            return self.take_snapshot(name).await;
        }
        let part = self.whole()?;
        if snapshots_of(&part.entry).contains_key(name) {
            return Err(Error::InvalidState(format!(
                "tag {name:?} is part of a snapshot; move it on the virtual table that has it"
            )));
        }
        let dataset = part.to_name(to).await?;
        part.table()?.move_tag(name, &dataset).await
    }

    pub async fn delete_tag(&self, name: &str) -> Result<()> {
        let mut parts = self.whole_parts()?;
        parts.iter().try_for_each(Part::require_unpinned)?;
        let members = self.members(name);
        if let Ok(members) = &members {
            let versions = members.iter().map(|(part, _)| (part.entry.clone(), None)).collect();
            record(&self.partitioned()?.view, name, versions).await?;
        }
        if self.is_virtual() {
            parts = members?.into_iter().map(|(part, _)| part).collect();
        }
        let delete = |part: Part| async move {
            match part.table()?.delete_tag(name).await {
                Err(Error::TagNotFound(_)) if snapshots_of(&part.entry).contains_key(name) => {
                    Ok(())
                }
                outcome => outcome,
            }
        };
        across(parts, delete).await.map(drop)
    }

    /// A Lance tag of this name that a partition has of its own is taken over.
    async fn take_snapshot(&self, name: &str) -> Result<()> {
        RefKind::Tag.check_new(name)?;
        self.whole_parts()?;
        let opened = self.open(None).await?;
        if opened.is_empty() {
            return Err(Error::InvalidState(
                "there is no partition to tag; insert rows first".into(),
            ));
        }
        let tag = |(part, shard): (Part, Shard)| async move {
            let table = part.table()?;
            match table.create_tag(name, &shard.dataset).await {
                Err(Error::TagExists(_)) => table.move_tag(name, &shard.dataset).await?,
                outcome => outcome?,
            }
            Ok((part.entry, Some(shard.dataset.version_id())))
        };
        let view = &self.partitioned()?.view;
        require_settled(&view.snapshot)?;
        record(view, name, across(opened, tag).await?).await
    }
}

fn require_settled(snapshot: &crate::manifest::Snapshot) -> Result<()> {
    Task::of(snapshot)?.map_or(Ok(()), |task| Err(task.under_way()))
}

/// Sets the version of each partition in a snapshot, or takes the partition out of it.
async fn record(view: &View, name: &str, versions: Vec<(Entry, Option<u64>)>) -> Result<()> {
    let name = name.to_owned();
    let commit = view.manifest.commit(move |edit| {
        edit.add_column(SNAPSHOTS, DataType::Utf8)?;
        for (known, version) in &versions {
            let row = require_unchanged(edit, known)?.clone();
            let mut all = snapshots_of(&row);
            all.remove(&name);
            if let Some(version) = version {
                require_settled(edit)?;
                all.insert(name.clone(), *version);
            }
            let text = (!all.is_empty()).then(|| serde_json::json!(all).to_string());
            edit.put(row.with_column(SNAPSHOTS, datafusion::scalar::ScalarValue::Utf8(text)))?;
        }
        Ok(())
    });
    commit.await
}
