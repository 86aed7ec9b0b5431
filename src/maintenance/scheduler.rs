//! `optimize`, and the upkeep that each partition gets in the background.
//!
//! A partition that this replica writes is looked at within a second. A round over all of them
//! finds what other replicas and crashes left, and prunes versions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::tasks::Task;
use crate::catalog::{self, Catalog, MOUNT, Part, Target, View, across};
use crate::data::{Base, dropped};
use crate::dataset::{self, Chores, Draft, Effort, Optimized, Revision, WriteMode};
use crate::error::{Error, Result};
use crate::manifest::Kind;
use crate::metrics::METRICS;
use crate::partition::{Layout, Selection};
use crate::runtime::heavy;
use crate::storage::Location;

const MOST_NOTED: usize = 4096;
const PAUSE: Duration = Duration::from_millis(500);
/// How often tasks are looked for when upkeep is off or rare.
const LONGEST_TASK_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Copy, clap::Args)]
#[command(next_help_heading = "Upkeep")]
pub struct UpkeepOptions {
    /// How often every partition is checked for compaction, indexing and pruning; 0s turns that off
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    upkeep_interval: Duration,
    /// How long a replaced version of a partition is kept
    #[arg(long, value_name = "DURATION", default_value = "1d", value_parser = humantime::parse_duration)]
    version_retention: Duration,
}

/// Further work on a partition in each round, which a higher layer knows of.
pub type Extra = fn(Target) -> BoxFuture<'static, Result<()>>;

pub struct Upkeep {
    options: UpkeepOptions,
    /// The partitions written since they were last looked at, and since when.
    pub noted: Mutex<HashMap<Location, (Part, Instant)>>,
}

impl Upkeep {
    pub fn new(options: UpkeepOptions) -> Self {
        Self { options, noted: Mutex::default() }
    }

    pub fn note(&self, part: &Part) {
        let mut noted = self.noted.lock();
        if part.home.is_some() && noted.len() < MOST_NOTED {
            noted.entry(part.location.clone()).or_insert_with(|| (part.clone(), Instant::now()));
        }
    }
}

impl Target {
    /// Merges logs, compacts, updates indexes and prunes versions older than `retention`.
    pub async fn optimize(&self, retention: Option<Duration>) -> Result<Optimized> {
        let retention = retention.unwrap_or(self.catalog.upkeep.options.version_retention);
        let mut done = Vec::new();
        for part in self.whole_parts()? {
            part.require_unpinned()?;
            done.push(part.tend(Effort::Everything).await?);
            done.push(part.prune(retention).await?);
        }
        Ok(done.into_iter().sum())
    }
}

impl Catalog {
    pub fn note_write(&self, part: &Part) {
        self.upkeep.note(part);
    }

    /// Runs for as long as the server does.
    pub async fn keep_up_forever(self: Arc<Self>, extra: Extra) {
        let interval = self.upkeep.options.upkeep_interval;
        let every = |pause: Duration, catalog: Arc<Self>, extra: Option<Extra>| async move {
            loop {
                if extra.is_some() {
                    tokio::time::sleep(pause).await;
                }
                report(catalog.round(extra).await);
                if extra.is_none() {
                    tokio::time::sleep(pause).await;
                }
            }
        };
        if interval.is_zero() {
            tokio::spawn(every(LONGEST_TASK_INTERVAL, self.clone(), None));
        } else {
            tokio::spawn(every(interval.min(LONGEST_TASK_INTERVAL), self.clone(), None));
            tokio::spawn(every(interval, self.clone(), Some(extra)));
        }
        loop {
            tokio::time::sleep(PAUSE).await;
            let noted: Vec<_> = self.upkeep.noted.lock().drain().map(|(_, noted)| noted).collect();
            let oldest = noted.iter().map(|(_, since)| since.elapsed()).max();
            METRICS.upkeep_lag.set(oldest.unwrap_or_default().as_secs_f64());
            for (part, _) in noted {
                report(Box::pin(self.look_at(part, !interval.is_zero())).await);
            }
        }
    }

    async fn look_at(self: &Arc<Self>, part: Part, tends: bool) -> Result<()> {
        let part = part.refreshed().await?;
        let (catalog, view) = (self.clone(), part.partition()?.0.clone());
        if Task::of(&view.snapshot)?.is_some() {
            tokio::spawn(async move { report(catalog.finish_tasks(&view).await) });
        }
        part.undo_reshape().await?;
        if tends {
            part.tend(Effort::Due).await?;
        }
        Ok(())
    }

