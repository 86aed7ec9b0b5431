//! [`MemoryCache`]: what a replica keeps of its datasets, Lance's entries included, under one bound.
//!
//! A key names a file or a version, and those never change. So nothing is invalidated: the entry of
//! a deleted file is no longer asked for, and leaves once it has been idle for [`MAX_IDLE`].

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use lance_core::cache::{CacheBackend, CacheCodec, CacheEntry, InternalCacheKey};
use lance_core::error::CloneableError;
use moka::future::Cache;
use moka::policy::EvictionPolicy;

use crate::disk_cache::{DiskCache, DiskCacheOptions};
use crate::error::{Error, Result};
use crate::metrics::METRICS;

/// This is also how long an erased value can stay in memory, or in the disk cache.
const MAX_IDLE: Duration = Duration::from_mins(55);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
/// What an entry takes beside its value and the text of its key.
const ENTRY_BYTES: usize = 512;
/// Eviction runs in batches, which entries above this size do not wait for.
const LARGE_ENTRY_BYTES: usize = 64 << 10;
/// One read may fill one part in this many, so that it displaces few others.
const READS_PER_CACHE: usize = 8;
const MAX_READ_BYTES: usize = 64 << 20;

/// The default keeps nothing.
#[derive(Clone, Default)]
pub struct MemoryCache(Option<Arc<Entries>>);

struct Entries {
    cache: Cache<Key, (CacheEntry, usize)>,
    capacity: usize,
    disk: Option<DiskCache>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct CacheKey {
    /// Its label in the metrics. The entries of one kind have one type.
    pub kind: &'static str,
    /// The dataset's URI. It stands apart from the name, in which a tenant can put anything.
    pub dataset: String,
    pub name: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Own(CacheKey),
    Lance(InternalCacheKey),
}

impl Key {
    fn kind(&self) -> &'static str {
        match self {
            Self::Own(key) => key.kind,
            Self::Lance(_) => "lance",
        }
    }

    fn text_bytes(&self) -> usize {
        match self {
            Self::Own(key) => key.dataset.len() + key.name.len(),
            Self::Lance(_) => 0,
        }
    }
}

impl MemoryCache {
    pub fn new(capacity: usize) -> Self {
        Self::expiring(capacity, MAX_IDLE, None)
    }

    /// With a disk cache behind it, if the options name a directory.
    pub async fn open(capacity: usize, options: &DiskCacheOptions) -> Result<Self> {
        let Some(directory) = &options.cache_dir else {
            return Ok(Self::new(capacity));
        };
        if capacity == 0 {
            return Err(Error::invalid("--cache-dir needs a --cache-memory above 0"));
        }
        let disk = DiskCache::open(directory, options.cache_disk, MAX_IDLE).await?;
        Ok(Self::expiring(capacity, MAX_IDLE, Some(disk)))
    }

    fn expiring(capacity: usize, max_idle: Duration, disk: Option<DiskCache>) -> Self {
        let weight = |key: &Key, (_, bytes): &(CacheEntry, usize)| {
            u32::try_from(bytes.saturating_add(ENTRY_BYTES + key.text_bytes())).unwrap_or(u32::MAX)
        };
        let cache = Cache::builder()
            .max_capacity(capacity as u64)
            .weigher(weight)
            // The default policy would turn away the file that a write has just made.
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(max_idle);
        Self((capacity > 0).then(|| Arc::new(Entries { cache: cache.build(), capacity, disk })))
    }

    pub fn disk(&self) -> Option<&DiskCache> {
        self.0.as_ref()?.disk.as_ref()
    }

    /// The most that one read should load. A larger one is better streamed.
    pub fn max_read_bytes(&self) -> usize {
        (self.capacity() / READS_PER_CACHE).min(MAX_READ_BYTES)
    }

    fn capacity(&self) -> usize {
        self.0.as_ref().map_or(0, |entries| entries.capacity)
    }

    /// The value of `key`. On a miss, one of the concurrent callers runs `load`, which gives the
    /// value and its size in bytes.
    pub async fn get_or_load<T, F>(&self, key: CacheKey, load: impl FnOnce() -> F) -> Result<Arc<T>>
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(T, usize)>>,
    {
        let load = async {
            let (value, bytes) = Box::pin(load()).await?;
            Ok::<_, Error>((Arc::new(value) as CacheEntry, bytes))
        };
        let (entry, _) = self.find_or_store(Key::Own(key), load).await?;
        entry.downcast().map_err(|_| Error::internal("a cache entry of another type"))
    }

