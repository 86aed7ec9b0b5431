//! Lists the contents of a partitioned namespace: its partition values level by level, and its
//! partitions. Only partitions that the caller's grants overlap are listed.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::Catalog;
use super::handle::TableHandle;
use super::resolve::{Mounted, Resolved, authorize_selector, require_namespace, resolve_id};
use super::restart::read_with_restarts;
use super::target::{Partitioned, Target, partition_handle, system_target};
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
    /// Set in a detailed listing, unless the partition has no version yet or is wider than the
    /// caller's grants.
    pub version: Option<u64>,
    /// Set in a detailed listing. Counts only the rows that the selector and the grants cover.
    pub num_rows: Option<u64>,
    /// Set in a detailed listing, in place of the two above, if the partition cannot be opened.
    pub damage: Option<String>,
}

/// Lists the values of the first partition field that `id` does not fix, as selector segments. A
/// value counts as a table if it fixes the last such field, and as a namespace otherwise.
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
    let mut by_name = Vec::new();
    for partition in selection.visible_partitions(&view.layout, &view.snapshot, None)? {
        let open = selection.asked().open_levels(partition.spec);
        let has_kind = (open.len() == 1) == (kind == Kind::Table);
        let Some(&level) = open.first().filter(|_| has_kind) else {
            continue;
        };
        by_name.push((partition.segment(level)?, partition));
    }
    let page = paging.sorted_page(by_name);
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
    let (namespace, _) = mounted.split(id);
    let list = |target: Target| async move {
        list_page(&target, namespace, filter, paging, detailed).await
    };
    read_with_restarts(&system_target(catalog, mounted.view.clone(), selection), list).await
}

async fn list_page(
    target: &Target,
    namespace: &[String],
    filter: Option<&Filter>,
    paging: &Paging,
    detailed: bool,
) -> Result<Page<PartitionInfo>> {
    let Partitioned { view, selection, .. } = target.partitioned()?;
    let filter = filter.map(|filter| filter.bind(&view.layout.arrow_schema)).transpose()?;
    let found =
        selection.visible_partitions(&view.layout, &view.snapshot, filter.as_ref())?.into_iter();
    let by_name =
        found.map(|partition| Ok((partition.segments(&view.layout)?.join(DELIMITER), partition)));
    let page = paging.sorted_page(by_name.collect::<Result<_>>()?);

    let mut items = Vec::new();
    for (_, partition) in page.items {
        let values = partition.spec.fields.iter().zip(&partition.values);
        items.push(PartitionInfo {
            table_id: [namespace, &partition.segments(&view.layout)?].concat(),
            spec_id: partition.spec.id,
            values: values
                .map(|(field, value)| Ok((field.name.clone(), value::to_json(value)?)))
                .collect::<Result<_>>()?,
            handle: partition_handle(&target.catalog, view, selection, &partition)?,
            version: None,
            num_rows: None,
            damage: None,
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
        let count = async {
            match self.handle.read(&Revision::default()).await? {
                Some(rows) => Ok((Some(rows.dataset.version_id()), rows.count(None).await?)),
                None => Ok((None, 0)),
            }
        };
        match self.handle.guard(count).await {
            Ok((version, rows)) => {
                self.version = self.handle.role.and(version);
                self.num_rows = Some(rows);
            }
            Err(Error::Damaged(damage)) => self.damage = Some(damage.fault),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