    pub async fn partitioned_namespaces(&self) -> Result<Vec<Result<View>>> {
        let root = self.manifest().latest().await?;
        if Layout::is_recorded_in(root.metadata()) {
            return Ok(vec![self.root.view(root)]);
        }
        let folders =
            move || root.all(Kind::Namespace).filter_map(|row| row.property(MOUNT)).collect();
        let folders: Vec<String> = tokio::task::spawn_blocking(folders).await?;
        across(folders, |folder| async move { Ok(self.view_of(&folder).await) }).await
    }

    /// Finishes tasks, or with `extra` tends every partition.
    async fn round(self: &Arc<Self>, extra: Option<Extra>) -> Result<()> {
        for view in self.partitioned_namespaces().await? {
            let Ok(view) = view.inspect_err(|cause| report(Err(cause.clone()))) else { continue };
            let Some(extra) = extra else {
                report(Box::pin(self.finish_tasks(&view)).await);
                continue;
            };
            for part in self
                .all_parts(&view)
                .inspect_err(|cause| report(Err(cause.clone())))
                .unwrap_or_default()
            {
                let tend = async {
                    let part = part.refreshed().await?;
                    let (view, partition) = part.partition()?;
                    part.undo_reshape().await?;
                    part.merge_log().await?;
                    extra(self.own_target(view.clone(), Selection::of(&partition))).await?;
                    part.tend(Effort::Due).await?;
                    part.prune(self.upkeep.options.version_retention).await.map(drop)
                };
                report(Box::pin(tend).await);
            }
        }
        Ok(())
    }
}

fn report(outcome: Result<()>) {
    match outcome {
        Ok(()) => {}
        Err(cause @ Error::Conflict(_)) => tracing::debug!(%cause, "upkeep gave way"),
        Err(cause) => tracing::warn!(%cause, "upkeep failed and will be tried again"),
    }
}

impl Part {
    /// This dataset as the latest manifest has it, with all its rows.
    pub async fn refreshed(&self) -> Result<Self> {
        let mut part = Self { filter: None, ..self.clone() };
        if let Some(home) = &mut part.home {
            home.view = home.view.refreshed().await?;
            let row = catalog::require_unchanged(&home.view.snapshot, &self.entry);
            part.entry = row.map_err(|_| dropped())?.clone();
        }
        Ok(part)
    }

    pub async fn merge_log(&self) -> Result<()> {
        let table = &self.table()?;
        let step = |Base { dataset, guard, .. }| async move {
            let Some(dataset) = dataset else { return Ok(None) };
            let mut draft = Draft::new(table.clone(), Some(dataset.clone()), WriteMode::Append);
            draft.guard = guard;
            if !Box::pin(table.stage_log(&dataset, &mut draft)).await? {
                return Ok(None);
            }
            Box::pin(draft.commit()).await.map(Some)
        };
        if let Some(head) = self.head().await?
            && table.has_unmerged_log(&head).await?
        {
            while self.advance(step).await?.is_some() {}
        }
        Ok(())
    }

    async fn tend(&self, effort: Effort) -> Result<Optimized> {
        let turn = self.table()?.upkeep_turn.clone();
        let turn = match effort {
            Effort::Everything => {
                self.merge_log().await?;
                turn.lock_owned().await
            }
            Effort::Due => {
                let Ok(turn) = turn.try_lock_owned() else { return Ok(Optimized::default()) };
                turn
            }
        };
        let part = self.refreshed().await?;
        let wanted = part.layout().map(|it| it.settings.indexes.clone()).unwrap_or_default();
        let Some(head) = part.head().await?.filter(|it| !dataset::is_sealed(it.manifest())) else {
            return Ok(Optimized::default());
        };
        if part.require_unpinned().is_err() || Chores::of(&head, &wanted, effort).await?.is_empty()
        {
            return Ok(Optimized::default());
        }
        let work = async move {
            let (wanted, _turn) = (&wanted, turn);
            let run = |mut dataset| async move {
                let done = Chores::of(&dataset, wanted, effort).await?.run(&mut dataset).await?;
                Ok((dataset, done))
            };
            Ok(part.table()?.rewrite(part.alter(&Revision::default(), run)).await?.1)
        };
        heavy(work).await
    }

    async fn prune(&self, retention: Duration) -> Result<Optimized> {
        let part = self.refreshed().await?;
        match part.open(&Revision::default()).await? {
            Some(current) if part.require_unpinned().is_ok() => {
                part.table()?.prune(&current, retention).await
            }
            _ => Ok(Optimized::default()),
        }
    }
}
