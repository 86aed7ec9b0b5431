//! Reading a target's rows and what is known about them.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::Expr;
use futures::TryStreamExt;

use crate::catalog::{Part, Target, across, only_declared};
use crate::dataset::{Revision, Rows, Shard, Stats};
use crate::error::Result;
use crate::query::{self, FanOut, Plan, Query};
use crate::sql::Filter;

/// How many partitions a plan names.
const MOST_NAMED: usize = 100;

/// Datasets that are open at one state, for any number of queries.
pub struct Reading {
    pub parts: Vec<Part>,
    pub rows: FanOut,
}

impl Target {
    /// Whether a read goes to the partitions as a set. Only a snapshot is a past state of that.
    fn fans_out(&self, revision: &Revision) -> bool {
        self.is_virtual() && revision.version.is_none() && revision.branch.is_none()
    }

    /// Opens the partitions in which a row can pass `filter`, now or in a snapshot.
    pub async fn read(&self, tag: Option<&str>, filter: Option<&Filter>) -> Result<Reading> {
        let layout = &self.partitioned()?.view.layout;
        let opened = match tag {
            Some(tag) => self.open_snapshot(tag).await?,
            None => self.open(bind(filter, &layout.arrow_schema)?.as_ref()).await?,
        };
        let (parts, shards): (_, Vec<_>) = opened.into_iter().unzip();
        let then = shards.first().filter(|_| tag.is_some());
        let rows = FanOut {
            schema: then
                .map_or(layout.arrow_schema.clone(), |it| Arc::new(it.dataset.schema().into())),
            shards: shards.into(),
            indexes: layout.settings.indexes.clone(),
            memory_bytes: self.catalog.limits.max_query_memory,
        };
        Ok(Reading { parts, rows })
    }

    async fn plan(&self, revision: &Revision, query: &Query) -> Result<(Reading, Plan)> {
        // Text is scored against every row, and a post-filter sees the best of every row.
        let prunes = query.text.is_none() && (query.prefilter || query.nearest.is_none());
        let reading =
            self.read(revision.tag.as_deref(), query.filter.as_ref().filter(|_| prunes)).await?;
        let plan = Box::pin(reading.rows.plan(query)).await?;
        Ok((reading, plan))
    }

    /// The one whole dataset. A partition that is only declared reads as empty.
    async fn only(&self, revision: &Revision) -> Result<Shard> {
        let part = self.whole()?;
        match (part.read(revision).await?, part.layout()) {
            (Some(shard), _) => Ok(shard),
            (None, Some(layout)) => {
                Ok(Shard::whole(query::empty_dataset(&layout.arrow_schema).await?.into()))
            }
            (None, None) => Err(only_declared()),
        }
    }

    pub async fn query(&self, revision: &Revision, query: &Query) -> Result<Rows> {
        if self.fans_out(revision) {
            return self.plan(revision, query).await?.1.run();
        }
        query.run(&self.only(revision).await?.dataset).await
    }

    pub async fn count(&self, revision: &Revision, filter: Option<&Filter>) -> Result<u64> {
        let (schema, shards) = if self.fans_out(revision) {
            let rows = self.read(revision.tag.as_deref(), filter).await?.rows;
            (rows.schema, rows.shards)
        } else if let Some(shard) = self.whole()?.read(revision).await? {
            (Arc::new(shard.dataset.schema().into()), [shard].into())
        } else if let Some(layout) = self.layout() {
            (layout.arrow_schema.clone(), [].into())
        } else {
            return Ok(0);
        };
        let filter = &bind(filter, &schema)?;
        let counts =
            across(shards.to_vec(), |shard| async move { shard.count(filter.as_ref()).await });
        Ok(counts.await?.into_iter().sum())
    }

    pub async fn explain(
        &self,
        revision: &Revision,
        query: &Query,
        verbose: bool,
    ) -> Result<String> {
        if self.fans_out(revision) {
            let (reading, plan) = self.plan(revision, query).await?;
            return Ok(self.pruning(&reading)? + &plan.show(verbose));
        }
        self.without_paths(&query.explain(&self.only(revision).await?.dataset, verbose).await?)
    }

    pub async fn analyze(&self, revision: &Revision, query: &Query) -> Result<String> {
        if self.fans_out(revision) {
            let (reading, plan) = self.plan(revision, query).await?;
            plan.run()?.batches.try_for_each(|_| std::future::ready(Ok(()))).await?;
            return Ok(self.pruning(&reading)? + &plan.show(false));
        }
        self.without_paths(&query.analyze(&self.only(revision).await?.dataset).await?)
    }

    /// The partitions kept and pruned, of those that the caller may know of.
    fn pruning(&self, reading: &Reading) -> Result<String> {
        let partitioned = self.partitioned()?;
        let (view, granted) = (&partitioned.view, partitioned.selection.widened());
        let is_kept = |id: &str| reading.parts.iter().any(|part| part.entry.id() == id);
        let (mut kept, mut pruned) = (Vec::new(), Vec::new());
        for partition in granted.visible_partitions(&view.layout, &view.snapshot, None)? {
            let names = if is_kept(partition.entry.id()) { &mut kept } else { &mut pruned };
            names.push(partition.segments(&view.layout)?.join(crate::id::DELIMITER));
        }
        let counts = format!("Partitions: kept={}, pruned={}\n", kept.len(), pruned.len());
        let [kept, pruned] = [kept, pruned].map(|mut names| {
            names.sort();
            let more = if names.len() > MOST_NAMED { ", …" } else { "" };
            names.truncate(MOST_NAMED);
            names.join(", ") + more
        });
        Ok(format!("{counts}  kept: {kept}\n  pruned: {pruned}\n"))
    }

    /// Plans name files by where the server keeps them, which a client of the gateway is not told.
    fn without_paths(&self, plan: &str) -> Result<String> {
        Ok(plan.replace(self.whole()?.location.path().as_ref(), &self.id.to_string()))
    }

    pub async fn stats(&self, revision: &Revision) -> Result<Stats> {
        if !self.fans_out(revision) {
            return Stats::of(&self.whole()?.written(revision).await?).await;
        }
        let of = |part: Part| async move {
            match part.open(revision).await? {
                Some(dataset) => Stats::of(&dataset).await,
                None => Ok(Stats::default()),
            }
        };
        Ok(across(self.whole_parts()?, of).await?.into_iter().fold(Stats::default(), Stats::and))
    }
}

fn bind(filter: Option<&Filter>, schema: &SchemaRef) -> Result<Option<Expr>> {
    filter.map(|filter| filter.bind(schema)).transpose()
}
