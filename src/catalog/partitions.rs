//! The life of a partition: created exactly once under any race.

use datafusion::scalar::ScalarValue;

use super::Catalog;
use super::folder_names::fresh_folder;
use super::handle::TableHandle;
use super::mount::{NamespaceView, is_mounted};
use super::properties::Properties;
use super::target::Target;
use crate::error::{Conflict, Error, Result};
use crate::format::{CLOSED_KEY, MOUNTED_AT_KEY};
use crate::limits::{Limits, within};
use crate::manifest::{Entry, Snapshot};
use crate::partition::{Layout, tree};

/// The values of a partition of the newest spec, and the row that it gets if it is new.
pub type Proposal = (Vec<ScalarValue>, Entry);

/// A row for a partition that the view lacks, at a folder that nothing else uses.
pub fn propose_partition(
    catalog: &Catalog,
    view: &NamespaceView,
    values: &[ScalarValue],
) -> Result<Entry> {
    for value in values {
        catalog.limits.check_value(&crate::partition::value::exact_text(value)?)?;
    }
    let leaf = tree::plan(&view.snapshot, &view.layout.newest, values, None).pop();
    let leaf = leaf.ok_or_else(|| Error::internal("a plan without a leaf"))?;
    let folder = fresh_folder(leaf.id());
    Ok(leaf.with_location(&folder))
}

/// Creates partitions in one commit. Gives the row of each: the proposed one, or that of a
/// request that came first.
pub async fn create_partitions(
    catalog: &Catalog,
    view: &NamespaceView,
    proposals: Vec<Proposal>,
) -> Result<Vec<Entry>> {
    let (layout, limits) = (view.layout.clone(), catalog.limits);
    let create = view.manifest.commit(move |edit| {
        let mut rows = Vec::new();
        for (values, proposed) in &proposals {
            rows.push(match tree::get(edit, &layout.newest, values)? {
                Some(row) => row.clone(),
                None => tree::insert(edit, &layout.newest, values, proposed)?,
            });
        }
        require_room(edit, &layout, &limits).map(|()| rows)
    });
    let outcome = create.await;
    // A drop deletes the version that closed the manifest, and a slow commit can then take
    // its number. The namespace's row has gone by that time.
    let folder = view.manifest.root().relative_to(catalog.storage.root());
    if let Some(folder) = folder.filter(|folder| !folder.is_empty())
        && let Some(namespace) = view.snapshot.metadata().get(MOUNTED_AT_KEY)
        && !is_mounted(&*catalog.manifest().latest().await?, folder, &view.snapshot)
    {
        return Err(Error::NamespaceNotFound(namespace.clone()));
    }
    outcome
}

/// Stops partitions from being created, unless there are some. This is what makes a drop with
/// `Restrict` safe, since the namespace's row and its partitions are in different manifests.
pub async fn close_if_empty(catalog: &Catalog, folder: &str, object_id: &str) -> Result<()> {
    let (mount, object_id) = (catalog.mounts.at(folder)?, object_id.to_owned());
    let close = mount.manifest.commit(move |edit| {
        if tree::count(edit) > 0 {
            return Err(Error::NamespaceNotEmpty(object_id.clone()));
        }
        edit.set_metadata(CLOSED_KEY, "true");
        Ok(())
    });
    close.await
}

/// Refuses a commit that added partitions under `layout`, if the namespace cannot take them.
pub fn require_room(edited: &Snapshot, layout: &Layout, limits: &Limits) -> Result<()> {
    if edited.metadata().contains_key(CLOSED_KEY) || edited.metadata().is_empty() {
        return Err(Error::conflict(
            "this namespace is being dropped; drop it again and create it anew",
        ));
    }
    if !layout.is_current(edited.metadata())? {
        return Err(Error::Conflict(Conflict::LayoutChanging));
    }
    within(
        "partitions in a namespace",
        tree::count(edited),
        limits.max_partitions,
        "--max-partitions",
    )
}

pub async fn declare_partition(target: &Target, properties: &Properties) -> Result<TableHandle> {
    let partitioned = target.for_writing()?;
    let values = partitioned.full(&target.id, target.role)?;
    let proposed =
        propose_partition(&target.catalog, &partitioned.view, &values)?.with_properties(properties);
    target.handle_for(values.clone(), &proposed)?.require_direct_writes()?;
    let rows = create_partitions(
        &target.catalog,
        &partitioned.view,
        vec![(values.clone(), proposed.clone())],
    )
    .await?;
    match rows.first().filter(|row| row.location() == proposed.location()) {
        Some(row) => target.handle_for(values, row),
        None => Err(Error::TableExists(target.id.to_string())),
    }
}
