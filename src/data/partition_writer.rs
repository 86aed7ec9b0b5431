//! One partition's share of a write: the rows routed to it, and what the write does to its own.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::logical_expr::Expr;

use super::commit::{Base, Work, begin_write, commit_alone, taken};
use crate::catalog::{self, TableHandle, Target, dropped};
use crate::dataset::{
    self, Check, MergePlan, PendingCommit, Revision, RowCounts, RowMask, Rows, UpdatePlan,
    WriteMode,
};
use crate::error::{Conflict, Error, Result};
use crate::format::TOOK_KEY;
use crate::partition::Selection;

pub enum Change {
    Append,
    /// Appends to a partition that must never have had rows.
    Create,
    /// Appends, and deletes the selected rows that were there.
    Replace,
    Delete(Option<Expr>),
    Update(UpdatePlan),
    Merge(Box<MergePlan>),
    /// Appends the rows of the partition that is being moved, once.
    Take {
        source: String,
    },
}

impl Change {
    /// The filter for the partitions whose own rows may change, unless none can.
    #[expect(clippy::option_option, reason = "no partition, every partition, or some")]
    pub fn reach(&self) -> Option<Option<Expr>> {
        match self {
            Self::Append | Self::Create | Self::Take { .. } => None,
            Self::Replace => Some(None),
            Self::Delete(filter) => Some(filter.clone()),
            Self::Update(update) => Some(update.filter.clone()),
            Self::Merge(matching) => Some(matching.reach()),
        }
    }
}

pub struct PartitionWriter<'a> {
    target: &'a Target,
    change: &'a Change,
    pub handle: TableHandle,
    /// Whether `part` is only proposed, in a folder that no manifest names.
    pub is_new: bool,
    pub is_required: bool,
    pub branch: Revision,
    pub mode: WriteMode,
    pub pending: Option<PendingCommit>,
    pub waiting: Vec<RecordBatch>,
    pub waiting_bytes: usize,
    /// The positions of the rows of a merge that belong here.
    pub arrivals: Vec<u64>,
    /// The version that the change was worked out on.
    pub staged_on: Option<u64>,
    routed: u64,
    staged: RowCounts,
}

impl<'a> PartitionWriter<'a> {
    pub fn new(target: &'a Target, change: &'a Change, handle: TableHandle, is_new: bool) -> Self {
        Self {
            target,
            change,
            handle,
            is_new,
            is_required: false,
            branch: Revision::default(),
            mode: WriteMode::Append,
            pending: None,
            waiting: Vec::new(),
            waiting_bytes: 0,
            arrivals: Vec::new(),
            staged_on: None,
            routed: 0,
            staged: RowCounts::default(),
        }
    }

    pub fn counts(&self) -> RowCounts {
        RowCounts { inserted: self.staged.inserted + self.routed, ..self.staged }
    }

    pub fn has_work(&self) -> bool {
        self.is_required || self.pending.as_ref().is_some_and(|pending| !pending.is_empty())
    }

    pub async fn begin(&mut self) -> Result<&mut PendingCommit> {
        let pending = if let Some(pending) = self.pending.take() {
            pending
        } else {
            let pending = begin_write(&self.handle, &self.branch, self.mode).await;
            // Upkeep finishes or undoes a change of schema that was cut short.
            let pending =
                pending.inspect_err(|_| self.target.catalog.written.note(&self.handle))?;
            self.staged_on = pending.base().map(|base| base.version_id());
            pending
        };
        Ok(self.pending.insert(pending))
    }

    pub async fn flush(&mut self) -> Result<()> {
        let schema = self.handle.partition()?.0.layout.arrow_schema.clone();
        let batches = std::mem::take(&mut self.waiting);
        self.routed += batches.iter().map(|batch| batch.num_rows() as u64).sum::<u64>();
        self.waiting_bytes = 0;
        self.begin().await?.write(Rows::of(schema, batches)).await
    }

