//! CreateTable and InsertIntoTable.
//!
//! Rows are written before any row of a manifest is, so an upload that fails or is cut off leaves
//! the catalog as it was.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::commit::{begin_write, being_created};
use super::fanout_writer::{FanoutWriter, Written};
use super::partition_writer::Change;
use crate::auth::{Role, Scope};
use crate::catalog::{
    self, Catalog, CreateMode, Properties, Resolved, TableHandle, Target, check_properties,
    random_folder, set_properties,
};
use crate::dataset::{PendingCommit, Revision, Rows, WriteMode};
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::Entry;

pub struct Inserted {
    pub rows: u64,
    /// The new version, if the target is one dataset.
    pub version: Option<u64>,
}

/// Gives the table and its version. A table that is only declared counts as absent.
pub async fn create_table(
    catalog: &Arc<Catalog>,
    scope: &Scope,
    id: Id,
    mode: CreateMode,
    properties: Properties,
    rows: Rows,
) -> Result<(TableHandle, u64)> {
    check_properties(&properties)?;
    let write_mode =
        if mode == CreateMode::Overwrite { WriteMode::Overwrite } else { WriteMode::Create };
    let (manifest, outcome) = match catalog::resolve_id(catalog, scope, &id, Role::Writer).await? {
        Resolved::Plain(root) => {
            let role = scope.require(Role::Writer, id.parent(), &id)?;
            catalog.limits.check_name(id.name())?;
            let outcome = match catalog::find_table(catalog, &root, &id).await? {
                Some(row) => {
                    write_plain_table(
                        catalog,
                        catalog::plain_handle(catalog, row, role)?,
                        write_mode,
                        rows,
                    )
                    .await
                }
                None => create_plain_table(catalog, &id, role, write_mode, &properties, rows).await,
            };
            (catalog.manifest().clone(), outcome)
        }
        Resolved::Partitioned(mounted) => {
            let manifest = mounted.view.manifest.clone();
            let target =
                catalog::partitioned_target(catalog, scope, id.clone(), mounted, Role::Writer)
                    .await?;
            (manifest, create_partition(&target, write_mode, &properties, rows).await)
        }
    };
    match outcome {
        Ok((handle, version)) => {
            Ok((set_properties(&manifest, handle, properties).await?, version))
        }
        Err(Error::Conflict(_)) if mode == CreateMode::Create => {
            Err(Error::TableExists(id.to_string()))
        }
        Err(conflict @ Error::Conflict(_)) if mode == CreateMode::ExistOk => {
            let handle = catalog::resolve_target(catalog, scope, id, Role::Writer)
                .await?
                .single_handle()?
                .clone();
            let dataset = handle.open(&Revision::default()).await?.ok_or(conflict)?;
            Ok((handle, dataset.version_id()))
        }
        Err(error) => Err(error),
    }
}

pub async fn create_plain_table(
    catalog: &Catalog,
    id: &Id,
    role: Role,
    mode: WriteMode,
    properties: &Properties,
    rows: Rows,
) -> Result<(TableHandle, u64)> {
    let row =
        Entry::table(&id.to_string(), &random_folder(&id.to_string())).with_properties(properties);
    let scratch = catalog::plain_handle(catalog, row.clone(), role)?;
    let mut pending = PendingCommit::new(scratch.store()?, None, mode);
    let placed = async {
        pending.write(rows).await?;
        let named = catalog::unused_v1_folder(catalog, id).await?;
        let row = match catalog::add_table(catalog, id, row, named).await {
            Err(Error::TableExists(_)) if mode == WriteMode::Create => return Err(being_created()),
            Err(Error::TableExists(_)) => {
                catalog::require_table(catalog, &*catalog.manifest().latest().await?, id).await?
            }
            added => added?,
        };
        let handle = catalog::plain_handle(catalog, row, role)?;
        pending.move_to(handle.store()?).await.map(|()| handle)
    };
    match placed.await {
        Ok(handle) => Ok((handle, commit_if_live(catalog, pending).await?)),
        Err(error) => {
            pending.abandon().await;
            Err(error)
        }
    }
}

