//! CreateTable and InsertIntoTable.
//!
//! Rows are written before any row of a manifest is, so an upload that fails or is cut off leaves
//! the catalog as it was.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::commit::dropped;
use super::fanout_writer::{Router, Written};
use super::partition_writer::Change;
use crate::auth::{Role, Scope};
use crate::catalog::{
    self, Catalog, CreateMode, Part, Place, Properties, Target, check_properties, fresh_folder,
    require_unchanged,
};
use crate::dataset::{Draft, Revision, Rows, WriteMode};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::{Entry, Manifest};

pub struct Inserted {
    pub rows: u64,
    /// The new version, if the target is one dataset.
    pub version: Option<u64>,
}

impl Catalog {
    /// Gives the table and its version. A table that is only declared counts as absent.
    pub async fn create_table(
        self: &Arc<Self>,
        scope: &Scope,
        id: Id,
        mode: CreateMode,
        properties: Properties,
        rows: Rows,
    ) -> Result<(Part, u64)> {
        check_properties(&properties)?;
        let write_mode =
            if mode == CreateMode::Overwrite { WriteMode::Overwrite } else { WriteMode::Create };
        let (manifest, outcome) = match self.place(scope, &id, Role::Writer).await? {
            Place::Plain(root) => {
                let role = scope.require(Role::Writer, id.parent(), &id)?;
                self.limits.check_name(id.name())?;
                let outcome = match self.find_table(&root, &id).await? {
                    Some(row) => self.fill(self.plain_part(row, role)?, write_mode, rows).await,
                    None => self.create_plain(&id, role, write_mode, &properties, rows).await,
                };
                (self.manifest().clone(), outcome)
            }
            Place::Partitioned(mounted) => {
                let manifest = mounted.view.manifest.clone();
                let target =
                    self.partitioned_target(scope, id.clone(), mounted, Role::Writer).await?;
                (manifest, target.create_partition(write_mode, &properties, rows).await)
            }
        };
        match outcome {
            Ok((part, version)) => {
                Ok((set_properties(&manifest, part, properties).await?, version))
            }
            Err(Error::Conflict(_)) if mode == CreateMode::Create => {
                Err(Error::TableExists(id.to_string()))
            }
            Err(conflict @ Error::Conflict(_)) if mode == CreateMode::ExistOk => {
                let part = self.target(scope, id, Role::Writer).await?.whole()?.clone();
                let dataset = part.open(&Revision::default()).await?.ok_or(conflict)?;
                Ok((part, dataset.version_id()))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn create_plain(
        &self,
        id: &Id,
        role: Role,
        mode: WriteMode,
        properties: &Properties,
        rows: Rows,
    ) -> Result<(Part, u64)> {
        let row = Entry::table(&id.to_string(), &fresh_folder(&id.to_string()))
            .with_properties(properties);
        let scratch = self.plain_part(row.clone(), role)?;
        let mut draft = Draft::new(scratch.table()?, None, mode);
        let placed = async {
            draft.write(rows).await?;
            let named = self.unused_v1_folder(id).await?;
            let row = match self.add_table(id, row, named).await {
                Err(Error::TableExists(_)) if mode == WriteMode::Create => return Err(taken()),
                Err(Error::TableExists(_)) => {
                    self.require_table(&*self.manifest().latest().await?, id).await?
                }
                added => added?,
            };
            let part = self.plain_part(row, role)?;
            draft.move_to(part.table()?).await.map(|()| part)
        };
        match placed.await {
            Ok(part) => Ok((part, self.commit(draft).await?)),
            Err(error) => {
                draft.abandon().await;
                Err(error)
            }
        }
    }

    async fn fill(&self, part: Part, mode: WriteMode, rows: Rows) -> Result<(Part, u64)> {
        let mut draft = part.draft(&Revision::default(), mode).await?;
        draft.write(rows).await?;
        Ok((part, self.commit(draft).await?))
    }

    /// Commits a draft, unless its table was dropped while the rows were arriving.
    pub async fn commit(&self, draft: Draft) -> Result<u64> {
        let refusal = match self.is_live(draft.location()).await {
            Ok(true) => return draft.commit().await,
            Ok(false) => dropped(),
            Err(error) => error,
        };
        draft.abandon().await;
        Err(refusal)
    }
}

pub fn taken() -> Error {
    Error::Conflict("another request is creating this table; try again".into())
}

/// Gives a table that already had a row the properties of the request that wrote it.
pub async fn set_properties(
    manifest: &Manifest,
    mut part: Part,
    properties: Properties,
) -> Result<Part> {
    if properties.is_empty() || part.properties() == properties {
        return Ok(part);
    }
    let known = part.entry.clone();
    let update = manifest.commit(move |edit| {
        let row = match require_unchanged(edit, &known) {
            Err(Error::TableNotFound(_)) if is_v1(&known) => known.clone(),
            row => row?.clone(),
        };
        let row = row.with_properties(&properties);
        edit.put(row.clone()).map(|()| row)
    });
    part.entry = update.await?;
    Ok(part)
}

fn is_v1(entry: &Entry) -> bool {
    entry.location().and_then(catalog::v1_name) == Some(entry.id())
}

impl Part {
    /// Begins a write on top of the latest version of a branch.
    pub async fn draft(&self, branch: &Revision, mode: WriteMode) -> Result<Draft> {
        let draft = if self.home.is_some() && branch.is_latest() {
            let base = self.head().await?;
            base.as_deref().map(|base| self.require_changeable(base)).transpose()?;
            let mut draft = Draft::new(self.table()?, base, mode);
            draft.guard = self.guard(false);
            draft
        } else {
            self.require_direct_writes()?;
            Draft::new(self.table()?, self.open(branch).await?, mode)
        };
        if draft.base().is_some() && mode == WriteMode::Create {
            return Err(taken());
        }
        Ok(draft)
    }
}

impl Target {
    async fn write_rows(
        &self,
        branch: &Revision,
        mode: WriteMode,
        properties: &Properties,
        rows: Rows,
    ) -> Result<Vec<Written>> {
        let partitioned = self.for_writing()?;
        let is_atomic = partitioned.view.layout.settings.atomic;
        let (change, mode) = match mode {
            WriteMode::Overwrite if is_atomic || self.is_virtual() => {
                (Change::Replace, WriteMode::Append)
            }
            WriteMode::Create if is_atomic => (Change::Create, WriteMode::Append),
            _ => (Change::Append, mode),
        };
        let mut router = Router::new(self, &change)?;
        (router.branch, router.mode, router.properties) =
            (branch.clone(), mode, properties.clone());
        match partitioned.full(&self.id, self.role) {
            Ok(values) => router.require(values).await?,
            Err(refusal) if !branch.is_latest() => return Err(refusal),
            Err(_) => {}
        }
        Box::pin(router.write(Some(rows))).await
    }

    pub async fn insert(&self, branch: &Revision, mode: WriteMode, rows: Rows) -> Result<Inserted> {
        if self.partitioned.is_some() {
            let written = self.write_rows(branch, mode, &Properties::new(), rows).await?;
            let only = written.first().filter(|_| !self.is_virtual());
            return Ok(Inserted {
                rows: written.iter().map(|part| part.tally.inserted).sum(),
                version: only.map(|part| part.version),
            });
        }
        let mut draft = self.whole()?.draft(branch, mode).await?;
        draft.write(rows).await?;
        Ok(Inserted {
            rows: draft.num_rows() as u64,
            version: Some(self.catalog.commit(draft).await?),
        })
    }

    /// Gives an unwritten table or partition its first version, unless another request does.
    pub async fn write_empty(&self, schema: SchemaRef) -> Result<Part> {
        let Some(partitioned) = &self.partitioned else {
            return match self
                .catalog
                .fill(self.whole()?.clone(), WriteMode::Create, Rows::of(schema, Vec::new()))
                .await
            {
                Ok(_) | Err(Error::Conflict(_)) => self.whole().cloned(),
                Err(error) => Err(error),
            };
        };
        let rows = Rows::of(partitioned.view.layout.arrow_schema.clone(), Vec::new());
        Ok(self.create_partition(WriteMode::Append, &Properties::new(), rows).await?.0)
    }

    async fn create_partition(
        &self,
        mode: WriteMode,
        properties: &Properties,
        rows: Rows,
    ) -> Result<(Part, u64)> {
        self.partitioned()?.full(&self.id, self.role)?;
        let written = self.write_rows(&Revision::default(), mode, properties, rows).await?;
        let written = written.into_iter().find(|written| !written.part.is_of_older_spec());
        let written =
            written.ok_or_else(|| Error::internal("a full selector wrote no partition"))?;
        Ok((written.part, written.version))
    }
}
