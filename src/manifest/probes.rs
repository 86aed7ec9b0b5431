//! Shares one probe (a request to storage for version N+1) among concurrent reads.
//!
//! A read joins only a probe that has not begun, so it sees every commit that was acknowledged
//! before it arrived. No probe runs while nobody reads.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tracing::Instrument;

use super::snapshot::Snapshot;
use super::tracker::Tracker;
use crate::error::{Error, Result};
use crate::storage::begin_wait;

/// How long a probe waits for the one before it. On a disk that one ends sooner. On a bucket they
/// overlap, so that a read waits for one round trip and not for two.
const MAX_PROBE_DELAY: Duration = Duration::from_millis(3);
const MAX_CONCURRENT_PROBES: usize = 32;

type ProbeReceiver = watch::Receiver<Option<Result<Arc<Snapshot>>>>;

pub(super) struct Probes {
    tracker: Arc<Tracker>,
    queue: Mutex<Queue>,
    permits: Semaphore,
}

#[derive(Default)]
struct Queue {
    /// The probe that has not begun.
    next: Option<ProbeReceiver>,
    /// The probe that began last, until it ends.
    running: Option<ProbeReceiver>,
}

impl Probes {
    pub fn new(tracker: Arc<Tracker>) -> Self {
        Self { tracker, queue: Mutex::default(), permits: Semaphore::new(MAX_CONCURRENT_PROBES) }
    }

    pub async fn latest(self: &Arc<Self>) -> Result<Arc<Snapshot>> {
        let mut answer = self.join(&mut self.queue.lock());
        let answer = answer.wait_for(Option::is_some).instrument(begin_wait("probe")).await.ok();
        let answer = answer.and_then(|answer| answer.clone());
        answer.unwrap_or_else(|| Err(Error::internal("the check for a new version stopped")))
    }

    /// Starts a probe that nobody waits for, unless one is under way.
    pub fn refresh_ahead(self: &Arc<Self>) {
        let mut queue = self.queue.lock();
        if queue.running.is_none() {
            self.join(&mut queue);
        }
    }

    fn join(self: &Arc<Self>, queue: &mut Queue) -> ProbeReceiver {
        if let Some(next) = &queue.next {
            return next.clone();
        }
        let (sender, answer) = watch::channel(None);
        // A task of its own, because the read that asked first may be cancelled.
        tokio::spawn(self.clone().probe(queue.running.clone(), sender));
        queue.next.insert(answer).clone()
    }

    async fn probe(
        self: Arc<Self>,
        previous: Option<ProbeReceiver>,
        sender: watch::Sender<Option<Result<Arc<Snapshot>>>>,
    ) {
        if let Some(mut previous) = previous {
            drop(tokio::time::timeout(MAX_PROBE_DELAY, previous.wait_for(Option::is_some)).await);
        }
        let _permit = self.permits.acquire().await;
        {
            let mut queue = self.queue.lock();
            queue.running = queue.next.take();
        }
        let view = self.tracker.refresh().await;
        let ours = sender.subscribe();
        (self.queue.lock().running).take_if(|running| running.same_channel(&ours));
        sender.send_replace(Some(view.map(|view| view.version.snapshot.clone())));
    }
}
