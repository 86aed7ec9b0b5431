//! One process's connection to a shared in-memory store, which misbehaves on demand.
//!
//! It fails and delays requests at random, from a seed. A test can also hold one request at a
//! [`Breakpoint`], and crash the process, after which none of its requests reaches the store.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult,
    Result,
};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::location::Location;

/// What goes wrong. The numbers are probabilities for each request.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    /// The longest delay on the way in, and again on the way out.
    pub delay: Duration,
    pub fail: f64,
    /// A write fails, as on a full disk.
    pub fail_write: f64,
    /// A write is applied and reported as a timeout.
    pub lose_reply: f64,
    /// A write is applied, and the client sends it again.
    pub repeat: f64,
    /// A write is reported as a timeout, and applied a little later.
    pub apply_late: f64,
    pub ignore_conditions: bool,
    /// A version's file is held back for this long on its way in.
    pub stall_commit: Duration,
}

/// Where a request is when it meets a breakpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    BeforeGet,
    BeforePut,
    AfterPut,
    BeforeDelete,
}

/// Holds one request from when it is `reached` until it is `released`. Other requests go on.
#[derive(Clone, Debug)]
pub struct Breakpoint {
    pub moment: Moment,
    pub matches: fn(&Path) -> bool,
    /// How many matching requests pass before one is held.
    pub skip: usize,
    pub reached: CancellationToken,
    pub released: CancellationToken,
}

/// The writes of several processes and a test's own notes, in order, to explain a failure.
#[derive(Clone, Debug, Default)]
pub struct Journal(Arc<Mutex<Vec<(Instant, String)>>>);

impl Journal {
    pub fn note(&self, line: String) {
        self.0.lock().push((Instant::now(), line));
    }
}

impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.0.lock();
        lines.iter().try_for_each(|(time, line)| {
            writeln!(f, "{:6} ms  {line}", time.duration_since(lines[0].0).as_millis())
        })
    }
}

#[derive(Clone, Debug)]
pub struct FaultyStore {
    shared: Arc<InMemory>,
    state: Arc<Mutex<(Faults, StdRng)>>,
    requests: Arc<AtomicUsize>,
    writes: Arc<AtomicUsize>,
    breakpoint: Arc<Mutex<Option<Breakpoint>>>,
    crashed: Arc<AtomicBool>,
    late_writes: TaskTracker,
    /// With the name of this process in it.
    journal: Option<(Journal, Arc<str>)>,
}

impl FaultyStore {
    pub fn new(shared: &Arc<InMemory>, seed: u64) -> Self {
        Self {
            shared: shared.clone(),
            state: Arc::new(Mutex::new((Faults::default(), StdRng::seed_from_u64(seed)))),
            requests: Arc::default(),
            writes: Arc::default(),
            breakpoint: Arc::default(),
            crashed: Arc::default(),
            late_writes: TaskTracker::new(),
            journal: None,
        }
    }

    pub fn with_journal(self, journal: &Journal, name: &str) -> Self {
        Self { journal: Some((journal.clone(), name.into())), ..self }
    }

    pub fn set_breakpoint(&self, breakpoint: Option<Breakpoint>) {
        *self.breakpoint.lock() = breakpoint;
    }

    pub fn crash(&self) {
        self.crashed.store(true, Ordering::SeqCst);
    }

    pub fn has_crashed(&self) -> bool {
        self.crashed.load(Ordering::SeqCst)
    }

    pub async fn wait_for_late_writes(&self) {
        self.late_writes.close();
        self.late_writes.wait().await;
    }

    pub fn root(&self) -> Location {
        Location::in_store(Arc::new(self.clone()))
    }

    pub fn set(&self, faults: Faults) {
        self.state.lock().0 = faults;
    }

