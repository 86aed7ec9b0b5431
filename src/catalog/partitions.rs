//! The life of a partition: created exactly once under any race.

use datafusion::scalar::ScalarValue;

use super::handle::Part;
use super::locations::fresh_folder;
use super::mount::{MOUNTED_AT, View, is_mounted};
use super::target::{Partitioned, Target};
use super::{Catalog, Properties};
use crate::error::{Error, Result};
use crate::limits::{Limits, within};
use crate::manifest::{Entry, Snapshot};
use crate::partition::{Layout, Partition, tree};

/// In the metadata of a mounted manifest: a drop found the namespace empty, and it must stay so.
const CLOSED: &str = "pennon.closed";

/// The values of a partition of the newest spec, and the row that it gets if it is new.
pub type Proposal = (Vec<ScalarValue>, Entry);

impl Catalog {
    /// A row for a partition that the view lacks, at a folder that nothing else uses.
    pub fn propose(&self, view: &View, values: &[ScalarValue]) -> Result<Entry> {
        for value in values {
            self.limits.check_value(&crate::partition::value::exact_text(value)?)?;
        }
        let leaf = tree::plan(&view.snapshot, &view.layout.newest, values, None).pop();
        let leaf = leaf.ok_or_else(|| Error::internal("a plan without a leaf"))?;
        let folder = fresh_folder(leaf.id());
        Ok(leaf.with_location(&folder))
    }

    /// Creates partitions in one commit. Gives the row of each: the proposed one, or that of a
    /// request that came first.
    pub async fn create_partitions(
        &self,
        view: &View,
        proposals: Vec<Proposal>,
    ) -> Result<Vec<Entry>> {
        let (layout, limits) = (view.layout.clone(), self.limits);
        let create = view.manifest.commit(move |edit| {
            let mut rows = Vec::new();
            for (values, proposed) in &proposals {
                rows.push(match tree::get(edit, &layout.newest, values)? {
                    Some(row) => row.clone(),
                    None => tree::insert(edit, &layout.newest, values, proposed)?,
                });
            }
            require_room(edit, &layout, &limits).map(|()| rows)
        });
        let outcome = create.await;
        // A drop deletes the version that closed the manifest, and a slow commit can then take
        // its number. The namespace's row has gone by that time.
        let folder = view.manifest.root().relative_to(self.storage.root());
        if let Some(folder) = folder.filter(|folder| !folder.is_empty())
            && let Some(namespace) = view.snapshot.metadata().get(MOUNTED_AT)
            && !is_mounted(&*self.manifest().latest().await?, folder, &view.snapshot)
        {
            return Err(Error::NamespaceNotFound(namespace.clone()));
        }
        outcome
    }

    /// Stops partitions from being created, unless there are some. This is what makes a drop with
    /// `Restrict` safe, since the namespace's row and its partitions are in different manifests.
    pub async fn close_if_empty(&self, folder: &str, object_id: &str) -> Result<()> {
        let (mount, object_id) = (self.mounts.at(folder)?, object_id.to_owned());
        let close = mount.manifest.commit(move |edit| {
            if tree::count(edit) > 0 {
                return Err(Error::NamespaceNotEmpty(object_id.clone()));
            }
            edit.set_metadata(CLOSED, "true");
            Ok(())
        });
        close.await
    }
}

/// Refuses a commit that added partitions under `layout`, if the namespace cannot take them.
pub fn require_room(edited: &Snapshot, layout: &Layout, limits: &Limits) -> Result<()> {
    if edited.metadata().contains_key(CLOSED) || edited.metadata().is_empty() {
        return Err(Error::Conflict(
            "this namespace is being dropped; drop it again and create it anew".into(),
        ));
    }
    if !layout.is_current(edited.metadata())? {
        return Err(Error::reshaping());
    }
    within(
        "partitions in a namespace",
        tree::count(edited),
        limits.max_partitions,
        "--max-partitions",
    )
}

impl Target {
    /// The partitioned side of a target that is about to be written.
    pub fn for_writing(&self) -> Result<&Partitioned> {
        let partitioned = self.partitioned()?;
        let layout = &partitioned.view.layout;
        if partitioned.selection.spec(layout)?.id != layout.newest.id {
            return Err(Error::invalid(format!(
                "new rows go to spec v{}; leave the older spec out of the id",
                layout.newest.id
            )));
        }
        Ok(partitioned)
    }

    /// The part for a row of the newest spec.
    pub fn part_for(&self, values: Vec<ScalarValue>, entry: &Entry) -> Result<Part> {
        let Partitioned { view, selection, .. } = self.for_writing()?;
        let spec = &view.layout.newest;
        self.catalog.partition_part(view, selection, &Partition { spec, values, entry })
    }

    pub async fn declare_partition(&self, properties: &Properties) -> Result<Part> {
        let partitioned = self.for_writing()?;
        let values = partitioned.full(&self.id, self.role)?;
        let proposed =
            self.catalog.propose(&partitioned.view, &values)?.with_properties(properties);
        self.part_for(values.clone(), &proposed)?.require_direct_writes()?;
        let rows = self
            .catalog
            .create_partitions(&partitioned.view, vec![(values.clone(), proposed.clone())])
            .await?;
        match rows.first().filter(|row| row.location() == proposed.location()) {
            Some(row) => self.part_for(values, row),
            None => Err(Error::TableExists(self.id.to_string())),
        }
    }
}
