//! Looking into a partitioned namespace: its values level by level, and its partitions.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::Catalog;
use super::handle::TableHandle;
use super::resolve::{Mounted, Resolved, authorize_selector, require_namespace, resolve_id};
use super::target::partition_handle;
use crate::auth::{Role, Scope};
use crate::dataset::Revision;
use crate::error::{Error, Result};
use crate::id::{DELIMITER, Id};
use crate::manifest::Kind;
use crate::page::{Page, Paging};
use crate::partition::value;
use crate::runtime::try_map_concurrently;
use crate::sql::Filter;

pub struct PartitionInfo {
    pub table_id: Vec<String>,
    pub spec_id: u32,
    pub values: Map<String, Value>,
    pub handle: TableHandle,
    /// Asked for, and not given for a partition that is wider than the grant or only declared.
    pub version: Option<u64>,
    /// Asked for; counts the selected rows alone.
    pub num_rows: Option<u64>,
}

/// The values of the first field that the id leaves open, as selector segments. They are
/// tables if no other field is open, and namespaces otherwise.
pub fn browse(
    catalog: &Catalog,
    scope: &Scope,
    id: &Id,
    mounted: &Mounted,
    kind: Kind,
    paging: &Paging,
) -> Result<Page<(String, TableHandle)>> {
    let selection =
        authorize_selector(catalog, scope, id, mounted, Role::Reader, Error::NamespaceNotFound)?;
    let view = &mounted.view;
    let mut named = Vec::new();
    for partition in selection.visible_partitions(&view.layout, &view.snapshot, None)? {
        let open = selection.asked().open_levels(partition.spec);
        let is_of_kind = (open.len() == 1) == (kind == Kind::Table);
        let Some(&level) = open.first().filter(|_| is_of_kind) else {
            continue;
        };
        named.push((partition.segment(level)?, partition));
    }
    let page = paging.sort_and_cut(named);
    let items = page.items.into_iter().map(|(name, partition)| {
        Ok((name, partition_handle(catalog, view, &selection, &partition)?))
    });
    Ok(Page { items: items.collect::<Result<_>>()?, token: page.token })
}

pub async fn list_partitions(
    catalog: &Arc<Catalog>,
    scope: &Scope,
    id: &Id,
    filter: Option<&Filter>,
    paging: &Paging,
    detailed: bool,
) -> Result<Page<PartitionInfo>> {
    let mounted = match resolve_id(catalog, scope, id, Role::Reader).await? {
        Resolved::Partitioned(mounted) => mounted,
        Resolved::Plain(root) => {
            scope.require(Role::Reader, id.segments(), id)?;
            require_namespace(&root, id.segments())?;
            return Err(Error::invalid(format!(
                "{:?} is not a partitioned namespace; list its tables instead",
                id.to_string()
            )));
        }
    };
    let selection =
        authorize_selector(catalog, scope, id, &mounted, Role::Reader, Error::NamespaceNotFound)?;
    let (view, (namespace, _)) = (&mounted.view, mounted.split(id));
    let filter = filter.map(|filter| filter.bind(&view.layout.arrow_schema)).transpose()?;
    let found =
        selection.visible_partitions(&view.layout, &view.snapshot, filter.as_ref())?.into_iter();
    let named =
        found.map(|partition| Ok((partition.segments(&view.layout)?.join(DELIMITER), partition)));
    let page = paging.sort_and_cut(named.collect::<Result<_>>()?);

    let mut items = Vec::new();
    for (_, partition) in page.items {
        let values = partition.spec.fields.iter().zip(&partition.values);
        items.push(PartitionInfo {
            table_id: [namespace, &partition.segments(&view.layout)?].concat(),
            spec_id: partition.spec.id,
            values: values
                .map(|(field, value)| Ok((field.name.clone(), value::to_json(value)?)))
                .collect::<Result<_>>()?,
            handle: partition_handle(catalog, view, &selection, &partition)?,
            version: None,
            num_rows: None,
        });
    }
    if detailed {
        try_map_concurrently(items.iter_mut().collect::<Vec<_>>(), PartitionInfo::load_details)
            .await?;
    }
    Ok(Page { items, token: page.token })
}

impl PartitionInfo {
    async fn load_details(&mut self) -> Result<()> {
        let masked = self.handle.read(&Revision::default()).await?;
        self.version =
            self.handle.role.and(masked.as_ref()).map(|masked| masked.dataset.version_id());
        self.num_rows = Some(match masked {
            Some(masked) => masked.count(None).await?,
            None => 0,
        });
        Ok(())
    }
}
