//! Reading a target's rows and what is known about them.

use lance_namespace::models::IndexContent;

use super::target::{Part, Target};
use crate::error::Result;
use crate::table::{self, Query, Revision, Rows, Stats};

impl Target {
    pub async fn query(&self, revision: &Revision, query: &Query) -> Result<Rows> {
        let part = self.whole()?;
        match (part.open(revision).await?, &part.layout) {
            (Some(dataset), _) => query.run(&dataset).await,
            // A partition that is only declared reads as empty, with the columns asked for.
            (None, Some(layout)) => {
                query.run(&table::empty_dataset(&layout.arrow_schema).await?).await
            }
            (None, None) => Err(super::target::only_declared()),
        }
    }

    pub async fn explain(
        &self,
        revision: &Revision,
        query: &Query,
        verbose: bool,
    ) -> Result<String> {
        let part = self.whole()?;
        Ok(self
            .without_paths(part, &query.explain(&*part.written(revision).await?, verbose).await?))
    }

    pub async fn analyze(&self, revision: &Revision, query: &Query) -> Result<String> {
        let part = self.whole()?;
        Ok(self.without_paths(part, &query.analyze(&*part.written(revision).await?).await?))
    }

    /// Plans name files by where the server keeps them, which a client of the gateway is not told.
    fn without_paths(&self, part: &Part, plan: &str) -> String {
        plan.replace(part.location.path().as_ref(), &self.id.to_string())
    }

    pub async fn stats(&self, revision: &Revision) -> Result<Stats> {
        Stats::of(&self.whole()?.written(revision).await?).await
    }

    pub async fn indexes(&self, revision: &Revision) -> Result<Vec<IndexContent>> {
        match self.whole()?.open(revision).await? {
            Some(dataset) => table::list_indexes(&dataset).await,
            None => Ok(Vec::new()),
        }
    }
}
