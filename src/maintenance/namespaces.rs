//! Finds partitioned namespaces and their partitions for work that has no request to resolve.
//!
//! A job names a namespace by its folder and a partition by the id of its manifest entry. Neither
//! holds a partition's values, so a job's record keeps nothing that an erasure should remove.

use std::sync::Arc;

use crate::catalog::{self, Catalog, NamespaceView, TableHandle};
use crate::error::Result;
use crate::format::MOUNT_KEY;
use crate::manifest::{Kind, Snapshot};
use crate::partition::{Layout, Selection, Selector, tree};
use crate::runtime::try_map_concurrently;

/// Every partitioned namespace. One that cannot be opened hides no other.
pub async fn partitioned_namespaces(catalog: &Catalog) -> Result<Vec<Result<NamespaceView>>> {
    let root = catalog.manifest().latest().await?;
    if Layout::is_recorded_in(root.metadata()) {
        return Ok(vec![catalog.root.view(root)]);
    }
    let folders = mounted_folders(root).await?;
    try_map_concurrently(folders, |folder| async move { Ok(catalog.view_of(&folder).await) }).await
}

async fn mounted_folders(root: Arc<Snapshot>) -> Result<Vec<String>> {
    let folders =
        move || root.all(Kind::Namespace).filter_map(|row| row.property(MOUNT_KEY)).collect();
    Ok(tokio::task::spawn_blocking(folders).await?)
}

/// A namespace's folder in the root. It is empty if the root itself is partitioned.
pub fn folder_of(catalog: &Catalog, view: &NamespaceView) -> String {
    catalog.stored_location(view.manifest.root())
}

/// The latest state of the namespace in `folder`, unless it has been dropped.
pub async fn find_namespace(catalog: &Catalog, folder: &str) -> Result<Option<NamespaceView>> {
    let root = catalog.manifest().latest().await?;
    if folder.is_empty() {
        return catalog.root.view(root).map(Some);
    }
    // The namespace's own manifest says where to look in the root, unless it is gone or damaged.
    let mount = catalog.mounts.at(folder)?;
    let inner = mount.manifest.latest().await;
    let is_mounted = match &inner {
        Ok(inner) if catalog::is_mounted(&root, folder, inner) => true,
        _ => mounted_folders(root).await?.iter().any(|mounted| mounted == folder),
    };
    is_mounted.then(|| mount.view(inner?)).transpose()
}

/// The partition whose entry has this id, unless it has been dropped.
pub fn find_partition(
    catalog: &Catalog,
    view: &NamespaceView,
    id: &str,
) -> Result<Option<TableHandle>> {
    let Some(partition) = tree::by_id(&view.layout, &view.snapshot, id)? else { return Ok(None) };
    let everything = Selection::unrestricted(Selector::default());
    catalog::partition_handle(catalog, view, &everything, &partition).map(Some)
}