    /// Works out what the change does to the rows of the draft's base.
    pub async fn stage(&mut self) -> Result<()> {
        let (handle, change, check) = (self.handle.clone(), self.change, self.check()?);
        let arrivals = self.arrivals.clone();
        let pending = self.begin().await?;
        let masked = pending.base().cloned().map(|dataset| handle.masked(dataset));
        if let Some(masked) = masked.as_ref().filter(|_| change.reach().is_some()) {
            dataset::require_merged_wal(&*handle.store()?, &masked.dataset).await?;
        }
        let staged = match (change, &masked) {
            (Change::Merge(matching), _) => {
                matching.stage(masked.as_ref(), pending, &arrivals, check).await?
            }
            (Change::Create, Some(masked)) if masked.dataset.version_id() > 1 => {
                return Err(taken());
            }
            (Change::Replace, Some(masked)) => {
                dataset::stage_delete(&masked, pending, None).await?
            }
            (Change::Delete(filter), Some(masked)) => {
                dataset::stage_delete(&masked, pending, filter.as_ref()).await?
            }
            (Change::Update(update), Some(masked)) => update.stage(masked, pending, check).await?,
            _ => RowCounts::default(),
        };
        if !pending.is_empty()
            && masked.is_some_and(|masked| dataset::is_sealed(masked.dataset.manifest()))
        {
            return Err(Error::Conflict(Conflict::Sealed));
        }
        self.staged = staged;
        Ok(())
    }

    /// Refuses changed rows that would leave this partition or the caller's grants.
    fn check(&self) -> Result<Check> {
        let own = Selection::of(&self.handle.partition()?.1).rows().clone().of_columns();
        let mut bounds = vec![own, self.target.partitioned()?.selection.granted()];
        bounds.retain(|bound| match self.change {
            Change::Update(update) => bound.columns().into_iter().any(|name| update.sets(name)),
            Change::Merge(matching) => bound.columns().into_iter().any(|name| matching.sets(name)),
            _ => false,
        });
        Ok(Arc::new(move |rows| {
            for bound in &bounds {
                if bound.evaluate(rows)?.has_false() {
                    return Err(Error::invalid(
                        "this would move rows to another partition, or out of this key's grants; \
                         delete them here and insert them there",
                    ));
                }
            }
            Ok(())
        }))
    }

    pub async fn commit_alone(&mut self) -> Result<Option<u64>> {
        if !catalog::is_live(&self.target.catalog, self.handle.location()).await? {
            return Err(dropped());
        }
        if !matches!(self.change, Change::Append) {
            return commit_alone(self).await;
        }
        let _turn = self.handle.store()?.mutation_lock.clone().lock_owned().await;
        Box::pin(self.begin().await?.attempt()).await.map(Some)
    }

    pub async fn abandon(self) {
        if let Some(pending) = self.pending {
            pending.abandon().await;
        }
    }
}

#[async_trait]
impl Work for PartitionWriter<'_> {
    fn handle(&self) -> &TableHandle {
        &self.handle
    }

    async fn commit(&mut self, Base { dataset, content, mut guard }: Base) -> Result<Option<u64>> {
        if let Some(dataset) = &dataset {
            self.handle.require_changeable(dataset)?;
        }
        if let Change::Take { source } = self.change {
            if dataset.as_ref().is_some_and(|it| it.config().get(TOOK_KEY) == Some(source)) {
                return Ok(None);
            }
            // Asked after the base was opened, so that no other mover can have come in between.
            catalog::require_moving(self.handle.partition()?.0, source).await?;
            guard.notes.insert(TOOK_KEY.into(), source.clone());
        }
        let (is_stale, is_unwritten) = (self.staged_on != content, dataset.is_none());
        let pending = self.begin().await?;
        pending.guard = guard;
        pending.rebase(dataset);
        if is_stale {
            pending.restart().await;
            self.stage().await?;
            self.staged_on = content;
        }
        let pending = self.begin().await?;
        if pending.is_empty() && !is_unwritten {
            return Ok(None);
        }
        Box::pin(pending.attempt()).await.map(Some)
    }
}
