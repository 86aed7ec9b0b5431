//! Holding the catalog against its storage. Finding a problem changes nothing.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::io::commit::VERSIONS_DIR;
use serde::Serialize;

use crate::auth::Role;
use crate::catalog::{self, Catalog, Claim, TableHandle, is_anchor, is_random_folder, v1_name};
use crate::dataset::Revision;
use crate::error::{Error, Result};
use crate::format::{MOUNT_KEY, STATE_DIR};
use crate::id::DELIMITER;
use crate::manifest::{Kind, MANIFEST_DIR};
use crate::partition::{Layout, groups};
use crate::runtime::try_map_concurrently;
use crate::storage::Location;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    Orphan,
    Missing,
    SchemaDrift,
    MisplacedRows,
    Unreadable,
}

impl fmt::Display for Problem {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(match self {
            Self::Orphan => "orphaned folder",
            Self::Missing => "missing dataset",
            Self::SchemaDrift => "schema drift",
            Self::MisplacedRows => "misplaced rows",
            Self::Unreadable => "unreadable",
        })
    }
}

#[derive(Serialize)]
pub struct Finding {
    pub problem: Problem,
    /// A table's id, or a folder's path from the root.
    pub name: String,
    pub advice: String,
}

impl Finding {
    fn unreadable(name: &str, cause: &Error) -> Self {
        Self { problem: Problem::Unreadable, name: name.into(), advice: cause.to_string() }
    }
}

/// Whether the root has a manifest, Pennon's own state or a V1 table.
pub async fn catalog_exists(catalog: &Catalog) -> Result<bool> {
    let (root, rows) = (catalog.storage.root(), catalog.manifest().latest().await?);
    Ok(root.child(MANIFEST_DIR).has_files().await?
        || root.child(STATE_DIR).has_files().await?
        || !catalog::list_v1_tables(catalog, &rows).await?.is_empty())
}

/// Calls `tick` after each dataset.
pub async fn check_catalog(catalog: &Arc<Catalog>, tick: &impl Fn()) -> Result<Vec<Finding>> {
    // Listed before the rows are read, so that a table made meanwhile is no orphan.
    let mut folders = subfolders(catalog.storage.root()).await?;
    let root = catalog.manifest().latest().await?;
    let (mut findings, mut handles, mut mounted) = (Vec::new(), Vec::new(), Vec::new());
    if Layout::is_recorded_in(root.metadata()) {
        for handle in catalog::all_handles(catalog, &catalog.root.view(root.clone())?)? {
            handles.push((handle.name()?, handle));
        }
    } else {
        for row in root.all(Kind::Table).filter(|row| !is_anchor(row)) {
            match catalog::plain_handle(catalog, row.clone(), Role::Reader) {
                Ok(handle) => handles.push((row.id().to_owned(), handle)),
                Err(cause) => findings.push(Finding::unreadable(row.id(), &cause)),
            }
        }
    }
    for row in root.all(Kind::Namespace) {
        let Some(folder) = row.property(MOUNT_KEY) else { continue };
        let location = catalog.storage.root().join(&folder)?;
        let inner = subfolders(&location).await?;
        match catalog.view_of(&folder).await.and_then(|view| catalog::all_handles(catalog, &view)) {
            Ok(found) => {
                let held: HashSet<_> = found.iter().map(|it| it.location.path()).collect();
                folders.extend(inner.into_iter().filter(|it| !held.contains(it.path())));
                for handle in found {
                    handles.push((format!("{}{DELIMITER}{}", row.id(), handle.name()?), handle));
                }
            }
            Err(cause) => findings.push(Finding::unreadable(row.id(), &cause)),
        }
        mounted.push(location);
    }

    let pending = catalog.tombstones.pending().await?;
    for folder in folders.iter().filter(|folder| !mounted.contains(folder)) {
        let claim = Claim::new(catalog.stored_location(folder), folder);
        let is_known = claim.overlap(&root).or(claim.overlap(&pending)).is_some();
        if !is_known && v1_name(&claim.stored).is_none() && is_leftover(folder).await? {
            let advice = "no table has it; register it, or remove it with --delete".into();
            findings.push(Finding { problem: Problem::Orphan, name: claim.stored, advice });
        }
    }
    let examined = try_map_concurrently(handles, |(name, handle)| async move {
        let outcome = check_dataset(&handle).await;
        tick();
        Ok(match outcome {
            Ok(found) => found.map(|(problem, advice)| Finding { problem, name, advice }),
            Err(cause) => Some(Finding::unreadable(&name, &cause)),
        })
    });
    findings.extend(examined.await?.into_iter().flatten());
    Ok(findings)
}

/// Deletes a folder that [`Catalog::check`] has just called an orphan.
pub async fn delete_orphan(catalog: &Catalog, name: &str) -> Result<()> {
    catalog.storage.root().join(name)?.delete_all().await
}

/// Whether a folder is one that Pennon could have left: a dataset, the start of one, or a
/// partitioned namespace. Any other is someone else's, perhaps a whole root.
async fn is_leftover(folder: &Location) -> Result<bool> {
    let name = folder.path().filename().unwrap_or_default();
    if is_random_folder(name) {
        return Ok(folder.has_files().await? && !folder.child(STATE_DIR).has_files().await?);
    }
    folder.child(VERSIONS_DIR).has_files().await
}

async fn subfolders(parent: &Location) -> Result<Vec<Location>> {
    let listed = parent.store().list_with_delimiter(Some(parent.path())).await?.common_prefixes;
    let names = listed.iter().filter_map(|path| path.filename());
    names
        .filter(|name| ![MANIFEST_DIR, STATE_DIR].contains(name))
        .map(|it| parent.join(it))
        .collect()
}

async fn check_dataset(handle: &TableHandle) -> Result<Option<(Problem, String)>> {
    let Some(head) = handle.head().await? else {
        let advice = "it is lost, or was declared and never written; restore its files, or drop it";
        return Ok(Some((Problem::Missing, advice.into())));
    };
    if handle.partition_of.is_none() {
        return Ok(None);
    }
    let dataset = match handle.open(&Revision::default()).await {
        Err(Error::InvalidState(drift)) => return Ok(Some((Problem::SchemaDrift, drift))),
        opened => opened?.unwrap_or(head),
    };
    let (_, partition) = handle.partition()?;
    let columns: BTreeSet<_> = partition.spec.columns().collect();
    if columns.is_empty() {
        return Ok(None);
    }
    let mut batches = dataset.scan().project(&Vec::from_iter(columns))?.try_into_stream().await?;
    let mut strays = 0;
    while let Some(batch) = batches.try_next().await? {
        let groups = groups(partition.spec, &batch)?.into_iter();
        strays += groups.filter(|it| it.0 != partition.values).map(|it| it.1.len()).sum::<usize>();
    }
    let advice = format!(
        "{strays} rows have another partition's keys; delete them, or evolve and repartition"
    );
    Ok((strays > 0).then_some((Problem::MisplacedRows, advice)))
}
