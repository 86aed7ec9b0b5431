//! Holds the versions of a partition to the schema of its namespace.
//!
//! A head can differ from that schema in four ways. It may lack late columns: readers then see nulls,
//! and a writer adds them first. A change of schema may be under way: readers then see the version
//! before it, and writers wait. A direct writer may have added columns: the partition is then read
//! and kept as any other, but takes no rows. Anything else is damage.

use std::sync::Arc;

use lance::Dataset;

use super::{TableHandle, last_alter};
use crate::catalog::missed::has_missed_changes;
use crate::catalog::task::is_altering;
use crate::dataset::{self, Revision};
use crate::error::{Conflict, Error, Result};
use crate::format::OWN_COLUMNS_KEY;

impl TableHandle {
    /// Refuses a version that does not have exactly the namespace's schema.
    pub fn require_schema(&self, dataset: &Dataset) -> Result<()> {
        let required = self.required_schema();
        let Some(difference) = required.and_then(|it| dataset::difference(dataset.schema(), it))
        else {
            return Ok(());
        };
        Err(self.named(Error::InvalidState(if has_missed_changes(&self.entry) {
            "it has missed a change of the namespace's schema".into()
        } else {
            format!("it was written with a schema of its own: {difference}")
        })))
    }

    /// Refuses a version that lacks a column of the namespace, or has it in another form.
    fn require_columns(&self, dataset: &Dataset) -> Result<()> {
        let has_all = |schema| dataset::extra_columns(dataset.schema(), schema).is_some();
        if self.required_schema().is_none_or(has_all) {
            Ok(())
        } else {
            self.require_schema(dataset)
        }
    }

    /// How many of the namespace's late columns a version has yet to get.
    pub fn missing_late_columns(&self, dataset: &Dataset) -> usize {
        let layout = self.layout().filter(|_| !has_missed_changes(&self.entry));
        layout
            .map_or(0, |layout| layout.late_columns_missing_in(dataset.schema(), dataset.config()))
    }

    async fn with_late_columns(&self, dataset: Arc<Dataset>) -> Result<Arc<Dataset>> {
        match (self.missing_late_columns(&dataset), self.required_schema()) {
            (0, _) | (_, None) => Ok(dataset),
            (count, Some(schema)) => {
                Box::pin(dataset::with_late_columns(&*self.store()?, &dataset, schema, count)).await
            }
        }
    }

    pub(super) async fn version_to_read(&self, head: Arc<Dataset>) -> Result<Arc<Dataset>> {
        if self.require_schema(&head).is_ok() {
            return Ok(head);
        }
        if let Some(before) = self.before_alter(&head).await? {
            return self.with_late_columns(before).await;
        }
        if self.missing_late_columns(&head) > 0 {
            return self.with_late_columns(head).await;
        }
        if let Err(drift) = self.require_columns(&head) {
            self.require_settled(&head).await?;
            return Err(drift);
        }
        Ok(head)
    }

    /// Refuses a head that is pinned, that is being altered, or that is damaged by its schema.
    pub async fn require_changeable(&self, head: &Dataset) -> Result<()> {
        self.require_unpinned()?;
        if self.require_schema(head).is_ok() {
            return Ok(());
        }
        Box::pin(self.require_settled(head)).await?;
        if Box::pin(self.before_alter(head)).await?.is_some() {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        self.require_columns(head)
    }

    /// Refuses a head whose schema differs from this handle's because the namespace's is changing
    /// or has changed. A commit that replaced it would undo that change in one partition.
    pub async fn require_settled(&self, head: &Dataset) -> Result<()> {
        if self.require_schema(head).is_ok() {
            return Ok(());
        }
        let view = self.partition()?.0;
        let now = view.manifest.latest().await?;
        let is_pending = last_alter(head).map(|(id, _)| is_altering(&now, id)).transpose()?;
        if is_pending == Some(true) || !view.layout.is_current(now.metadata())? {
            return Err(Error::Conflict(Conflict::LayoutChanging));
        }
        Ok(())
    }

    /// The last version with this handle's schema, if it is a change of the namespace's schema that
    /// has taken `head` away from it. That change is under way, was given up, or is newer than the
    /// handle.
    pub async fn before_alter(&self, head: &Dataset) -> Result<Option<Arc<Dataset>>> {
        let noted = last_alter(head).filter(|_| !has_missed_changes(&self.entry));
        let Some(((_, before), layout)) = noted.zip(self.layout()) else {
            return Ok(None);
        };
        let own = head.config().get(OWN_COLUMNS_KEY).and_then(|it| serde_json::from_str(it).ok());
        let own: Vec<String> = own.unwrap_or_default();
        let has_required = |version: &Dataset| {
            let schema = dataset::without_columns(version.schema(), &own);
            let required = layout
                .schema_without_last(layout.late_columns_missing_in(&schema, version.config()));
            dataset::difference(&schema, &required).is_none()
        };
        if has_required(head) {
            return Ok(None);
        }
        // The note stays in later versions, and a direct writer may have given those their schema.
        let altered = self.version_if_any(before.saturating_add(1)).await?;
        if altered.is_none_or(|it| dataset::difference(it.schema(), head.schema()).is_some()) {
            return Ok(None);
        }
        Ok(self.version_if_any(before).await?.filter(|before| has_required(before)))
    }

    async fn version_if_any(&self, version: u64) -> Result<Option<Arc<Dataset>>> {
        match dataset::open_revision(&*self.store()?, &Revision::at(version)).await {
            Err(error @ Error::Unavailable(_)) => Err(error),
            opened => Ok(opened.ok().flatten()),
        }
    }
}
