//! A write to many partitions.
//!
//! Rows wait in memory, within a budget, and go to each partition as uncommitted files. Only when
//! every partition's share has been worked out are new partitions created and the files committed.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::scalar::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};

use super::commit::commit_together;
use super::partition_writer::{Change, Outlet};
use crate::catalog::{Part, Partitioned, Properties, Target, across, each_to_its_end};
use crate::dataset::{Matching, Revision, Rows, Tally, WriteMode, size_of_batch};
use crate::error::{Error, Result};
use crate::limits::within;
use crate::partition::{self, tree};

const BUFFER_BYTES: usize = 128 << 20;

pub struct Written {
    pub part: Part,
    pub tally: Tally,
    pub version: u64,
}

pub struct Router<'a> {
    target: &'a Target,
    partitioned: &'a Partitioned,
    change: &'a Change,
    /// By spec and values.
    outlets: HashMap<(u32, Vec<ScalarValue>), Outlet<'a>>,
    new_partitions: usize,
    /// The rest applies to a full selector alone.
    pub branch: Revision,
    pub mode: WriteMode,
    pub properties: Properties,
}

impl<'a> Router<'a> {
    pub fn new(target: &'a Target, change: &'a Change) -> Result<Self> {
        Ok(Self {
            target,
            partitioned: target.partitioned()?,
            change,
            outlets: HashMap::new(),
            new_partitions: 0,
            branch: Revision::default(),
            mode: WriteMode::Append,
            properties: Properties::new(),
        })
    }

    /// Has this partition written even if it gets no rows, and refuses before any upload.
    pub async fn require(&mut self, values: Vec<ScalarValue>) -> Result<()> {
        let outlet = self.outlet(values)?;
        outlet.is_required = true;
        outlet.begin().await.map(drop)
    }

    pub async fn write(mut self, rows: Option<Rows>) -> Result<Vec<Written>> {
        match self.stage(rows).await {
            Ok(()) => self.commit().await,
            Err(error) => {
                self.abandon().await;
                Err(error)
            }
        }
    }

