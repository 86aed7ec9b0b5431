//! Threads for work that computes for long, apart from those that answer the catalog's requests.
//!
//! They run at a lower priority, so a flood of scans or a build takes only the time that is left.

use std::sync::LazyLock;

use futures::{StreamExt, TryStreamExt, stream};
use thread_priority::{ThreadPriority, ThreadPriorityValue};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};

/// Lance plans queries by deep recursion, which outgrows a thread's default stack of 2 MiB.
pub const THREAD_STACK_BYTES: usize = 16 << 20;
/// On a scale of 0 to 99. On Linux it is a niceness of 10.
const PRIORITY: u8 = 22;
const BUILDS_AT_ONCE: usize = 2;
const BUILDS_WAITING: usize = 64;

static RUNNING: Semaphore = Semaphore::const_new(BUILDS_AT_ONCE);
static ADMITTED: Semaphore = Semaphore::const_new(BUILDS_AT_ONCE + BUILDS_WAITING);
static BUILDS: LazyLock<Result<Runtime>> = LazyLock::new(|| {
    start(Builder::new_multi_thread().worker_threads(BUILDS_AT_ONCE).thread_name("build"))
});
static QUERIES: LazyLock<Result<Runtime>> =
    LazyLock::new(|| start(Builder::new_multi_thread().thread_name("query")));

fn start(builder: &mut Builder) -> Result<Runtime> {
    let lower_priority = || {
        let priority = ThreadPriorityValue::try_from(PRIORITY).map(ThreadPriority::Crossplatform);
        if !priority.is_ok_and(|priority| priority.set_for_current().is_ok()) {
            tracing::debug!("a thread keeps its priority");
        }
    };
    let builder = builder.on_thread_start(lower_priority).thread_stack_size(THREAD_STACK_BYTES);
    builder.enable_all().build().map_err(Error::internal)
}

/// Runs a build or a rewrite in its turn. Work that was admitted goes on if the caller leaves.
pub async fn run_heavy<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let admitted = ADMITTED.try_acquire().map_err(|_| {
        Error::Throttled(format!(
            "{BUILDS_WAITING} index builds are waiting already; try again later"
        ))
    })?;
    let work = Box::pin(work);
    let in_turn = async move {
        let _permits = (admitted, RUNNING.acquire().await);
        work.await
    };
    BUILDS.as_ref().map_err(Clone::clone)?.spawn(in_turn).await?
}

/// Starts reading rows. That stops when the handle is dropped.
pub fn spawn_query<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<AbortOnDropHandle<T>> {
    Ok(AbortOnDropHandle::new(QUERIES.as_ref().map_err(Clone::clone)?.spawn(Box::pin(work))))
}

/// How many datasets one request works on at a time.
pub const MAX_CONCURRENCY: usize = 16;

/// Runs work on several items at a time, and gives the results in order or the first failure.
pub async fn try_map_concurrently<I, T, F>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> F,
) -> Result<Vec<T>>
where
    F: Future<Output = Result<T>>,
{
    let tasks: Vec<_> = items.into_iter().map(|item| Box::pin(work(item))).collect();
    stream::iter(tasks).buffered(MAX_CONCURRENCY).try_collect().await
}

/// Runs every task to its end, so that none is still writing when its failure is cleaned up.
pub async fn join_all_without_cancelling<F: Future>(tasks: Vec<F>) -> Vec<F::Output> {
    stream::iter(tasks).buffered(MAX_CONCURRENCY).collect().await
}

/// Runs work that computes for long between its waits on a thread of its own, where it holds up
/// no request. Dropping the handle does not stop it.
pub fn spawn_on_own_thread<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    let (runtime, work) = (tokio::runtime::Handle::current(), Box::pin(work));
    tokio::task::spawn_blocking(move || runtime.block_on(work))
}
