//! The Prometheus metrics served at `/metrics`. No label ever holds a name that a user chose.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::error::{Error, Result};

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

pub struct Metrics {
    pub requests: Family<Labels<2>, Histogram>,
    pub commit_batches: Histogram,
    pub commit_conflicts: Counter,
    cache_lookups: Family<Labels<2>, Counter>,
    pub cache_bytes: Gauge,
    pub disk_cache_bytes: Gauge,
    pub storage_requests: Family<Labels<1>, Counter>,
    pub vends: Family<Labels<1>, Counter>,
    system_jobs: Family<Labels<2>, Counter>,
    pub maintenance_lag: Gauge<f64, AtomicU64>,
}

impl Metrics {
    fn new() -> Self {
        Self {
            requests: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(1e-4, 2.5, 14))
            }),
            commit_batches: Histogram::new(exponential_buckets(1.0, 4.0, 7)),
            commit_conflicts: Counter::default(),
            cache_lookups: Family::default(),
            cache_bytes: Gauge::default(),
            disk_cache_bytes: Gauge::default(),
            storage_requests: Family::default(),
            vends: Family::default(),
            system_jobs: Family::default(),
            maintenance_lag: Gauge::default(),
        }
    }

    pub fn record_cache_lookup(&self, cache: &'static str, is_hit: bool) {
        let outcome = if is_hit { "hit" } else { "miss" };
        self.cache_lookups.get_or_create(&[("cache", cache), ("outcome", outcome)]).inc();
    }

    pub fn record_job(&self, operation: &'static str, has_succeeded: bool) {
        let outcome = if has_succeeded { "ok" } else { "failed" };
        self.system_jobs.get_or_create(&[("operation", operation), ("outcome", outcome)]).inc();
    }

    /// In the OpenMetrics text format.
    pub fn text(&self) -> Result<String> {
        let mut registry = Registry::with_prefix("pennon");
        registry.register("request_seconds", "Time until a reply begins", self.requests.clone());
        registry.register(
            "commit_batch_size",
            "Changes in one catalog commit",
            self.commit_batches.clone(),
        );
        registry.register(
            "commit_conflicts",
            "Catalog commits lost to another writer",
            self.commit_conflicts.clone(),
        );
        registry.register("cache_lookups", "Look-ups in the caches", self.cache_lookups.clone());
        registry.register("cache_bytes", "Use of --cache-memory", self.cache_bytes.clone());
        registry.register("disk_cache_bytes", "Use of --cache-disk", self.disk_cache_bytes.clone());
        registry.register("storage_requests", "Calls to storage", self.storage_requests.clone());
        registry.register("vends", "Credentials handed out", self.vends.clone());
        registry.register("system_jobs", "Attempts that have ended", self.system_jobs.clone());
        registry.register(
            "upkeep_lag_seconds",
            "Longest wait of a written partition for upkeep",
            self.maintenance_lag.clone(),
        );
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).map_err(Error::internal)?;
        Ok(text)
    }
}