    pub async fn put<T: Send + Sync + 'static>(&self, key: CacheKey, value: T, bytes: usize) {
        self.store(Key::Own(key), Arc::new(value), bytes).await;
    }

    /// Asking does not count as a use of the entry.
    pub fn contains(&self, key: CacheKey) -> bool {
        self.0.as_ref().is_some_and(|entries| entries.cache.contains_key(&Key::Own(key)))
    }

    /// Frees idle entries, which the cache by itself does only while it is being used.
    pub async fn expire_forever(self) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            self.evict().await;
            if let Some(disk) = self.disk() {
                disk.evict().await;
            }
        }
    }

    /// Brings the cache within its bounds, and returns the bytes that it then takes.
    async fn evict(&self) -> u64 {
        let Some(entries) = &self.0 else { return 0 };
        entries.cache.run_pending_tasks().await;
        let bytes = entries.cache.weighted_size();
        METRICS.cache_bytes.set(bytes.cast_signed());
        bytes
    }

    async fn find(&self, key: &Key) -> Option<CacheEntry> {
        let found = self.0.as_ref()?.cache.get(key).await;
        METRICS.record_cache_lookup(key.kind(), found.is_some());
        found.map(|(entry, _)| entry)
    }

    async fn store(&self, key: Key, entry: CacheEntry, bytes: usize) {
        let Some(entries) = &self.0 else { return };
        entries.cache.insert(key, (entry, bytes)).await;
        if bytes > LARGE_ENTRY_BYTES {
            self.evict().await;
        }
    }

    /// The entry, and whether it was there already.
    async fn find_or_store<E: Clone + Send + Sync + 'static>(
        &self,
        key: Key,
        load: impl Future<Output = Result<(CacheEntry, usize), E>>,
    ) -> Result<(CacheEntry, bool), E> {
        let Some(entries) = &self.0 else {
            return Ok((load.await?.0, false));
        };
        let kind = key.kind();
        let found = entries.cache.entry(key).or_try_insert_with(load).await;
        let found = found.map_err(Arc::unwrap_or_clone)?;
        let is_hit = !found.is_fresh();
        METRICS.record_cache_lookup(kind, is_hit);
        let (entry, bytes) = found.into_value();
        if !is_hit && bytes > LARGE_ENTRY_BYTES {
            self.evict().await;
        }
        Ok((entry, is_hit))
    }
}

impl std::fmt::Debug for MemoryCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "MemoryCache({})", self.capacity())
    }
}

#[async_trait]
impl CacheBackend for MemoryCache {
    async fn get_resident(&self, key: &InternalCacheKey) -> Option<CacheEntry> {
        self.find(&Key::Lance(*key)).await
    }

    async fn peek_resident(&self, key: &InternalCacheKey) -> bool {
        self.0.as_ref().is_some_and(|entries| entries.cache.contains_key(&Key::Lance(*key)))
    }

    async fn get(&self, key: &InternalCacheKey, _: Option<CacheCodec>) -> Option<CacheEntry> {
        self.find(&Key::Lance(*key)).await
    }

    async fn insert(
        &self,
        key: &InternalCacheKey,
        entry: CacheEntry,
        bytes: usize,
        _: Option<CacheCodec>,
    ) {
        self.store(Key::Lance(*key), entry, bytes).await;
    }

    async fn get_or_insert<'a>(
        &self,
        key: &InternalCacheKey,
        load: Pin<Box<dyn Future<Output = lance::Result<(CacheEntry, usize)>> + Send + 'a>>,
        _: Option<CacheCodec>,
    ) -> lance::Result<(CacheEntry, bool)> {
        let load = async { load.await.map_err(CloneableError::new) };
        self.find_or_store(Key::Lance(*key), load).await.map_err(CloneableError::into_inner)
    }

    async fn clear(&self) {
        if let Some(entries) = &self.0 {
            entries.cache.invalidate_all();
        }
        self.evict().await;
    }

    async fn num_entries(&self) -> usize {
        self.evict().await;
        let count = self.0.as_ref().map_or(0, |entries| entries.cache.entry_count());
        count.try_into().unwrap_or(usize::MAX)
    }

    async fn size_bytes(&self) -> usize {
        self.evict().await.try_into().unwrap_or(usize::MAX)
    }

    fn capacity_bytes(&self) -> Option<usize> {
        Some(self.capacity())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: usize) -> CacheKey {
        CacheKey { kind: "test", dataset: "t".into(), name: name.to_string() }
    }

    #[tokio::test]
    async fn the_entries_that_were_used_last_stay_within_the_capacity() {
        let cache = MemoryCache::new(10 << 20);
        let values: Vec<_> = (0..30).map(Arc::new).collect();
        for value in &values {
            let load = async || Ok((value.clone(), 1 << 20));
            cache.get_or_load(key(**value), load).await.unwrap();
        }
        let kept: Vec<_> = (0..30).filter(|name| cache.contains(key(*name))).collect();
        assert_eq!(kept, (21..30).collect::<Vec<_>>());
        assert!(cache.evict().await <= 10 << 20);
    }

    #[tokio::test]
    async fn an_idle_entry_is_freed() {
        let cache = MemoryCache::expiring(1 << 20, Duration::from_millis(1), None);
        let value = Arc::new("erased");
        cache.put(key(0), value.clone(), 6).await;
        for _ in 0..1000 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            cache.evict().await;
            if Arc::strong_count(&value) == 1 {
                break;
            }
        }
        assert_eq!(Arc::strong_count(&value), 1);
    }

    #[tokio::test]
    async fn a_failed_load_is_tried_again() {
        let cache = MemoryCache::new(1 << 20);
        let failed = cache.get_or_load::<u8, _>(key(0), async || Err(Error::MissingFile)).await;
        assert_eq!(failed, Err(Error::MissingFile));
        assert_eq!(cache.get_or_load(key(0), async || Ok((7_u8, 1))).await, Ok(Arc::new(7)));
    }
}
