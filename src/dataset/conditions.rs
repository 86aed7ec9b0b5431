//! Conditions on a commit, checked on the very manifest that Lance is about to write.
//!
//! Lance rebases a commit over those that came first. A guard sees the outcome, and can refuse it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use lance::Dataset;
use lance_core::datatypes::{Field, Schema};
use lance_io::object_store::ObjectStore;
use lance_table::format::{self, Fragment, IndexMetadata, Manifest};
use lance_table::io::commit::{
    CommitError, CommitHandler, ManifestLocation, ManifestNamingScheme, ManifestWriter,
};
use object_store::path::Path;

use super::schema::difference;
use super::store::DatasetStore;
use crate::error::{Conflict, Error, Result};
use crate::format::{SEALED_FLAG, SEALED_KEY};
use crate::storage::LanceAccess;

/// Lance's id for a column of a data file that the schema no longer has.
const DROPPED: i32 = -2;

#[derive(Debug, Clone, Default)]
pub struct CommitConditions {
    /// The schema that the new version must have.
    pub schema: Option<Schema>,
    /// Whether its fields are first given the ids and the order that they have in `schema`.
    pub renumbers: bool,
    /// Whether the commit must directly follow the version that it was made for.
    pub exact: bool,
    /// Keys to set in the dataset's config.
    pub notes: HashMap<String, String>,
    pub seal: Option<Seal>,
}

/// Who is kept from writing after a sealed version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seal {
    Server,
    Everyone,
}

pub fn is_sealed(manifest: &Manifest) -> bool {
    manifest.config.contains_key(SEALED_KEY)
}

impl CommitConditions {
    pub fn handler(&self, base: u64) -> Arc<dyn CommitHandler> {
        Arc::new(ConditionalHandler { guard: self.clone(), last: AtomicU64::new(base) })
    }

    fn apply(&self, manifest: &mut Manifest, indices: &mut [IndexMetadata]) -> Result<()> {
        if is_sealed(manifest) {
            return Err(Error::Conflict(Conflict::Sealed));
        }
        if let Some(schema) = &self.schema {
            if self.renumbers {
                renumber(manifest, indices, schema);
            }
            if difference(&manifest.schema, schema).is_some() {
                return Err(Error::Conflict(Conflict::LayoutChanging));
            }
        }
        manifest.config.extend(self.notes.clone());
        if let Some(seal) = self.seal {
            manifest.config.insert(SEALED_KEY.into(), "true".into());
            manifest.writer_feature_flags |= if seal == Seal::Everyone { SEALED_FLAG } else { 0 };
        }
        Ok(())
    }
}

/// A copy of a version of the main branch, for Lance to change under a guard.
pub async fn open_with_conditions(
    store: &DatasetStore,
    base: &Dataset,
    guard: &CommitConditions,
) -> Result<Dataset> {
    store.location().require_conditional_writes().await?;
    let version = base.version_id();
    let builder = store.access.builder().with_commit_handler(guard.handler(version));
    let dataset = Box::pin(builder.with_version(version).load()).await?;
    store.confine(dataset.manifest()).map(|()| dataset)
}

#[derive(Debug)]
struct ConditionalHandler {
    guard: CommitConditions,
    /// The base, or this handler's latest commit: compaction makes two.
    last: AtomicU64,
}

#[async_trait]
impl CommitHandler for ConditionalHandler {
    async fn commit(
        &self,
        manifest: &mut Manifest,
        mut indices: Option<Vec<IndexMetadata>>,
        base: &Path,
        store: &ObjectStore,
        writer: ManifestWriter,
        naming: ManifestNamingScheme,
        transaction: Option<format::Transaction>,
    ) -> Result<ManifestLocation, CommitError> {
        let refuse = |error: Error| CommitError::OtherError(lance::Error::io_source(error.into()));
        if self.guard.exact && manifest.version != self.last.load(Ordering::Relaxed) + 1 {
            return Err(refuse(Error::Conflict(Conflict::StaleBase)));
        }
        self.guard.apply(manifest, indices.as_deref_mut().unwrap_or_default()).map_err(refuse)?;
        let handler = LanceAccess::commit_handler();
        let done =
            handler.commit(manifest, indices, base, store, writer, naming, transaction).await?;
        self.last.store(done.version, Ordering::Relaxed);
        Ok(done)
    }
}

/// The id that each field of `from` has in `to`, by its path.
pub fn id_map(from: &Schema, to: &Schema) -> HashMap<i32, i32> {
    fn walk(from: &[Field], to: &[Field], map: &mut HashMap<i32, i32>) {
        for field in from {
            if let Some(namesake) = to.iter().find(|other| other.name == field.name) {
                map.insert(field.id, namesake.id);
                walk(&field.children, &namesake.children, map);
            }
        }
    }
    let mut map = HashMap::new();
    walk(&from.fields, &to.fields, &mut map);
    map
}

/// Data files know their columns by position, so new ids take no rewriting.
pub fn renumber_files(fragments: &mut [Fragment], map: &HashMap<i32, i32>) {
    let new_id = |id: &i32| match map.get(id) {
        Some(new) => *new,
        None if map.values().any(|new| new == id) => DROPPED,
        None => *id,
    };
    for file in fragments.iter_mut().flat_map(|fragment| &mut fragment.files) {
        file.fields = file.fields.iter().map(new_id).collect();
    }
}

/// Gives a schema the ids of `map` and the order of `like`.
pub fn renumber_schema(schema: &mut Schema, like: &Schema) {
    fn walk(fields: &mut [Field], map: &HashMap<i32, i32>) {
        for field in fields {
            for id in [&mut field.id, &mut field.parent_id] {
                *id = map.get(id).copied().unwrap_or(*id);
            }
            walk(&mut field.children, map);
        }
    }
    let map = id_map(schema, like);
    walk(&mut schema.fields, &map);
    schema.fields.sort_by_key(|field| like.fields.iter().position(|it| it.name == field.name));
}

fn renumber(manifest: &mut Manifest, indices: &mut [IndexMetadata], like: &Schema) {
    let map = id_map(&manifest.schema, like);
    renumber_schema(&mut manifest.schema, like);
    renumber_files(Arc::make_mut(&mut manifest.fragments).as_mut_slice(), &map);
    for id in indices.iter_mut().flat_map(|it| it.fields.iter_mut().chain(&mut it.covering_fields))
    {
        *id = map.get(id).copied().unwrap_or(*id);
    }
    if let Some(highest) = &mut manifest.max_allocated_field_id {
        *highest = like.max_field_id().unwrap_or(0).max(*highest);
    }
}
