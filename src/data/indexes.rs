//! A target's indexes. One that is made for a whole namespace is also given to later partitions.

use std::collections::BTreeMap;

use lance_namespace::models::IndexContent;

use crate::catalog::{Part, Target, across};
use crate::dataset::{self, Commit, NewIndex, Revision};
use crate::error::{Error, Result};
use crate::query;
use crate::runtime::heavy;

impl Target {
    pub async fn create_index(
        &self,
        branch: &Revision,
        index: NewIndex,
        replace: bool,
    ) -> Result<Option<Commit>> {
        let Some(layout) = self.layout().filter(|_| self.is_virtual() && branch.is_latest()) else {
            let part = self.whole()?;
            let index = index.checked(&*part.written(branch).await?)?;
            return part.build_index(branch.clone(), index, replace).await.map(Some);
        };
        let parts = self.whole_parts()?;
        let mut model = query::empty_dataset(&layout.arrow_schema).await?;
        let index = index.checked(&model)?;
        if !index.is_for_vectors() {
            index.clone().build(&mut model, false).await?;
        }
        if !replace && self.indexes(branch).await?.iter().any(|it| it.index_name == index.name) {
            return Err(Error::IndexExists(index.name));
        }
        let target = self.clone();
        let build = async move {
            for part in parts {
                let Some(dataset) = part.open(&Revision::default()).await? else { continue };
                if index.suits(dataset.count_rows(None).await?) {
                    part.build_index(Revision::default(), index.clone(), true).await?;
                } else {
                    part.drop_index_if_any(&index.name).await?;
                }
            }
            target
                .define_indexes(move |all| {
                    all.retain(|other| other.name != index.name);
                    all.push(index.clone());
                })
                .await
        };
        tokio::spawn(Box::pin(build)).await?.map(|()| None)
    }

    pub async fn drop_index(&self, branch: &Revision, name: &str) -> Result<Option<Commit>> {
        if !self.is_virtual() || !branch.is_latest() {
            return self.whole()?.drop_index(branch, name).await.map(Some);
        }
        let parts = self.whole_parts()?;
        if self.indexes(branch).await?.iter().all(|index| index.index_name != name) {
            return Err(Error::IndexNotFound(name.into()));
        }
        let unwanted = name.to_owned();
        self.define_indexes(move |all| all.retain(|index| index.name != unwanted)).await?;
        across(parts, |part| async move { part.drop_index_if_any(name).await }).await.map(|_| None)
    }

    /// Changes the indexes that every partition is to have, if the target is the whole namespace.
    async fn define_indexes(
        &self,
        change: impl Fn(&mut Vec<NewIndex>) + Send + 'static,
    ) -> Result<()> {
        let Ok(partitioned) = self.entire("an index is defined") else {
            return Ok(());
        };
        partitioned
            .view
            .change_layout(move |mut layout| {
                change(&mut layout.settings.indexes);
                Ok(layout)
            })
            .await
    }

    /// For a virtual table, the figures of each index are summed over its whole partitions.
    pub async fn indexes(&self, revision: &Revision) -> Result<Vec<IndexContent>> {
        let of = |part: Part| async move {
            let Some(dataset) = part.open(revision).await? else {
                return Ok((0, Vec::new()));
            };
            Ok((dataset.count_rows(None).await?, dataset::list_indexes(&dataset).await?))
        };
        let Some(layout) = self.layout().filter(|_| self.is_virtual() && revision.is_latest())
        else {
            return Ok(of(self.whole()?.clone()).await?.1);
        };
        let found =
            across(self.parts(None)?.into_iter().filter(|part| part.filter.is_none()), of).await?;
        let rows =
            i64::try_from(found.iter().map(|(rows, _)| rows).sum::<usize>()).unwrap_or(i64::MAX);
        let mut all: BTreeMap<String, IndexContent> = BTreeMap::new();
        for index in found.into_iter().flat_map(|(_, indexes)| indexes) {
            all.entry(index.index_name.clone()).and_modify(|sum| add(sum, &index)).or_insert(index);
        }
        for index in &layout.settings.indexes {
            all.entry(index.name.clone()).or_insert_with(|| index.unbuilt());
        }
        let rest = |index: IndexContent| IndexContent {
            num_unindexed_rows: Some(rows - index.num_indexed_rows.unwrap_or(0)),
            ..index
        };
        Ok(all.into_values().map(rest).collect())
    }
}

fn add(sum: &mut IndexContent, more: &IndexContent) {
    sum.num_indexed_rows = sum.num_indexed_rows.zip(more.num_indexed_rows).map(|(a, b)| a + b);
    sum.size_bytes = sum.size_bytes.zip(more.size_bytes).map(|(a, b)| a + b);
    sum.num_segments = sum.num_segments.zip(more.num_segments).map(|(a, b)| a + b);
}

impl Part {
    async fn build_index(
        &self,
        branch: Revision,
        index: NewIndex,
        replace: bool,
    ) -> Result<Commit> {
        let part = self.clone();
        let build = async move {
            let index = &index;
            let build = |mut dataset| async move {
                index.clone().build(&mut dataset, replace).await.map(|()| (dataset, ()))
            };
            Ok(part.table()?.rewrite(part.alter(&branch, build)).await?.0)
        };
        heavy(build).await
    }

    async fn drop_index(&self, branch: &Revision, name: &str) -> Result<Commit> {
        let drop = |mut dataset| async move {
            dataset::drop_index(&mut dataset, name).await.map(|()| (dataset, ()))
        };
        Ok(self.alter(branch, drop).await?.0)
    }

    async fn drop_index_if_any(&self, name: &str) -> Result<()> {
        let main = Revision::default();
        if let Some(dataset) = self.open(&main).await?
            && dataset::index_names(&dataset).await?.contains(name)
        {
            self.drop_index(&main, name).await?;
        }
        Ok(())
    }
}
