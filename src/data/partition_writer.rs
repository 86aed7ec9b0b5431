//! One partition's share of a write: the rows routed to it, and what the write does to its own.

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::logical_expr::Expr;

use super::commit::{Base, Work, commit_alone, dropped};
use super::insert::taken;
use crate::catalog::{Part, Target};
use crate::dataset::{
    self, Assignments, Check, Draft, Matching, Revision, RowMask, Rows, Tally, WriteMode,
};
use crate::error::{Error, Result};
use crate::maintenance::{self, TOOK};
use crate::partition::Selection;

pub enum Change {
    Append,
    /// Appends to a partition that must never have had rows.
    Create,
    /// Appends, and deletes the selected rows that were there.
    Replace,
    Delete(Option<Expr>),
    Update(Assignments),
    Merge(Box<Matching>),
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

pub struct Outlet<'a> {
    target: &'a Target,
    change: &'a Change,
    pub part: Part,
    /// Whether `part` is only proposed, in a folder that no manifest names.
    pub is_new: bool,
    pub is_required: bool,
    pub branch: Revision,
    pub mode: WriteMode,
    pub draft: Option<Draft>,
    pub waiting: Vec<RecordBatch>,
    pub waiting_bytes: usize,
    /// The positions of the rows of a merge that belong here.
    pub arrivals: Vec<u64>,
    /// The version that the change was worked out on.
    pub staged_on: Option<u64>,
    routed: u64,
    staged: Tally,
}

impl<'a> Outlet<'a> {
    pub fn new(target: &'a Target, change: &'a Change, part: Part, is_new: bool) -> Self {
        Self {
            target,
            change,
            part,
            is_new,
            is_required: false,
            branch: Revision::default(),
            mode: WriteMode::Append,
            draft: None,
            waiting: Vec::new(),
            waiting_bytes: 0,
            arrivals: Vec::new(),
            staged_on: None,
            routed: 0,
            staged: Tally::default(),
        }
    }

    pub fn tally(&self) -> Tally {
        Tally { inserted: self.staged.inserted + self.routed, ..self.staged }
    }

    pub fn has_work(&self) -> bool {
        self.is_required || self.draft.as_ref().is_some_and(|draft| !draft.is_empty())
    }

    pub async fn begin(&mut self) -> Result<&mut Draft> {
        let draft = if let Some(draft) = self.draft.take() {
            draft
        } else {
            let draft = self.part.draft(&self.branch, self.mode).await;
            // Upkeep finishes or undoes a change of schema that was cut short.
            let draft = draft.inspect_err(|_| self.target.catalog.upkeep.note(&self.part))?;
            self.staged_on = draft.base().map(|base| base.version_id());
            draft
        };
        Ok(self.draft.insert(draft))
    }

    pub async fn flush(&mut self) -> Result<()> {
        let schema = self.part.partition()?.0.layout.arrow_schema.clone();
        let batches = std::mem::take(&mut self.waiting);
        self.routed += batches.iter().map(|batch| batch.num_rows() as u64).sum::<u64>();
        self.waiting_bytes = 0;
        self.begin().await?.write(Rows::of(schema, batches)).await
    }

    /// Works out what the change does to the rows of the draft's base.
    pub async fn stage(&mut self) -> Result<()> {
        let (part, change, check) = (self.part.clone(), self.change, self.check()?);
        let arrivals = self.arrivals.clone();
        let draft = self.begin().await?;
        let shard = draft.base().cloned().map(|dataset| part.shard(dataset));
        if let Some(shard) = shard.as_ref().filter(|_| change.reach().is_some()) {
            part.table()?.require_merged_log(&shard.dataset).await?;
        }
        let staged = match (change, &shard) {
            (Change::Merge(matching), _) => {
                matching.stage(shard.as_ref(), draft, &arrivals, check).await?
            }
            (Change::Create, Some(shard)) if shard.dataset.version_id() > 1 => return Err(taken()),
            (Change::Replace, Some(shard)) => shard.stage_delete(draft, None).await?,
            (Change::Delete(filter), Some(shard)) => {
                shard.stage_delete(draft, filter.as_ref()).await?
            }
            (Change::Update(update), Some(shard)) => update.stage(shard, draft, check).await?,
            _ => Tally::default(),
        };
        if !draft.is_empty()
            && shard.is_some_and(|shard| dataset::is_sealed(shard.dataset.manifest()))
        {
            return Err(Error::sealed());
        }
        self.staged = staged;
        Ok(())
    }

    /// Refuses changed rows that would leave this partition or the caller's grants.
    fn check(&self) -> Result<Check> {
        let own = Selection::of(&self.part.partition()?.1).rows().clone().of_columns();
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
        if !self.target.catalog.is_live(self.part.location()).await? {
            return Err(dropped());
        }
        if !matches!(self.change, Change::Append) {
            return commit_alone(self).await;
        }
        let _turn = self.part.table()?.change_turn.clone().lock_owned().await;
        Box::pin(self.begin().await?.attempt()).await.map(Some)
    }

    pub async fn abandon(self) {
        if let Some(draft) = self.draft {
            draft.abandon().await;
        }
    }
}

#[async_trait]
impl Work for Outlet<'_> {
    fn part(&self) -> &Part {
        &self.part
    }

    async fn commit(&mut self, Base { dataset, content, mut guard }: Base) -> Result<Option<u64>> {
        if let Some(dataset) = &dataset {
            self.part.require_changeable(dataset)?;
        }
        if let Change::Take { source } = self.change {
            if dataset.as_ref().is_some_and(|it| it.config().get(TOOK) == Some(source)) {
                return Ok(None);
            }
            // Asked after the base was opened, so that no other mover can have come in between.
            maintenance::require_moving(self.part.partition()?.0, source).await?;
            guard.notes.insert(TOOK.into(), source.clone());
        }
        let (is_stale, is_unwritten) = (self.staged_on != content, dataset.is_none());
        let draft = self.begin().await?;
        draft.guard = guard;
        draft.rebase(dataset);
        if is_stale {
            draft.restart().await;
            self.stage().await?;
            self.staged_on = content;
        }
        let draft = self.begin().await?;
        if draft.is_empty() && !is_unwritten {
            return Ok(None);
        }
        Box::pin(draft.attempt()).await.map(Some)
    }
}