    /// The outlet of a partition of the newest spec.
    fn outlet(&mut self, values: Vec<ScalarValue>) -> Result<&mut Outlet<'a>> {
        use std::collections::hash_map::Entry::{Occupied, Vacant};
        let (view, catalog) = (&self.partitioned.view, &self.target.catalog);
        let slot = match self.outlets.entry((view.layout.newest.id, values)) {
            Occupied(slot) => return Ok(slot.into_mut()),
            Vacant(slot) => slot,
        };
        let values = &slot.key().1;
        let known = tree::get(&view.snapshot, &view.layout.newest, values)?;
        let row = if let Some(row) = known {
            row.clone()
        } else {
            self.new_partitions += 1;
            let limit = catalog.limits.max_new_partitions;
            if !matches!(self.change, Change::Take { .. }) {
                within(
                    "new partitions in one request",
                    self.new_partitions,
                    limit,
                    "--max-new-partitions",
                )?;
            }
            catalog.propose(view, values)?.with_properties(&self.properties)
        };
        let part = self.target.part_for(values.clone(), &row)?;
        let mut outlet = Outlet::new(self.target, self.change, part, known.is_none());
        (outlet.branch, outlet.mode) = (self.branch.clone(), self.mode);
        Ok(slot.insert(outlet))
    }

    /// Gets every row into storage and every partition into the manifest.
    pub async fn stage(&mut self, rows: Option<Rows>) -> Result<()> {
        if let Some(rows) = rows {
            self.route(rows).await?;
        }
        if let Some(filter) = self.change.reach() {
            for part in self.target.parts(filter.as_ref())? {
                let (_, partition) = part.partition()?;
                let key = (partition.spec.id, partition.values);
                self.outlets
                    .entry(key)
                    .or_insert_with(|| Outlet::new(self.target, self.change, part, false));
            }
        }
        if let Change::Merge(matching) = self.change
            && matching.inserts
        {
            self.place_arrivals(matching).await?;
        }
        let stages = self.outlets.values_mut().map(|outlet| Box::pin(outlet.stage()));
        each_to_its_end(stages.collect()).await.into_iter().collect::<Result<()>>()?;
        self.outlets.retain(|_, outlet| outlet.has_work());
        self.create_partitions().await
    }

    async fn route(&mut self, rows: Rows) -> Result<()> {
        self.target.for_writing()?;
        let rules =
            Arc::new((self.partitioned.view.layout.clone(), self.partitioned.selection.clone()));
        // An empty batch first, so that a wrong schema is refused even if no rows follow.
        let mut batches =
            stream::iter([Ok(RecordBatch::new_empty(rows.schema))]).chain(rows.batches);
        let (mut waiting, limits) = (0, self.target.catalog.limits);
        while let Some(batch) = batches.try_next().await? {
            let rules = rules.clone();
            let routed = tokio::task::spawn_blocking(move || {
                partition::route(&rules.0, &rules.1, &batch, &limits)
            });
            for (values, batch) in routed.await?? {
                let bytes = size_of_batch(&batch);
                let outlet = self.outlet(values)?;
                outlet.waiting.push(batch);
                outlet.waiting_bytes += bytes;
                waiting += bytes;
            }
            if waiting > BUFFER_BYTES {
                // Those above half the average hold most of the bytes, and make the larger files.
                self.flush(waiting / self.outlets.len().max(1) / 2).await?;
                waiting = self.outlets.values().map(|outlet| outlet.waiting_bytes).sum();
            }
        }
        self.flush(0).await
    }

    async fn flush(&mut self, least_bytes: usize) -> Result<()> {
        let due = self.outlets.values_mut().filter(|outlet| outlet.waiting_bytes >= least_bytes);
        each_to_its_end(due.map(|outlet| Box::pin(outlet.flush())).collect())
            .await
            .into_iter()
            .collect()
    }

    /// Tells each partition which rows of a merge it is to insert, unless it matches them itself.
    async fn place_arrivals(&mut self, matching: &Matching) -> Result<()> {
        let layout = &self.partitioned.view.layout;
        let mut matched_in = HashMap::new();
        if layout.has_evolved() || !layout.newest.columns().all(|key| matching.is_on(key)) {
            let opened = self.target.open(matching.reach().as_ref()).await?;
            let find =
                |(part, shard)| async move { Ok((part, matching.find(&shard).await?.matched)) };
            for (part, matched) in across(opened, find).await? {
                let (_, partition) = Part::partition(&part)?;
                let key = Arc::new((partition.spec.id, partition.values));
                matched_in.extend(matched.into_iter().map(|position| (position, key.clone())));
            }
        }
        let keys = matching.columns(&layout.newest.columns().collect::<Vec<_>>())?;
        for (values, mut positions) in partition::groups(&layout.newest, &keys)? {
            let is_here = |key: &Arc<(u32, Vec<_>)>| key.0 == layout.newest.id && key.1 == values;
            positions.retain(|position| matched_in.get(position).is_none_or(is_here));
            if !positions.is_empty() {
                self.outlet(values)?.arrivals = positions;
            }
        }
        Ok(())
    }

    async fn create_partitions(&mut self) -> Result<()> {
        let new: Vec<_> = self.outlets.iter_mut().filter(|(_, outlet)| outlet.is_new).collect();
        if new.is_empty() {
            return Ok(());
        }
        let proposals = new.iter().map(|(key, outlet)| (key.1.clone(), outlet.part.entry.clone()));
        let rows =
            self.target.catalog.create_partitions(&self.partitioned.view, proposals.collect());
        let rows = rows.await?;
        let mut moves = Vec::new();
        for ((key, outlet), row) in new.into_iter().zip(rows) {
            outlet.part = self.target.part_for(key.1.clone(), &row)?;
            outlet.is_new = false;
            moves.extend(outlet.draft.as_mut().map(|draft| (draft, outlet.part.table())));
        }
        for (draft, table) in moves {
            draft.move_to(table?).await?;
        }
        Ok(())
    }

    pub async fn abandon(self) {
        for outlet in self.outlets.into_values() {
            outlet.abandon().await;
        }
    }

    pub async fn commit(self) -> Result<Vec<Written>> {
        let (view, mut outlets) =
            (&self.partitioned.view, self.outlets.into_values().collect::<Vec<_>>());
        let outcomes = if view.layout.settings.atomic && !outlets.is_empty() {
            match commit_together(view, &mut outlets).await {
                Ok(versions) => versions.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error); outlets.len()],
            }
        } else {
            each_to_its_end(
                outlets.iter_mut().map(|outlet| Box::pin(outlet.commit_alone())).collect(),
            )
            .await
        };
        let mut named = Vec::new();
        for (outlet, outcome) in outlets.into_iter().zip(outcomes) {
            let (part, tally) = (outlet.part.clone(), outlet.tally());
            let unchanged = outlet.staged_on.unwrap_or(1);
            self.target.catalog.upkeep.note(&part);
            if outcome.as_ref().is_err_and(|error| !error.leaves_doubt()) {
                outlet.abandon().await;
            }
            let (_, partition) = part.partition()?;
            let may_name = self.partitioned.selection.may_name(partition.spec, &partition.values);
            let name = if may_name { part.name()? } else { "a shared partition".into() };
            named.push((
                name,
                outcome.map(|version| Written {
                    part,
                    tally,
                    version: version.unwrap_or(unchanged),
                }),
            ));
        }
        settle(named)
    }
}

/// All the commits, or an error that says which partitions took their rows.
fn settle(outcomes: Vec<(String, Result<Written>)>) -> Result<Vec<Written>> {
    let names = |test: fn(&Result<Written>) -> bool| {
        let passing = outcomes.iter().filter(|(_, outcome)| test(outcome));
        passing.map(|(name, _)| name.as_str()).collect::<Vec<_>>()
    };
    let committed = names(Result::is_ok);
    if let Some(failure) = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().err())
        && !committed.is_empty()
    {
        tracing::error!(cause = %failure, "a write was applied in part");
        let unknown = names(|outcome| outcome.as_ref().is_err_and(Error::leaves_doubt));
        return Err(Error::InvalidState(format!(
            "the rows for {committed:?} were committed, those for {unknown:?} may have been, and \
             no others were ({})",
            failure.public_message()
        )));
    }
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}
