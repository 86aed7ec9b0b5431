//! Mounts: the open manifests of partitioned namespaces.
//!
//! A partitioned namespace is a directory catalog of its own, in a folder of the root. One entry of
//! the root manifest names that folder, and so "mounts" it.

use std::sync::Arc;

use arc_swap::ArcSwapOption;

use super::properties::Properties;
use crate::error::{Error, Result};
use crate::format::{MOUNT_KEY, MOUNTED_AT_KEY};
use crate::manifest::{Manifest, ManifestOptions, Snapshot};
use crate::partition::Layout;
use crate::storage::Location;

const MAX_OPEN_MOUNTS: u64 = 1024;

pub struct Mount {
    pub manifest: Manifest,
    cached: ArcSwapOption<CachedLayout>,
    /// Held while this process runs the namespace's schema change, repartition or erasure.
    pub task_lock: tokio::sync::Mutex<()>,
}

/// The layout last parsed from the manifest's metadata, which rarely changes between versions.
struct CachedLayout {
    version: u64,
    metadata: Properties,
    layout: Arc<Layout>,
}

/// A partitioned namespace at one version of its manifest.
#[derive(Clone)]
pub struct NamespaceView {
    pub mount: Arc<Mount>,
    pub manifest: Manifest,
    pub snapshot: Arc<Snapshot>,
    pub layout: Arc<Layout>,
}

impl Mount {
    pub fn new(folder: Location, options: ManifestOptions) -> Result<Self> {
        Ok(Self {
            manifest: Manifest::new(folder, options)?,
            cached: ArcSwapOption::empty(),
            task_lock: tokio::sync::Mutex::default(),
        })
    }

    pub fn view(self: &Arc<Self>, snapshot: Arc<Snapshot>) -> Result<NamespaceView> {
        let layout = match self.cached.load().as_deref() {
            Some(cached) if cached.version == snapshot.version() => cached.layout.clone(),
            known => {
                let unchanged = known.filter(|cached| cached.metadata == *snapshot.metadata());
                let layout = match unchanged {
                    Some(cached) => cached.layout.clone(),
                    None => Arc::new(Layout::read(snapshot.metadata()).map_err(as_invalid_state)?),
                };
                self.cached.store(Some(Arc::new(CachedLayout {
                    version: snapshot.version(),
                    metadata: snapshot.metadata().clone(),
                    layout: layout.clone(),
                })));
                layout
            }
        };
        Ok(NamespaceView { mount: self.clone(), manifest: self.manifest.clone(), snapshot, layout })
    }
}

impl NamespaceView {
    pub async fn refreshed(&self) -> Result<Self> {
        self.mount.view(self.manifest.latest().await?)
    }
}

/// Whether the root mounts the manifest `inner`, which lies in `folder`.
pub fn is_mounted(root: &Snapshot, folder: &str, inner: &Snapshot) -> bool {
    let row = inner.metadata().get(MOUNTED_AT_KEY).and_then(|id| root.get(id));
    row.and_then(|row| row.property(MOUNT_KEY)).is_some_and(|mount| mount == folder)
}

/// A layout that does not parse is the manifest's fault, not the request's.
fn as_invalid_state(error: Error) -> Error {
    match error {
        Error::InvalidInput(fault) => Error::InvalidState(format!(
            "the manifest of this partitioned namespace is unusable: {fault}"
        )),
        other => other,
    }
}

pub struct Mounts {
    root: Location,
    options: ManifestOptions,
    open: moka::sync::Cache<String, Arc<Mount>>,
}

impl Mounts {
    pub fn new(root: Location, options: ManifestOptions) -> Self {
        let open = moka::sync::Cache::new(MAX_OPEN_MOUNTS);
        Self { root, options, open }
    }

    /// The mount in a folder of the root. It does not touch storage.
    pub fn at(&self, folder: &str) -> Result<Arc<Mount>> {
        let open = || Mount::new(self.root.join(folder)?, self.options.clone()).map(Arc::new);
        self.open.try_get_with_by_ref(folder, open).map_err(Arc::unwrap_or_clone)
    }

    pub fn evict(&self, folder: &str) {
        self.open.invalidate(folder);
    }
}
