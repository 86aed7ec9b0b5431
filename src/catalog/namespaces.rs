//! Creating, describing and dropping namespaces.

use std::sync::Arc;

use super::adoption::Adoptee;
use super::locations::fresh_folder;
use super::mount::{GUARD, MOUNT, MOUNTED_AT};
use super::resolve::{Place, is_partitioned, require_namespace};
use super::{Catalog, CreateMode, OWN_PROPERTIES, Properties, check_properties};
use crate::auth::{Role, Scope};
use crate::data::BATCHES;
use crate::error::{Error, Result};
use crate::id::{DELIMITER, Id};
use crate::manifest::{Edit, Entry, Kind, Snapshot};
use crate::partition::{self, Definition, Layout, tree};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DropBehavior {
    Restrict,
    Cascade,
}

impl Catalog {
    /// Gives the properties of the namespace that is there afterwards.
    pub async fn create_namespace(
        self: &Arc<Self>,
        scope: &Scope,
        id: &Id,
        mode: CreateMode,
        mut properties: Properties,
    ) -> Result<Properties> {
        let root = self.root_for_namespace_change(scope, id).await?;
        let object_id = id.object_id()?;
        if id.is_root() {
            return match mode {
                CreateMode::ExistOk => self.describe_namespace(scope, id).await,
                _ => Err(Error::NamespaceExists(DELIMITER.into())),
            };
        }
        self.limits.check_name(id.name())?;
        let definition = Definition::take(&mut properties, &self.limits)?;
        check_properties(&properties)?;
        if id.parent().is_empty() && self.folder_table(&root, id.name()).await?.is_some() {
            return Err(taken_by_table(&object_id));
        }

        let mut rows = Vec::new();
        let (mut mount, mut adoptee) = (None, None);
        if let Some(definition) = definition {
            if let Some(location) = &definition.adopt {
                // Adopting changes the dataset, so it must not turn out to have been for nothing.
                require_namespace(&root, id.parent())?;
                match root.get(&object_id) {
                    None => {
                        adoptee =
                            Some(Arc::new(self.adoptee(scope, id, &object_id, location).await?));
                    }
                    Some(_) if mode == CreateMode::ExistOk => {
                        return self.describe_namespace(scope, id).await;
                    }
                    Some(_) => return Err(Error::NamespaceExists(object_id)),
                }
            }
            let adopted = adoptee
                .as_ref()
                .map(|it| (it.dataset.schema(), it.dataset.manifest().max_field_id()));
            let layout = definition.layout(adopted, id.segments().len(), &self.limits)?;
            let folder = mount
                .insert(Box::pin(self.create_mount(&object_id, layout, adoptee.clone())).await?);
            properties.insert(MOUNT.into(), folder.clone());
            rows.push(Entry::namespace(&[&object_id, GUARD].join(DELIMITER)));
        }
        rows.push(Entry::namespace(&object_id).with_properties(&properties));
        let outcome = self.put_namespace(id.clone(), mode, rows, adoptee).await;

        // After a storage failure the commit may have landed all the same, so the folder stays.
        let unused = !matches!(outcome, Ok(true) | Err(Error::Unavailable(_) | Error::Internal(_)));
        if let Some(folder) = mount.as_ref().filter(|_| unused) {
            self.mounts.forget(folder);
            self.storage.root().join(folder)?.delete_all().await?;
        }
        if outcome? && mount.is_none() {
            return Ok(properties);
        }
        self.describe_namespace(scope, id).await
    }

    /// Writes the manifest of a new partitioned namespace into a new folder.
    async fn create_mount(
        &self,
        object_id: &str,
        layout: Layout,
        adoptee: Option<Arc<Adoptee>>,
    ) -> Result<String> {
        let mut adopted = None;
        if let Some(adoptee) = adoptee {
            adopted = Some((adoptee.fit(&layout).await?, adoptee));
        }
        let (folder, object_id) = (fresh_folder(object_id), object_id.to_owned());
        let mount = self.mounts.at(&folder)?;
        let record = mount.manifest.commit(move |edit| {
            edit.set_metadata(MOUNTED_AT, &object_id);
            layout.record(edit)?;
            let put =
                |(version, it): &(u64, Arc<Adoptee>)| it.put(edit, &layout, (1, &[]), *version);
            adopted.as_ref().map(put).transpose().map(drop)
        });
        record.await.map(|()| folder)
    }

    /// Puts a namespace's rows, and tells whether it did.
    async fn put_namespace(
        self: &Arc<Self>,
        id: Id,
        mode: CreateMode,
        rows: Vec<Entry>,
        adoptee: Option<Arc<Adoptee>>,
    ) -> Result<bool> {
        let object_id = id.to_string();
        let put = {
            let object_id = object_id.clone();
            move |edit: &mut Edit| {
                require_namespace(edit, id.parent())?;
                match edit.get(&object_id).map(Entry::kind) {
                    None => {
                        adoptee.iter().try_for_each(|adoptee| adoptee.anchor(edit))?;
                        rows.iter().try_for_each(|row| edit.put(row.clone())).map(|()| true)
                    }
                    Some(Kind::Namespace) if mode == CreateMode::ExistOk => Ok(false),
                    Some(Kind::Namespace) => Err(Error::NamespaceExists(object_id.clone())),
                    Some(_) => Err(taken_by_table(&object_id)),
                }
            }
        };
        if mode != CreateMode::Overwrite {
            return self.manifest().commit(put).await;
        }
        let old = move |root: &Snapshot| Ok(subtree(root, &object_id).unwrap_or_default());
        self.remove(self.manifest(), old, move |edit, _| put(edit).map(drop)).await?;
        Ok(true)
    }