async fn write_plain_table(
    catalog: &Catalog,
    handle: TableHandle,
    mode: WriteMode,
    rows: Rows,
) -> Result<(TableHandle, u64)> {
    let mut pending = begin_write(&handle, &Revision::default(), mode).await?;
    pending.write(rows).await?;
    Ok((handle, commit_if_live(catalog, pending).await?))
}

/// Commits a draft, unless its table was dropped while the rows were arriving.
pub async fn commit_if_live(catalog: &Catalog, pending: PendingCommit) -> Result<u64> {
    let refusal = match catalog::is_live(catalog, pending.location()).await {
        Ok(true) => return Ok(pending.commit_or_abandon().await?.version_id()),
        Ok(false) => catalog::dropped(),
        Err(error) => error,
    };
    pending.abandon().await;
    Err(refusal)
}

async fn write_rows(
    target: &Target,
    branch: &Revision,
    mode: WriteMode,
    properties: &Properties,
    rows: Rows,
) -> Result<Vec<Written>> {
    let partitioned = target.for_writing()?;
    let is_atomic = partitioned.view.layout.settings.atomic;
    let (change, mode) = match mode {
        WriteMode::Overwrite if is_atomic || target.is_virtual() => {
            (Change::Replace, WriteMode::Append)
        }
        WriteMode::Create if is_atomic => (Change::Create, WriteMode::Append),
        _ => (Change::Append, mode),
    };
    let mut router = FanoutWriter::new(target, &change)?;
    (router.branch, router.mode, router.properties) = (branch.clone(), mode, properties.clone());
    match partitioned.full(&target.id, target.role) {
        Ok(values) => router.require(values).await?,
        Err(refusal) if !branch.is_latest() => return Err(refusal),
        Err(_) => {}
    }
    Box::pin(router.write(Some(rows))).await
}

pub async fn insert(
    target: &Target,
    branch: &Revision,
    mode: WriteMode,
    rows: Rows,
) -> Result<Inserted> {
    if target.partitioned.is_some() {
        let written = write_rows(target, branch, mode, &Properties::new(), rows).await?;
        let only = written.first().filter(|_| !target.is_virtual());
        return Ok(Inserted {
            rows: written.iter().map(|handle| handle.counts.inserted).sum(),
            version: only.map(|handle| handle.version),
        });
    }
    let mut pending = begin_write(target.single_handle()?, branch, mode).await?;
    pending.write(rows).await?;
    Ok(Inserted {
        rows: pending.num_rows() as u64,
        version: Some(commit_if_live(&target.catalog, pending).await?),
    })
}

/// Gives an unwritten table or partition its first version, unless another request does.
pub async fn write_empty(target: &Target, schema: SchemaRef) -> Result<TableHandle> {
    let Some(partitioned) = &target.partitioned else {
        return match write_plain_table(
            &target.catalog,
            target.single_handle()?.clone(),
            WriteMode::Create,
            Rows::of(schema, Vec::new()),
        )
        .await
        {
            Ok(_) | Err(Error::Conflict(_)) => target.single_handle().cloned(),
            Err(error) => Err(error),
        };
    };
    let rows = Rows::of(partitioned.view.layout.arrow_schema.clone(), Vec::new());
    Ok(create_partition(target, WriteMode::Append, &Properties::new(), rows).await?.0)
}

async fn create_partition(
    target: &Target,
    mode: WriteMode,
    properties: &Properties,
    rows: Rows,
) -> Result<(TableHandle, u64)> {
    target.partitioned()?.full(&target.id, target.role)?;
    let written = write_rows(target, &Revision::default(), mode, properties, rows).await?;
    let written = written.into_iter().find(|written| !written.handle.is_of_older_spec());
    let written = written.ok_or_else(|| Error::internal("a full selector wrote no partition"))?;
    Ok((written.handle, written.version))
}
