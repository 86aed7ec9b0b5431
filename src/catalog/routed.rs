//! Writing a stream of rows into the partitions that they belong to.
//!
//! Rows wait in memory, within a budget, and go to each partition as uncommitted files. Only when
//! the whole stream has been checked are new partitions created and the files committed.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::scalar::ScalarValue;
use futures::{StreamExt, TryStreamExt, stream};

use super::Properties;
use super::target::{FAN_OUT, Part, Partitioned, Target};
use crate::error::{Error, Result};
use crate::id::DELIMITER;
use crate::limits::within;
use crate::partition::{self, Partition, tree};
use crate::table::{Draft, Revision, Rows, WriteMode, size_of_batch};

const BUFFER_BYTES: usize = 128 << 20;

pub(super) struct Written {
    pub part: Part,
    pub rows: usize,
    pub version: u64,
}

struct Router<'a> {
    target: &'a Target,
    partitioned: &'a Partitioned,
    branch: &'a Revision,
    mode: WriteMode,
    properties: &'a Properties,
    outlets: HashMap<Vec<ScalarValue>, Outlet>,
    new_partitions: usize,
}

/// The rows of this request for one partition.
struct Outlet {
    part: Part,
    /// Whether `part` is only proposed, in a folder that no manifest names.
    is_new: bool,
    draft: Option<Draft>,
    waiting: Vec<RecordBatch>,
    waiting_bytes: usize,
}

pub(super) async fn write(
    target: &Target,
    branch: &Revision,
    mode: WriteMode,
    properties: &Properties,
    rows: Rows,
) -> Result<Vec<Written>> {
    let partitioned = target.for_writing()?;
    let mut router = Router {
        target,
        partitioned,
        branch,
        mode,
        properties,
        outlets: HashMap::new(),
        new_partitions: 0,
    };
    match partitioned.full(&target.id, target.role) {
        // A full selector writes its partition even with no rows, and is refused before the upload.
        Ok(values) => router.outlet(values)?.begin(branch, mode).await.map(drop)?,
        Err(refusal) if mode != WriteMode::Append || !branch.is_latest() => return Err(refusal),
        Err(_) => {}
    }
    if let Err(error) = router.stage(rows).await {
        router.abandon().await;
        return Err(error);
    }
    router.commit().await
}

impl Router<'_> {
    fn outlet(&mut self, values: Vec<ScalarValue>) -> Result<&mut Outlet> {
        use std::collections::hash_map::Entry::{Occupied, Vacant};
        let slot = match self.outlets.entry(values) {
            Occupied(slot) => return Ok(slot.into_mut()),
            Vacant(slot) => slot,
        };
        let (view, catalog) = (&self.partitioned.view, &self.target.catalog);
        let known = tree::get(&view.snapshot, &view.layout.newest, slot.key())?;
        let row = if let Some(row) = known {
            row.clone()
        } else {
            self.new_partitions += 1;
            let limit = catalog.limits.max_new_partitions;
            within(
                "new partitions in one request",
                self.new_partitions,
                limit,
                "--max-new-partitions",
            )?;
            catalog.propose(view, slot.key())?.with_properties(self.properties)
        };
        let part = self.target.part_for(slot.key().clone(), &row)?;
        Ok(slot.insert(Outlet {
            part,
            is_new: known.is_none(),
            draft: None,
            waiting: Vec::new(),
            waiting_bytes: 0,
        }))
    }

    /// Gets every row into storage and every partition into the manifest.
    async fn stage(&mut self, rows: Rows) -> Result<()> {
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
        self.flush(0).await?;
        self.create_partitions().await
    }

    async fn flush(&mut self, least_bytes: usize) -> Result<()> {
        let schema = &self.partitioned.view.layout.arrow_schema;
        let due = self.outlets.values_mut().filter(|outlet| outlet.waiting_bytes >= least_bytes);
        let (branch, mode) = (self.branch, self.mode);
        let writes: Vec<_> = due.map(|outlet| outlet.flush(schema, branch, mode)).collect();
        // Every write runs to its end, so that none is still adding files during a clean-up.
        let outcomes: Vec<_> = stream::iter(writes).buffer_unordered(FAN_OUT).collect().await;
        outcomes.into_iter().collect()
    }

    async fn create_partitions(&mut self) -> Result<()> {
        let new: Vec<_> = self.outlets.iter_mut().filter(|(_, outlet)| outlet.is_new).collect();
        if new.is_empty() {
            return Ok(());
        }
        let proposals =
            new.iter().map(|(values, outlet)| ((*values).clone(), outlet.part.entry.clone()));
        let rows = self
            .target
            .catalog
            .create_partitions(&self.partitioned.view, proposals.collect())
            .await?;
        let mut moves = Vec::new();
        for ((values, outlet), row) in new.into_iter().zip(rows) {
            outlet.part = self.target.part_for(values.clone(), &row)?;
            outlet.is_new = false;
            moves.extend(outlet.draft.as_mut().map(|draft| (draft, outlet.part.table())));
        }
        for (draft, table) in moves {
            draft.move_to(table?).await?;
        }
        Ok(())
    }

    async fn abandon(self) {
        for draft in self.outlets.into_values().filter_map(|outlet| outlet.draft) {
            draft.abandon().await;
        }
    }

    async fn commit(self) -> Result<Vec<Written>> {
        let (catalog, layout) = (&self.target.catalog, &self.partitioned.view.layout);
        let mut commits = Vec::new();
        for (values, Outlet { part, draft, .. }) in self.outlets {
            let partition = Partition { spec: &layout.newest, values, entry: &part.entry };
            let name = partition.segments(layout)?.join(DELIMITER);
            commits.extend(draft.map(|draft| async move {
                let rows = draft.num_rows();
                (name, catalog.commit(draft).await.map(|version| Written { part, rows, version }))
            }));
        }
        settle(stream::iter(commits).buffer_unordered(FAN_OUT).collect().await)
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
        tracing::error!(cause = %failure, "an insert was applied in part");
        let unknown =
            names(|outcome| matches!(outcome, Err(Error::Unavailable(_) | Error::Internal(_))));
        return Err(Error::InvalidState(format!(
            "the rows for {committed:?} were committed, those for {unknown:?} may have been, and \
             no others were ({})",
            failure.public_message()
        )));
    }
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

impl Outlet {
    async fn begin(&mut self, branch: &Revision, mode: WriteMode) -> Result<&mut Draft> {
        let draft = match self.draft.take() {
            Some(draft) => draft,
            None => self.part.draft(branch, mode).await?,
        };
        Ok(self.draft.insert(draft))
    }

    async fn flush(
        &mut self,
        schema: &arrow::datatypes::SchemaRef,
        branch: &Revision,
        mode: WriteMode,
    ) -> Result<()> {
        let rows = Rows::of(schema.clone(), std::mem::take(&mut self.waiting));
        self.waiting_bytes = 0;
        let required = self.part.layout.clone();
        let draft = self.begin(branch, mode).await?;
        draft.write(rows).await?;
        required.map_or(Ok(()), |layout| draft.require_schema(&layout.schema))
    }
}