    /// Gives the properties that the namespace had.
    pub async fn drop_namespace(
        self: &Arc<Self>,
        scope: &Scope,
        id: &Id,
        behavior: DropBehavior,
    ) -> Result<Properties> {
        let root = self.root_for_namespace_change(scope, id).await?;
        let object_id = id.object_id()?;
        if id.is_root() {
            return Err(Error::invalid("the root namespace cannot be dropped; drop what it holds"));
        }
        let mount = root.get(&object_id).and_then(|row| row.property(MOUNT));
        if let Some(folder) = mount.as_ref().filter(|_| behavior == DropBehavior::Restrict) {
            self.close_if_empty(folder, &object_id).await?;
        }
        let choose = move |root: &Snapshot| {
            let rows = subtree(root, &object_id)
                .ok_or_else(|| Error::NamespaceNotFound(object_id.clone()))?;
            let mounted = rows.first().and_then(|row| row.property(MOUNT));
            let empty = mounted == mount && (mounted.is_some() || rows.len() == 1);
            if behavior == DropBehavior::Restrict && !empty {
                return Err(Error::NamespaceNotEmpty(object_id.clone()));
            }
            Ok(rows)
        };
        let rows = self.remove(self.manifest(), choose, |_, _| Ok(())).await?;
        Ok(rows.first().map(Entry::properties).unwrap_or_default())
    }

    /// The root, once it is clear that the caller administers `id` and that it is no selector.
    async fn root_for_namespace_change(&self, scope: &Scope, id: &Id) -> Result<Arc<Snapshot>> {
        scope.require(Role::Admin, id.segments(), id)?;
        let root = self.manifest().snapshot().await?;
        if !id.is_root() && is_partitioned(&root, id.parent()) {
            return Err(Error::invalid(format!(
                "{:?} lies in a partitioned namespace, where inserts create partitions and DropTable removes them",
                id.to_string()
            )));
        }
        Ok(root)
    }

    pub async fn describe_namespace(&self, scope: &Scope, id: &Id) -> Result<Properties> {
        let mounted = match self.place(scope, id, Role::Reader).await? {
            Place::Partitioned(mounted) => mounted,
            Place::Plain(root) => {
                // The namespaces on the way to a grant can be seen, but not their properties.
                let role = scope.role_in(id.segments());
                let object_id = id.object_id()?;
                require_namespace(&root, id.segments())?;
                let mut properties =
                    root.get(&object_id).map_or_else(|| root.metadata().clone(), Entry::properties);
                properties.remove(BATCHES);
                return Ok(role.map(|_| properties).unwrap_or_default());
            }
        };
        let selection = self.select(scope, id, &mounted, Role::Reader, Error::NamespaceNotFound)?;
        let (view, (namespace, rest)) = (&mounted.view, mounted.split(id));
        if rest.is_empty() && id.selector().0.is_empty() {
            let row = self
                .manifest()
                .cached()
                .and_then(|root| root.get(&namespace.join(DELIMITER)).map(Entry::properties));
            let mut properties = row.unwrap_or_default();
            properties.extend(view.snapshot.metadata().clone());
            // A pending task can name another tenant.
            properties.retain(|key, _| key == MOUNT || !key.starts_with(OWN_PROPERTIES));
            return Ok(properties);
        }
        let (asked, spec) = (selection.asked(), selection.spec(&view.layout)?);
        if asked.is_empty() {
            return Ok(Properties::from([("partition_spec".into(), spec.to_json()?)]));
        }
        let found = selection.visible_partitions(&view.layout, &view.snapshot, None)?;
        let partition = found.first().ok_or_else(|| Error::NamespaceNotFound(id.to_string()))?;
        let open = asked.open_levels(partition.spec);
        let levels = partition.spec.fields.iter().zip(&partition.values).enumerate();
        // A stored id shows its own level alone, as the partitioning spec has it.
        let shown = |level: &usize| {
            if tree::is_stored_id(rest) { level + 2 == rest.len() } else { !open.contains(level) }
        };
        let mut properties = Properties::new();
        for (_, (field, value)) in levels.filter(|(level, _)| shown(level)) {
            properties.extend(
                partition::value::text(value)?
                    .map(|text| (format!("partition.{}", field.name), text)),
            );
        }
        Ok(properties)
    }
}

/// The row of a namespace, then all rows below it.
fn subtree(root: &Snapshot, object_id: &str) -> Option<Vec<Entry>> {
    let row = root.get(object_id).filter(|row| row.kind() == Kind::Namespace)?;
    Some(std::iter::once(row).chain(root.descendants(object_id, None)).cloned().collect())
}

fn taken_by_table(object_id: &str) -> Error {
    Error::invalid(format!(
        "a table has the id {object_id:?}; choose another name for the namespace"
    ))
}
