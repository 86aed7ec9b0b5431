//! How Lance reaches a location: through its confined store, and in no other way.
//!
//! Lance opens base paths and external blobs through its session's registry, and reads `file`
//! stores directly, past any wrapper and without fsync. So each location gets a session whose
//! registry serves that location alone, with a store that Lance does not take for a local one.

use std::sync::Arc;

use async_trait::async_trait;
use lance::dataset::WriteParams;
use lance::dataset::builder::DatasetBuilder;
use lance::session::{CacheSpec, Session};
use lance_core::cache::{CacheBackend, QuickCacheBackend};
use lance_io::object_store::{
    DEFAULT_CLOUD_IO_PARALLELISM, DEFAULT_DOWNLOAD_RETRY_COUNT, DEFAULT_LOCAL_IO_PARALLELISM,
    ObjectStore, ObjectStoreParams, ObjectStoreProvider, ObjectStoreRegistry,
};
use lance_table::io::commit::{CommitHandler, ConditionalPutCommitHandler};
use url::Url;

use super::area::{Backend, origin_of, split_uri};
use super::confined::points_outside;
use super::location::Location;
use crate::error::{Error, Result};

/// Lance's index and metadata caches, shared by many datasets so that one bound holds for all.
#[derive(Debug, Clone)]
pub struct LanceCaches {
    index: Arc<dyn CacheBackend>,
    metadata: Arc<dyn CacheBackend>,
}

impl LanceCaches {
    pub fn new(index_bytes: usize, metadata_bytes: usize) -> Self {
        Self {
            index: Arc::new(QuickCacheBackend::with_capacity(index_bytes)),
            metadata: Arc::new(QuickCacheBackend::with_capacity(metadata_bytes)),
        }
    }
}

/// What Lance needs to open, write and commit the dataset at one location.
#[derive(Debug, Clone)]
pub struct LanceAccess {
    pub location: Location,
    pub uri: String,
    pub session: Arc<Session>,
    pub store: Arc<ObjectStore>,
}

impl LanceAccess {
    pub fn new(location: &Location, caches: &LanceCaches) -> Result<Self> {
        let uri = location.uri();
        let url = Url::parse(&uri).map_err(Error::internal)?;
        let store = lance_store(location, &url)?;
        let provider = Arc::new(OnlyLocation {
            location: location.clone(),
            store: store.clone(),
        });
        let registry = ObjectStoreRegistry::empty();
        registry.insert(url.scheme(), provider);
        let session = Session::with_cache_backends(
            CacheSpec::Backend(caches.index.clone()),
            CacheSpec::Backend(caches.metadata.clone()),
            Arc::new(registry),
        );
        Ok(Self {
            location: location.clone(),
            uri,
            session: Arc::new(session),
            store: Arc::new(store),
        })
    }

    /// Commits by put-if-absent. Left to choose, Lance would pick a handler by URI scheme.
    pub fn commit_handler() -> Arc<dyn CommitHandler> {
        Arc::new(ConditionalPutCommitHandler)
    }

    pub fn builder(&self) -> DatasetBuilder {
        DatasetBuilder::from_uri(&self.uri)
            .with_session(self.session.clone())
            .with_commit_handler(Self::commit_handler())
    }

    pub fn write_params(&self) -> WriteParams {
        WriteParams {
            session: Some(self.session.clone()),
            commit_handler: Some(Self::commit_handler()),
            enable_v2_manifest_paths: true,
            auto_cleanup: None,
            skip_auto_cleanup: true,
            ..WriteParams::default()
        }
    }

    /// Refuses a URI from a dataset's manifest that leads out of the dataset.
    pub fn confine(&self, uri: &str) -> Result<()> {
        confine(&self.location, uri)
    }
}

fn confine(location: &Location, uri: &str) -> Result<()> {
    let inside = split_uri(uri)
        .ok()
        .and_then(|(origin, path)| location.find(&origin, &path));
    inside.map(drop).ok_or_else(points_outside)
}

fn lance_store(location: &Location, url: &Url) -> Result<ObjectStore> {
    let local = matches!(location.backend(), Backend::Local);
    // `memory` is the scheme for which Lance assumes cheap small reads yet uses the store given.
    let (posing_as, block_size, parallelism) = if local {
        let memory = Url::parse("memory:///").map_err(Error::internal)?;
        (memory, Some(4096), DEFAULT_LOCAL_IO_PARALLELISM)
    } else {
        (url.clone(), None, DEFAULT_CLOUD_IO_PARALLELISM)
    };
    let lists_in_order = !local;
    let mut store = ObjectStore::new(
        location.store(),
        posing_as,
        block_size,
        None,
        false,
        lists_in_order,
        parallelism,
        DEFAULT_DOWNLOAD_RETRY_COUNT,
        None,
    );
    location.origin().clone_into(&mut store.store_prefix);
    Ok(store)
}

#[derive(Debug)]
struct OnlyLocation {
    location: Location,
    store: ObjectStore,
}

#[async_trait]
impl ObjectStoreProvider for OnlyLocation {
    async fn new_store(&self, url: Url, _: &ObjectStoreParams) -> lance::Result<ObjectStore> {
        confine(&self.location, url.as_str())
            .map_err(|refusal| lance::Error::io_source(refusal.into()))?;
        Ok(self.store.clone())
    }

    fn calculate_object_store_prefix(
        &self,
        url: &Url,
        _: Option<&std::collections::HashMap<String, String>>,
    ) -> lance::Result<String> {
        Ok(origin_of(url))
    }
}