    pub fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }

    /// Puts and deletes.
    pub fn writes(&self) -> usize {
        self.writes.load(Ordering::SeqCst)
    }

    fn happens(&self, chance: fn(&Faults) -> f64) -> bool {
        let (faults, rng) = &mut *self.state.lock();
        rng.random_bool(chance(faults))
    }

    fn note(&self, what: &str, path: &Path) {
        if let Some((journal, name)) = &self.journal {
            // Lance names a manifest after the complement of its version.
            let stem = path.filename().and_then(|name| name.strip_suffix(".manifest"));
            let number = stem.and_then(|stem| stem.parse::<u64>().ok());
            let version = number.map(|number| format!(" (version {})", u64::MAX - number));
            journal.note(format!("    {name}: {what} {path}{}", version.unwrap_or_default()));
        }
    }

    async fn pass(&self, moment: Moment, path: &Path) {
        let due = self.breakpoint.lock().take_if(|breakpoint| {
            if breakpoint.moment != moment || !(breakpoint.matches)(path) {
                return false;
            }
            let is_due = breakpoint.skip == 0;
            breakpoint.skip = breakpoint.skip.saturating_sub(1);
            is_due
        });
        if let Some(breakpoint) = due {
            self.note(&format!("held {moment:?}"), path);
            breakpoint.reached.cancel();
            breakpoint.released.cancelled().await;
            self.note("released", path);
        }
    }

    async fn travel(&self) {
        let delay = {
            let (faults, rng) = &mut *self.state.lock();
            faults.delay.mul_f64(rng.random::<f64>().powi(2))
        };
        if delay < Duration::from_micros(200) {
            tokio::task::yield_now().await;
        } else {
            sleep(delay).await;
        }
    }

    async fn send<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.requests.fetch_add(1, Ordering::SeqCst);
        self.travel().await;
        if self.has_crashed() {
            return Err(failure("the process has crashed"));
        }
        if self.happens(|faults| faults.fail) {
            self.note("a request fails", &Path::default());
            return Err(failure("connection refused"));
        }
        let reply = request.await;
        self.travel().await;
        reply
    }

    async fn write(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let this = self.clone();
        let owned = path.clone();
        let put = move || {
            let this = this.clone();
            let path = owned.clone();
            let data = data.clone();
            let opts = opts.clone();
            async move {
                let reply = this.shared.put_opts(&path, data, opts).await;
                this.note(if reply.is_ok() { "put" } else { "lost the race for" }, &path);
                reply
            }
        };
        if self.happens(|faults| faults.fail_write) {
            return Err(failure("no space left"));
        }
        if self.happens(|faults| faults.apply_late) {
            let delay = self.state.lock().0.delay * 10;
            self.note("times out early on", path);
            self.late_writes.spawn(async move {
                sleep(delay).await;
                put().await
            });
            return Err(failure("timed out"));
        }
        let reply = put().await;
        if self.happens(|faults| faults.lose_reply) {
            self.note("gets no reply for", path);
            return Err(failure("timed out"));
        }
        if self.happens(|faults| faults.repeat) {
            self.travel().await;
            return put().await;
        }
        reply
    }
}

fn failure(cause: &'static str) -> Error {
    let store = "faulty";
    let source = cause.into();
    Error::Generic { store, source }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FaultyStore")
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.writes.fetch_add(1, Ordering::SeqCst);
        let faults = self.state.lock().0.clone();
        if path.extension() == Some("manifest") && !faults.stall_commit.is_zero() {
            sleep(faults.stall_commit).await;
        }
        let unconditional = faults.ignore_conditions.then(|| PutMode::Overwrite.into());
        self.pass(Moment::BeforePut, path).await;
        let reply = self.send(self.write(path, data, unconditional.unwrap_or(opts))).await;
        self.pass(Moment::AfterPut, path).await;
        reply
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        opts: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.writes.fetch_add(1, Ordering::SeqCst);
        self.send(self.shared.put_multipart_opts(path, opts)).await
    }

    async fn get_opts(&self, path: &Path, opts: GetOptions) -> Result<GetResult> {
        self.pass(Moment::BeforeGet, path).await;
        self.send(self.shared.get_opts(path, opts)).await
    }

    /// Like a bucket, it deletes many files a request, and can fail partway.
    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let batches = paths.chunks(50).then(move |paths| {
            let this = this.clone();
            async move {
                this.writes.fetch_add(1, Ordering::SeqCst);
                for path in paths.iter().flatten() {
                    this.pass(Moment::BeforeDelete, path).await;
                }
                let deleting = async {
                    for path in paths.iter().flatten() {
                        this.shared.delete(path).await?;
                        this.note("deleted", path);
                    }
                    Ok(stream::iter(paths))
                };
                this.send(deleting).await
            }
        });
        batches.try_flatten().boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let this = self.clone();
        let prefix = prefix.cloned();
        let listing =
            async move { this.send(async { Ok(this.shared.list(prefix.as_ref())) }).await };
        stream::once(listing).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.send(self.shared.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, opts: CopyOptions) -> Result<()> {
        self.writes.fetch_add(1, Ordering::SeqCst);
        self.send(self.shared.copy_opts(from, to, opts)).await
    }
}
