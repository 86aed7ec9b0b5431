//! Changing a target's rows. No change may move a row out of its partition.
//!
//! Lance changes one whole dataset by itself. Anything else is staged for each partition first.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::StreamExt;

use super::fanout_writer::Router;
use super::insert::set_properties;
use super::partition_writer::Change;
use crate::catalog::{Properties, Target, check_properties};
use crate::dataset::{
    self, Assignments, Commit, Matching, Merge, Revision, RowMask, Rows, Tally, Update,
};
use crate::error::{Error, Result};
use crate::sql::Filter;
use crate::{partition, query};

impl Target {
    fn is_staged(&self, branch: &Revision) -> bool {
        let is_atomic = self.layout().is_some_and(|layout| layout.settings.atomic);
        branch.is_latest() && (self.is_virtual() || is_atomic)
    }

    async fn to_change(&self, branch: &Revision) -> Result<Arc<lance::Dataset>> {
        let part = self.whole()?;
        let dataset = part.to_change(branch).await?;
        part.table()?.require_merged_log(&dataset).await?;
        self.catalog.upkeep.note(part);
        Ok(Arc::new(dataset))
    }

    /// What a virtual table gives for its version. The manifest's would show how busy others are.
    pub fn nominal_version(&self) -> u64 {
        self.layout().map_or(0, |layout| layout.newest.id.into())
    }

    /// Runs to its end even if the caller hangs up, which would leave some partitions changed.
    async fn apply(&self, change: Change) -> Result<(Commit, Tally)> {
        let target = self.clone();
        let write = async move { Router::new(&target, &change)?.write(None).await };
        let written = tokio::spawn(Box::pin(write)).await??;
        let version = match (written.first(), self.whole()) {
            (Some(only), _) if !self.is_virtual() => only.version,
            (_, Ok(part)) => part.pinned().version.unwrap_or(1),
            _ => self.nominal_version(),
        };
        Ok((Commit { version, transaction_id: None }, written.iter().map(|it| it.tally).sum()))
    }

    /// Gives the commit and the number of rows changed.
    pub async fn update(
        &self,
        branch: &Revision,
        update: &Update,
        properties: Properties,
    ) -> Result<(Commit, u64)> {
        check_properties(&properties)?;
        if !self.is_virtual() || !properties.is_empty() {
            self.whole()?;
        }
        let mut staged = None;
        if let Some((layout, selection)) = self.layout().zip(self.selection()) {
            // Only the staged way sees the new values before they are committed.
            let is_key = |name: &str| {
                let column = layout.schema.field_case_insensitive(name).map(|field| &*field.name);
                column.is_some_and(|column| selection.rows().columns().contains(&column))
            };
            let sets_a_key = update.values.iter().any(|(name, _)| is_key(name));
            if sets_a_key && !branch.is_latest() {
                return Err(Error::invalid(
                    "key columns cannot be updated on a branch; leave them out",
                ));
            }
            if sets_a_key || self.is_staged(branch) {
                staged = Some(Assignments::new(update, &layout.schema)?);
            }
        }
        let done = match staged {
            Some(update) => {
                self.apply(Change::Update(update)).await.map(|(commit, it)| (commit, it.updated))?
            }
            None => update.run(self.to_change(branch).await?).await?,
        };
        if !properties.is_empty() {
            let manifest =
                self.partitioned.as_ref().map_or(self.catalog.manifest(), |it| &it.view.manifest);
            set_properties(manifest, self.whole()?.clone(), properties).await?;
        }
        Ok(done)
    }

    /// Gives the commit and the number of rows deleted.
    pub async fn delete(&self, branch: &Revision, filter: &Filter) -> Result<(Commit, u64)> {
        if !self.is_staged(branch) {
            return dataset::delete(self.to_change(branch).await?, filter).await;
        }
        self.require_exists(branch).await?;
        self.delete_staged(filter).await
    }

    /// A delete from partitions, which leaves its filter in no file.
    pub async fn delete_staged(&self, filter: &Filter) -> Result<(Commit, u64)> {
        let filter = filter.bind(&self.partitioned()?.view.layout.arrow_schema)?;
        self.apply(Change::Delete(Some(filter)))
            .await
            .map(|(commit, tally)| (commit, tally.deleted))
    }

    pub async fn merge(
        &self,
        branch: &Revision,
        merge: &Merge,
        rows: Rows,
    ) -> Result<(Commit, Tally)> {
        if self.is_staged(branch) {
            return self.merge_staged(merge, rows).await;
        }
        let is_unwritten = match self.whole() {
            Ok(part) => part.open(branch).await?.is_none(),
            Err(Error::TableNotFound(_)) if branch.is_latest() => true,
            Err(refusal) => return Err(refusal),
        };
        if is_unwritten {
            return self.merge_into_nothing(merge, rows).await;
        }
        merge.run(self.to_change(branch).await?, self.own_rows(rows)?).await
    }

    /// A merge into partitions that is worked out again whenever another writer came first.
    pub async fn merge_staged(&self, merge: &Merge, rows: Rows) -> Result<(Commit, Tally)> {
        let layout = &self.partitioned()?.view.layout;
        let rows =
            dataset::gather(self.own_rows(rows)?, self.catalog.limits.max_batch_bytes).await?;
        self.apply(Change::Merge(Box::new(Matching::new(merge, &layout.schema, rows)?))).await
    }

    /// Writes the first version with no rows, so that merges which race for it still match.
    async fn merge_into_nothing(&self, merge: &Merge, rows: Rows) -> Result<(Commit, Tally)> {
        let rows = self.own_rows(rows)?;
        // A dry run first, so that a merge that cannot work creates nothing.
        let schema = self.layout().map_or(&rows.schema, |layout| &layout.arrow_schema);
        let no_rows = Rows::of(rows.schema.clone(), Vec::new());
        merge.run(Arc::new(query::empty_dataset(schema).await?), no_rows).await?;
        let part = self.write_empty(rows.schema.clone()).await?;
        merge.run(Arc::new(part.to_change(&Revision::default()).await?), rows).await
    }

    /// Fills in and checks the key columns of rows, and adds no other column.
    pub fn own_rows(&self, rows: Rows) -> Result<Rows> {
        let Some(partitioned) = &self.partitioned else {
            return Ok(rows);
        };
        let (layout, selection) = (partitioned.view.layout.clone(), partitioned.selection.clone());
        let keys: BTreeSet<_> = selection.rows().columns().into_iter().collect();
        let fields = layout.arrow_schema.fields().iter().enumerate();
        let kept = fields.filter(|(_, field)| {
            keys.contains(field.name().as_str()) || rows.schema.index_of(field.name()).is_ok()
        });
        let schema = Arc::new(
            layout.arrow_schema.project(&kept.map(|(position, _)| position).collect::<Vec<_>>())?,
        );
        let admit = {
            let (schema, limits) = (schema.clone(), self.catalog.limits);
            move |batch| partition::admit(&layout, &schema, &selection, &batch, &limits)
        };
        admit(RecordBatch::new_empty(rows.schema))?;
        Ok(Rows { schema, batches: rows.batches.map(move |batch| admit(batch?)).boxed() })
    }
}
