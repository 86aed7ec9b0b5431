//! [`DiskCache`]: rows kept in files on this machine, which outlast the memory cache and the process.
//!
//! A file is named by a hash of its key, and holds a checksum and an Arrow stream. Nothing is synced:
//! a file that is torn, changed or gone counts as a miss. Its modification time is its last use, so
//! it expires on time across restarts.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use futures::FutureExt;
use moka::Expiry;
use moka::future::Cache;
use moka::notification::RemovalCause;
use moka::policy::EvictionPolicy;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use crate::error::{Error, Result};
use crate::metrics::METRICS;

/// The cache deletes what it likes in this folder of `--cache-dir`, and touches nothing else.
const FOLDER: &str = "pennon-rows";
const CHECKSUM_BYTES: usize = 32;
/// A file takes whole blocks of the disk.
const BLOCK_BYTES: u64 = 4096;
/// A use that comes sooner after the last one is not written to the file.
const USE_INTERVAL: Duration = Duration::from_mins(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Disk cache")]
pub struct DiskCacheOptions {
    /// Directory in which this replica keeps cached records, also across restarts
    #[arg(long, value_name = "DIRECTORY")]
    pub cache_dir: Option<PathBuf>,
    /// Most space that they take there
    #[arg(long, value_name = "BYTES", default_value_t = 10 << 30, value_parser = clap::value_parser!(u64).range(1 << 20..))]
    pub cache_disk: u64,
}

#[derive(Clone)]
pub struct DiskCache {
    folder: Arc<Path>,
    files: Cache<PathBuf, Stored>,
    capacity: u64,
    _lock: Arc<File>,
}

#[derive(Clone, Copy)]
struct Stored {
    bytes: u64,
    used_at: SystemTime,
}

impl Stored {
    fn idle(&self) -> Duration {
        self.used_at.elapsed().unwrap_or_default()
    }
}

struct MaxIdle(Duration);

impl Expiry<PathBuf, Stored> for MaxIdle {
    fn expire_after_create(&self, _: &PathBuf, file: &Stored, _: Instant) -> Option<Duration> {
        Some(self.0.saturating_sub(file.idle()))
    }

    fn expire_after_update(
        &self,
        path: &PathBuf,
        file: &Stored,
        now: Instant,
        _: Option<Duration>,
    ) -> Option<Duration> {
        self.expire_after_create(path, file, now)
    }
}

impl DiskCache {
    /// Takes over the files that an earlier process has left in `directory`.
    pub async fn open(directory: &Path, capacity: u64, max_idle: Duration) -> Result<Self> {
        let folder: Arc<Path> = directory.join(FOLDER).into();
        let claimed = folder.clone();
        let (lock, mut found) =
            spawn_blocking(move || claim(&claimed)).await?.map_err(|cause| {
                Error::invalid(format!("cannot use --cache-dir {}: {cause}", directory.display()))
            })?;
        let delete = |path: Arc<PathBuf>, _, cause| {
            async move {
                if cause != RemovalCause::Replaced {
                    drop(tokio::fs::remove_file(&*path).await);
                }
            }
            .boxed()
        };
        let files = Cache::builder()
            .max_capacity(capacity / BLOCK_BYTES)
            .weigher(|_, file: &Stored| {
                file.bytes.div_ceil(BLOCK_BYTES).try_into().unwrap_or(u32::MAX)
            })
            .eviction_policy(EvictionPolicy::lru())
            .expire_after(MaxIdle(max_idle))
            .async_eviction_listener(delete)
            .build();
        found.sort_by_key(|(_, file)| file.used_at);
        for (path, file) in found {
            files.insert(path, file).await;
        }
        let cache = Self { folder, files, capacity, _lock: Arc::new(lock) };
        cache.evict().await;
        Ok(cache)
    }

    /// The place of the rows that these texts name together.
    pub fn path_of(&self, key: &[&str]) -> PathBuf {
        self.folder.join(hex::encode(Sha256::digest(format!("{key:?}"))))
    }

    pub async fn get(&self, path: PathBuf) -> Option<Vec<RecordBatch>> {
        let mut rows = None;
        if self.files.contains_key(&path) {
            rows = spawn_blocking(move || read_rows(&path)).await.ok().flatten();
        }
        METRICS.record_cache_lookup("disk", rows.is_some());
        rows
    }

    /// A failure is only logged, since storage has the rows.
    pub async fn put(&self, path: PathBuf, schema: SchemaRef, rows: Vec<RecordBatch>) {
        let cache = self.clone();
        // In a task of its own, so that a cancelled request leaves no file that nothing expires.
        let put = async move {
            let target = path.clone();
            let write = move || write_rows(&target, &schema, &rows, cache.capacity);
            let bytes = spawn_blocking(write).await??;
            cache.files.insert(path, Stored { bytes, used_at: SystemTime::now() }).await;
            cache.evict().await;
            Ok(())
        };
        if let Err(cause) = tokio::spawn(put).await.unwrap_or_else(|it| Err(Error::from(it))) {
            tracing::warn!(%cause, "rows could not be kept in --cache-dir");
        }
    }

    /// Notes that the rows are in use, from here or from memory.
    pub async fn touch(&self, path: PathBuf) {
        if let Some(file) = self.files.get(&path).await.filter(|it| it.idle() >= USE_INTERVAL) {
            let used_at = SystemTime::now();
            self.files.insert(path.clone(), Stored { used_at, ..file }).await;
            drop(spawn_blocking(move || File::open(path)?.set_modified(used_at)).await);
        }
    }

    /// Deletes the files that are idle or over the capacity.
    pub async fn evict(&self) {
        self.files.run_pending_tasks().await;
        METRICS.disk_cache_bytes.set((self.files.weighted_size() * BLOCK_BYTES).cast_signed());
    }
}

/// Creates and locks the folder, and lists its files.
fn claim(folder: &Path) -> io::Result<(File, Vec<(PathBuf, Stored)>)> {
    if folder.to_string_lossy().contains("://") {
        return Err(io::Error::other("it is a URI; give a directory of this machine"));
    }
    create_folder(folder)?;
    let lock = File::create(folder.with_extension("lock"))?;
    lock.try_lock().map_err(|cause| match cause {
        TryLockError::WouldBlock => io::Error::other("another replica uses it; give each its own"),
        TryLockError::Error(cause) => cause,
    })?;
    let stored = |entry: io::Result<std::fs::DirEntry>| {
        let entry = entry?;
        let file = entry.metadata()?;
        let used_at = file.modified()?.min(SystemTime::now());
        Ok((entry.path(), Stored { bytes: file.len(), used_at }))
    };
    Ok((lock, std::fs::read_dir(folder)?.map(stored).collect::<io::Result<_>>()?))
}

fn create_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// The folder is made again if someone has deleted it.
fn write_file(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map(create_folder).transpose()?;
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path)?
        .write_all(content)
}

fn read_rows(path: &Path) -> Option<Vec<RecordBatch>> {
    let content = std::fs::read(path).ok()?;
    let (checksum, stream) = content.split_at_checked(CHECKSUM_BYTES)?;
    (Sha256::digest(stream).as_slice() == checksum).then_some(())?;
    StreamReader::try_new(stream, None).ok()?.collect::<Result<_, _>>().ok()
}

/// Returns the size of the rows as a file. If that is over `max_bytes`, none is written.
fn write_rows(
    path: &Path,
    schema: &SchemaRef,
    rows: &[RecordBatch],
    max_bytes: u64,
) -> Result<u64> {
    let mut writer = StreamWriter::try_new(vec![0; CHECKSUM_BYTES], schema)?;
    rows.iter().try_for_each(|batch| writer.write(batch))?;
    let mut content = writer.into_inner()?;
    let (checksum, stream) = content.split_at_mut(CHECKSUM_BYTES);
    checksum.copy_from_slice(&Sha256::digest(stream));
    let bytes = content.len() as u64;
    if bytes <= max_bytes
        && let Err(cause) = write_file(path, &content)
    {
        drop(std::fs::remove_file(path));
        return Err(Error::internal(cause));
    }
    Ok(bytes)
}
