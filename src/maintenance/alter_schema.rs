//! Changing the schema of every partition of a namespace, all or nothing.
//!
//! Each partition takes the change as one commit that notes the version before. Readers step back
//! to that version until the manifest gets the new schema, and a failure restores it.

use std::collections::HashSet;
use std::sync::Arc;

use lance_core::datatypes::Schema;
use serde::{Deserialize, Serialize};

use super::tasks::Task;
use crate::catalog::{
    Catalog, Part, Properties, RESHAPED, Target, View, each_to_its_end, reshaped,
};
use crate::data::Base;
use crate::dataset::{Guard, Revision, SchemaChange};
use crate::error::{Error, Result};
use crate::manifest::Kind;
use crate::partition::Layout;

#[derive(Clone, Serialize, Deserialize)]
pub struct Reshape {
    id: String,
    change: SchemaChange,
    /// The metadata of the layout to come.
    next: Properties,
}

impl Target {
    /// Gives the new schema.
    pub async fn reshape(&self, change: SchemaChange) -> Result<Schema> {
        let view = &self.entire("columns change")?.view;
        let schema = change.outcome(&view.layout.schema, view.layout.last_field_id()).await?;
        let next = view.layout.reshaped(&change, schema.clone())?.to_metadata()?;
        let expected = Layout::read(&next)?;
        let id = uuid::Uuid::new_v4().simple().to_string();
        self.catalog.run_task(view, Task::Reshape(Reshape { id, change, next })).await?;
        if !expected.is_current(view.manifest.latest().await?.metadata())? {
            return Err(Error::Conflict(
                "another replica ended this change; describe the table, and try again".into(),
            ));
        }
        Ok(schema)
    }
}

impl Catalog {
    pub async fn reshape(self: &Arc<Self>, mut view: View, task: Reshape) -> Result<()> {
        let (next, mut done) = (Arc::new(Layout::read(&task.next)?), HashSet::new());
        let id = task.id.clone();
        let is_mine = move |task: &Task| matches!(task, Task::Reshape(it) if it.id == id);
        while Task::of(&view.snapshot)?.as_ref().is_some_and(&is_mine) {
            let mut parts = self.all_parts(&view)?;
            parts.retain(|part| !done.contains(part.entry.id()));
            let changes = parts.iter().map(|part| Box::pin(part.reshape(&task, &next.schema)));
            let outcome =
                each_to_its_end(changes.collect()).await.into_iter().collect::<Result<()>>();
            match outcome {
                Ok(()) => done.extend(parts.iter().map(|part| part.entry.id().to_owned())),
                // These pass, and upkeep then goes on.
                Err(error @ (Error::Unavailable(_) | Error::Conflict(_) | Error::Throttled(_))) => {
                    return Err(error);
                }
                Err(refusal) => {
                    view.manifest.commit(move |edit| Task::end(edit, &is_mine)).await?;
                    let parts = self.all_parts(&view.refreshed().await?)?;
                    each_to_its_end(
                        parts.iter().map(|part| Box::pin(part.undo_reshape())).collect(),
                    )
                    .await;
                    return Err(refusal);
                }
            }
            let (next, done, is_mine) = (next.clone(), done.clone(), is_mine.clone());
            let finish = view.manifest.commit(move |edit| {
                let is_complete = edit.all(Kind::Table).all(|row| done.contains(row.id()));
                if is_complete && Task::end(edit, &is_mine)? {
                    next.record(edit)?;
                }
                Ok(())
            });
            finish.await?;
            view = view.refreshed().await?;
        }
        Ok(())
    }
}

impl Part {
    async fn reshape(&self, task: &Reshape, schema: &Schema) -> Result<()> {
        self.write_empty().await?;
        self.undo_reshape().await?;
        let step = |base: Base| async move {
            let Some(head) =
                base.dataset.filter(|it| reshaped(it).is_none_or(|(id, _)| id != task.id))
            else {
                return Ok(None);
            };
            self.require_schema(&head)?;
            let table = self.table()?;
            table.require_merged_log(&head).await?;
            let notes =
                [(RESHAPED.into(), format!("{} {}", task.id, base.content.unwrap_or(1)))].into();
            let guard =
                Guard { schema: Some(schema.clone()), renumbers: true, notes, ..base.guard };
            let mut dataset = table.guarded(&head, &guard).await?;
            Box::pin(task.change.apply(&mut dataset)).await.map(|()| Some(dataset.version_id()))
        };
        self.advance(step).await.map(drop)
    }

    /// Takes back a change of schema that reached this partition and was then given up.
    pub async fn undo_reshape(&self) -> Result<()> {
        if self.head().await?.is_none_or(|head| self.require_schema(&head).is_ok()) {
            return Ok(());
        }
        let step = |base: Base| async move {
            let changed = base.dataset.as_deref().filter(|it| self.require_schema(it).is_err());
            let Some((id, before)) = changed.and_then(reshaped) else {
                return Ok(None);
            };
            let view = self.partition()?.0;
            let now = view.manifest.latest().await?;
            let is_pending = matches!(Task::of(&now)?, Some(Task::Reshape(task)) if task.id == id);
            if is_pending || !view.layout.is_current(now.metadata())? {
                return Ok(None);
            }
            self.require_schema(&*self.written(&Revision::at(before)).await?)?;
            self.restore_on(base, before).await
        };
        self.advance(step).await.map(drop)
    }
}
