//! The thread pools for queries and for builds, and helpers that bound a request's concurrency.
//!
//! Both pools run at a lower priority than the threads that answer catalog requests, so scans and
//! index builds cannot starve those.

use std::panic::AssertUnwindSafe;
use std::sync::LazyLock;

use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt, stream};
use thread_priority::{ThreadPriority, ThreadPriorityValue};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::error::{Error, Result};
use crate::tally::StorageTally;

/// Lance plans queries by deep recursion, which outgrows a thread's default stack of 2 MiB.
pub const THREAD_STACK_BYTES: usize = 16 << 20;
/// On a scale of 0 to 99. On Linux it is a niceness of 10.
const POOL_PRIORITY: u8 = 22;
const MAX_RUNNING_BUILDS: usize = 2;
const MAX_QUEUED_BUILDS: usize = 64;
const MAX_INLINE_BYTES: usize = 4 << 20;

static RUNNING_BUILDS: Semaphore = Semaphore::const_new(MAX_RUNNING_BUILDS);
static ADMITTED_BUILDS: Semaphore = Semaphore::const_new(MAX_RUNNING_BUILDS + MAX_QUEUED_BUILDS);
static BUILD_POOL: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    start_pool(Builder::new_multi_thread().worker_threads(MAX_RUNNING_BUILDS).thread_name("build"))
});
static QUERY_POOL: LazyLock<Result<Runtime>> =
    LazyLock::new(|| start_pool(Builder::new_multi_thread().thread_name("query")));

fn start_pool(builder: &mut Builder) -> Result<Runtime> {
    let lower_priority = || {
        let priority =
            ThreadPriorityValue::try_from(POOL_PRIORITY).map(ThreadPriority::Crossplatform);
        if !priority.is_ok_and(|priority| priority.set_for_current().is_ok()) {
            tracing::debug!("a thread keeps its priority");
        }
    };
    let builder = builder.on_thread_start(lower_priority).thread_stack_size(THREAD_STACK_BYTES);
    builder.enable_all().build().map_err(Error::internal)
}

/// Queues an index build or a rewrite on the build pool, or fails if the queue is full. Queued work
/// runs to its end even if the caller is dropped.
pub async fn run_build<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let admitted = ADMITTED_BUILDS.try_acquire().map_err(|_| {
        Error::Throttled(format!(
            "{MAX_QUEUED_BUILDS} index builds are waiting already; try again later"
        ))
    })?;
    let work = Box::pin(work);
    let queued = async move {
        let _permits = (admitted, RUNNING_BUILDS.acquire().await);
        work.await
    };
    BUILD_POOL.as_ref().map_err(Clone::clone)?.spawn(queued).await?
}

/// Keeps work that is to be spawned in the trace and the tally of the request that it is for.
pub fn in_current_request<F: Future>(work: F) -> impl Future<Output = F::Output> {
    StorageTally::current().scope(work).in_current_span()
}

/// Runs `work` on the query pool. Dropping the handle cancels it.
pub fn spawn_query<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<AbortOnDropHandle<T>> {
    Ok(AbortOnDropHandle::new(
        QUERY_POOL.as_ref().map_err(Clone::clone)?.spawn(Box::pin(in_current_request(work))),
    ))
}

/// How many datasets one request works on at a time.
pub const MAX_CONCURRENCY: usize = 16;

/// Runs `work` on up to [`MAX_CONCURRENCY`] items at a time. Returns the results in order, or the
/// first error.
pub async fn try_map_concurrently<I, T, F>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> F,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<T>>,
{
    let mut items = items.into_iter().collect::<Vec<_>>().into_iter();
    let mut running = FuturesOrdered::new();
    let mut results = Vec::new();
    loop {
        while running.len() < MAX_CONCURRENCY
            && let Some(item) = items.next()
        {
            running.push_back(Box::pin(work(item)));
        }
        match running.next().await {
            Some(result) => results.push(result?),
            None => return Ok(results),
        }
    }
}

/// Runs every task to its end even if one fails, so that none is still writing during the cleanup.
pub async fn join_all_without_cancelling<F: Future>(tasks: Vec<F>) -> Vec<F::Output> {
    stream::iter(tasks).buffered(MAX_CONCURRENCY).collect().await
}

/// Runs a future that computes for long without yielding on a blocking thread, where it delays no
/// request. Dropping the handle does not cancel it.
pub fn spawn_on_own_thread<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    let runtime = tokio::runtime::Handle::current();
    let work = Box::pin(work);
    tokio::task::spawn_blocking(move || runtime.block_on(work))
}

/// Runs work on files that a client can have written, on which Lance may panic.
pub fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
    let caught = AssertUnwindSafe(Box::pin(work)).catch_unwind();
    caught.map(|outcome| outcome.unwrap_or_else(|_| Err(Error::internal("Lance panicked"))))
}

/// Whether computing over this many bytes takes too long for a thread that serves other requests.
pub fn is_long(bytes: usize) -> bool {
    bytes > MAX_INLINE_BYTES
}

/// Computes over `bytes` of memory. If that is long, the thread first hands its requests to another.
pub fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if is_long(bytes) { tokio::task::block_in_place(work) } else { work() }
}
