//! Changing a target's rows and indexes. No change may move a row out of its partition.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::MergeStats;

use super::insert::set_properties;
use super::target::Target;
use super::{Properties, check_properties};
use crate::error::{Error, Result};
use crate::partition;
use crate::table::{
    self, Commit, Filter, Merge, NewIndex, Projection, Query, Revision, RowMask, Rows, Update,
};

impl Target {
    async fn to_change(&self, branch: &Revision) -> Result<Arc<Dataset>> {
        self.whole()?.to_change(branch).await.map(Arc::new)
    }

    /// Gives the commit and the number of rows changed.
    pub async fn update(
        &self,
        branch: &Revision,
        update: &Update,
        properties: Properties,
    ) -> Result<(Commit, u64)> {
        check_properties(&properties)?;
        let dataset = self.to_change(branch).await?;
        self.refuse_moves(&dataset, update).await?;
        let done = update.run(dataset).await?;
        let manifest = self
            .partitioned
            .as_ref()
            .map_or(self.catalog.manifest(), |partitioned| &partitioned.view.manifest);
        set_properties(manifest, self.whole()?.clone(), properties).await?;
        Ok(done)
    }

    /// Works out the new values of key columns first, and checks that they keep to the partition.
    async fn refuse_moves(&self, dataset: &Dataset, update: &Update) -> Result<()> {
        let Some(partitioned) = &self.partitioned else {
            return Ok(());
        };
        let own = partitioned.selection.rows();
        let schema = dataset.schema();
        let is_set = |name: &str, column: &str| {
            schema.field_case_insensitive(column).is_some_and(|field| field.name == name)
        };
        let new_value = |name: &str| {
            update
                .values
                .iter()
                .find(|(column, _)| is_set(name, column))
                .map(|(_, value)| value.clone())
        };
        let keys: std::collections::BTreeSet<&str> = own.columns().into_iter().collect();
        if keys.iter().all(|name| new_value(name).is_none()) {
            return Ok(());
        }
        let value = |name: &&str| {
            ((*name).to_owned(), new_value(name).unwrap_or_else(|| Filter::column(name)))
        };
        let query = Query {
            projection: Projection::Aliases(keys.iter().map(value).collect()),
            filter: update.filter.clone(),
            // Lance refuses a scan that reads nothing, as one of literals would.
            with_row_id: true,
            ..Query::default()
        };
        let mut batches = query.run(dataset).await?.batches;
        while let Some(mut batch) = batches.try_next().await? {
            batch.remove_column(batch.schema_ref().index_of(lance_core::ROW_ID)?);
            if own
                .evaluate(&table::cast_columns(&batch, &partitioned.view.layout.arrow_schema)?)?
                .has_false()
            {
                return Err(Error::invalid(
                    "this update would move rows to another partition; delete them here and insert them there",
                ));
            }
        }
        Ok(())
    }

    /// Gives the commit and the number of rows deleted.
    pub async fn delete(&self, branch: &Revision, filter: &Filter) -> Result<(Commit, u64)> {
        table::delete(self.to_change(branch).await?, filter).await
    }

    pub async fn merge(
        &self,
        branch: &Revision,
        merge: &Merge,
        rows: Rows,
    ) -> Result<(Commit, MergeStats)> {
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

    /// Writes the first version with no rows, so that merges which race for it still match.
    async fn merge_into_nothing(&self, merge: &Merge, rows: Rows) -> Result<(Commit, MergeStats)> {
        let rows = self.own_rows(rows)?;
        // A dry run first, so that a merge that cannot work creates nothing.
        let schema = self
            .partitioned
            .as_ref()
            .map_or(&rows.schema, |partitioned| &partitioned.view.layout.arrow_schema);
        let no_rows = Rows::of(rows.schema.clone(), Vec::new());
        merge.run(Arc::new(table::empty_dataset(schema).await?), no_rows).await?;
        let part = self.write_empty(rows.schema.clone()).await?;
        merge.run(Arc::new(part.to_change(&Revision::default()).await?), rows).await
    }

    /// Fills in and checks the key columns of rows for one partition, and adds no other column.
    fn own_rows(&self, rows: Rows) -> Result<Rows> {
        let Some(partitioned) = &self.partitioned else {
            return Ok(rows);
        };
        let (layout, selection) = (partitioned.view.layout.clone(), partitioned.selection.clone());
        let keys = selection.rows().columns();
        let fields = layout.arrow_schema.fields().iter().enumerate();
        let kept = fields.filter(|(_, field)| {
            keys.contains(&field.name().as_str()) || rows.schema.index_of(field.name()).is_ok()
        });
        let schema = Arc::new(
            layout.arrow_schema.project(&kept.map(|(position, _)| position).collect::<Vec<_>>())?,
        );
        let admit = {
            let (schema, limits) = (schema.clone(), self.catalog.limits);
            move |batch| partition::admit(&layout, &schema, &selection, &batch, &limits)
        };
        admit(arrow::array::RecordBatch::new_empty(rows.schema))?;
        Ok(Rows { schema, batches: rows.batches.map(move |batch| admit(batch?)).boxed() })
    }

    pub async fn create_index(&self, branch: &Revision, index: NewIndex) -> Result<Commit> {
        index.build(self.whole()?.to_change(branch).await?).await
    }

    pub async fn drop_index(&self, branch: &Revision, name: &str) -> Result<Commit> {
        table::drop_index(self.whole()?.to_change(branch).await?, name).await
    }
}
