//! A merge whose rows are held in memory, so that they can be matched in many datasets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, StructArray, UInt64Array};
use arrow::compute::{cast, concat_batches, filter_record_batch, take_record_batch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use datafusion::logical_expr::{Expr, ident, lit};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::scalar::ScalarValue;
use futures::TryStreamExt;
use lance::dataset::scanner::Scanner;
use lance_core::ROW_ID;
use lance_datafusion::planner::Planner;
use lance_table::format::Fragment;
use roaring::RoaringTreemap;

use super::request::{Merge, RowCounts, When};
use super::update::Check;
use crate::dataset::masked::{MaskedDataset, addresses, column, u64_column, verdicts};
use crate::dataset::pending::PendingCommit;
use crate::dataset::rows::{Rows, conform, stored_columns};
use crate::dataset::schema::require_column;
use crate::dataset::size::size_of_batch;
use crate::error::{Error, Result};

/// A column with more values than this is scanned, not looked up.
const LONGEST_LIST: usize = 1024;

pub struct MergePlan {
    /// The table's schema.
    schema: SchemaRef,
    /// The rows sent, in the table's types and with any of its columns.
    rows: RecordBatch,
    on: Vec<String>,
    encoder: RowConverter,
    by_key: HashMap<Box<[u8]>, Vec<u64>>,
    updates: bool,
    /// Over `source` and `target`.
    update_if: Option<Arc<dyn PhysicalExpr>>,
    pub inserts: bool,
    deletes: bool,
    delete_if: Option<Expr>,
    keeps: Vec<String>,
    among: Option<Expr>,
}

/// What a merge finds in one dataset.
#[derive(Default)]
pub struct Found {
    /// The position of the row sent, by the id of the row that it matches.
    pairs: HashMap<u64, u64>,
    /// The positions of the rows sent that match.
    pub matched: HashSet<u64>,
    /// The addresses of the rows that match.
    pub addresses: RoaringTreemap,
}

impl MergePlan {
    pub fn new(
        merge: &Merge,
        stored: &lance_core::datatypes::Schema,
        rows: RecordBatch,
    ) -> Result<Self> {
        let schema: SchemaRef = Arc::new(stored.into());
        let name = |name: &String| {
            let name = &require_column(stored, name)?.name;
            rows.column_by_name(name).map(|_| name.clone()).ok_or_else(|| {
                Error::invalid(format!("the rows lack {name:?}, which they are matched on"))
            })
        };
        let on = merge.on.iter().map(name).collect::<Result<Vec<_>>>()?;
        let keys = key_columns(&rows, &on)?;
        let encoder = RowConverter::new(
            keys.iter().map(|it| SortField::new(it.data_type().clone())).collect(),
        );
        let encoder = encoder.map_err(Error::invalid)?;
        let mut by_key: HashMap<Box<[u8]>, Vec<u64>> = HashMap::new();
        for (position, key) in encoder.convert_columns(&keys)?.iter().enumerate() {
            if merge.nulls_match || keys.iter().all(|column| column.is_valid(position)) {
                by_key.entry(key.data().into()).or_default().push(position as u64);
            }
        }
        let update_if = merge.update_matched.filter().map(|filter| {
            let pair = pair_schema(&rows.schema(), &schema);
            Planner::new(pair.clone())
                .create_physical_expr(&filter.bind(&pair)?)
                .map_err(Error::blame_request)
        });
        Ok(Self {
            updates: !matches!(merge.update_matched, When::Never),
            update_if: update_if.transpose()?,
            inserts: merge.insert_unmatched,
            deletes: !matches!(merge.delete_unmatched, When::Never),
            delete_if: merge.delete_unmatched.filter().map(|it| it.bind(&schema)).transpose()?,
            keeps: merge.keeps.clone(),
            among: merge.among.as_ref().map(|it| it.bind(&schema)).transpose()?,
            schema,
            rows,
            on,
            encoder,
            by_key,
        })
    }

    /// The rows sent, with all of the table's columns.
    fn new_rows(&self, positions: Vec<u64>) -> Result<RecordBatch> {
        let rows = take_record_batch(&self.rows, &UInt64Array::from(positions))?;
        conform(&rows, &self.schema, |_, values| Ok(values))
    }

    /// These columns of the rows sent, with nulls for those that they lack.
    pub fn columns(&self, names: &[&str]) -> Result<RecordBatch> {
        let fields =
            self.schema.fields().iter().filter(|field| names.contains(&field.name().as_str()));
        let column = |field: &Arc<Field>| {
            let nulls = || arrow::array::new_null_array(field.data_type(), self.rows.num_rows());
            (
                field.name().clone(),
                self.rows.column_by_name(field.name()).cloned().unwrap_or_else(nulls),
            )
        };
        Ok(RecordBatch::try_from_iter(fields.map(column))?)
    }

    pub fn is_on(&self, column: &str) -> bool {
        self.on.iter().any(|key| key == column)
    }

    /// Whether a matched row can get another value in this column.
    pub fn sets(&self, column: &str) -> bool {
        !self.is_on(column)
            && !self.keeps.iter().any(|kept| kept == column)
            && self.rows.column_by_name(column).is_some()
    }

    /// A test that every row which the merge can change passes.
    pub fn reach(&self) -> Option<Expr> {
        let matching = self.lookup();
        if self.deletes {
            matching.zip(self.delete_if.clone()).map(|(a, b)| a.or(b))
        } else {
            matching
        }
    }

    fn lookup(&self) -> Option<Expr> {
        let listed = |name: &String| {
            let values = self.rows.column_by_name(name)?;
            let mut distinct = HashSet::new();
            for row in 0..values.len() {
                distinct.insert(ScalarValue::try_from_array(values, row).ok()?);
                let is_plain = !values.data_type().is_nested() && values.logical_null_count() == 0;
                (is_plain && distinct.len() <= LONGEST_LIST).then_some(())?;
            }
            (!distinct.is_empty())
                .then(|| ident(name).in_list(distinct.into_iter().map(lit).collect(), false))
        };
        self.on.iter().filter_map(listed).chain(self.among.clone()).reduce(Expr::and)
    }

    pub async fn find(&self, masked: &MaskedDataset) -> Result<Found> {
        self.find_in(masked, masked.dataset.scan()).await
    }

    /// Whether a row in these fragments has the key of a row that was sent.
    pub async fn matches_any(
        &self,
        masked: &MaskedDataset,
        fragments: Vec<Fragment>,
    ) -> Result<bool> {
        if fragments.is_empty() {
            return Ok(false);
        }
        let mut scan = masked.dataset.scan();
        scan.with_fragments(fragments).use_scalar_index(false);
        Ok(!self.find_in(masked, scan).await?.matched.is_empty())
    }

    async fn find_in(&self, masked: &MaskedDataset, scan: Scanner) -> Result<Found> {
        let is_key = |name: &str| self.is_on(name);
        let mut batches = masked.scan_rows(scan, self.lookup().as_ref(), is_key).await?;
        let mut found = Found::default();
        while let Some(batch) = batches.try_next().await? {
            let keys = self.encoder.convert_columns(&key_columns(&batch, &self.on)?)?;
            for ((key, id), address) in
                keys.iter().zip(u64_column(&batch, ROW_ID)?).zip(addresses(&batch)?)
            {
                let Some(sent @ [first, ..]) = self.by_key.get(key.data()).map(Vec::as_slice)
                else {
                    continue;
                };
                if sent.len() > 1 && self.updates {
                    return Err(Error::invalid(
                        "several of the rows sent match one row of the table; send each key once",
                    ));
                }
                found.pairs.insert(*id, *first);
                found.matched.extend(sent);
                found.addresses.insert(*address);
            }
        }
        Ok(found)
    }

    /// `shard` is `None` for an unwritten dataset. Of the rows at `arrivals`, those that match
    /// nothing here are inserted.
    pub async fn stage(
        &self,
        masked: Option<&MaskedDataset>,
        pending: &mut PendingCommit,
        arrivals: &[u64],
        check: Check,
    ) -> Result<RowCounts> {
        let (mut found, mut counts) = (Found::default(), RowCounts::default());
        let (mut removed, mut batches) = (RoaringTreemap::new(), Vec::new());
        if let Some(masked) = masked {
            found = self.find(masked).await?;
            if self.updates && !found.pairs.is_empty() {
                let mut old = masked
                    .scan_rows(masked.scan_ids(found.pairs.keys().copied()), None, |_| true)
                    .await?;
                while let Some(old) = old.try_next().await? {
                    let (new, replaced) = self.updated(&old, &found)?;
                    check(&new)?;
                    removed.extend(addresses(&replaced)?);
                    batches.push(new);
                }
                counts.updated = removed.len();
            }
            if self.deletes {
                let mut rest = masked
                    .scan_rows(masked.dataset.scan(), self.delete_if.as_ref(), |_| false)
                    .await?;
                while let Some(rest) = rest.try_next().await? {
                    removed.extend(
                        addresses(&rest)?.iter().filter(|it| !found.addresses.contains(**it)),
                    );
                }
                counts.deleted = removed.len() - counts.updated;
            }
        }
        let new: Vec<_> =
            arrivals.iter().copied().filter(|it| !found.matched.contains(it)).collect();
        if !new.is_empty() {
            counts.inserted = new.len() as u64;
            batches.push(self.new_rows(new)?);
        }
        pending.write_derived(Rows::of(self.schema.clone(), batches)).await?;
        pending.remove(removed).await.map(|()| counts)
    }

    /// The new rows for a batch of matched ones, and those that they replace.
    fn updated(&self, old: &RecordBatch, found: &Found) -> Result<(RecordBatch, RecordBatch)> {
        let positions = u64_column(old, ROW_ID)?.iter().map(|id| found.pairs.get(id).copied());
        let sent = take_record_batch(&self.rows, &positions.collect::<UInt64Array>())?;
        let stored = stored_columns(old, &self.schema)?;
        let chosen = match &self.update_if {
            None => BooleanArray::from(vec![true; old.num_rows()]),
            Some(test) => {
                let sides =
                    [&sent, &stored].map(|it| Arc::new(StructArray::from(it.clone())) as ArrayRef);
                let pair =
                    RecordBatch::try_new(pair_schema(&sent.schema(), &self.schema), sides.into())?;
                verdicts(test, &pair)?
            }
        };
        let new = conform(&stored, &self.schema, |field, kept| {
            let given =
                sent.column_by_name(field.name()).filter(|_| !self.keeps.contains(field.name()));
            Ok(given.cloned().unwrap_or(kept))
        })?;
        Ok((filter_record_batch(&new, &chosen)?, filter_record_batch(old, &chosen)?))
    }
}

/// All of a stream's rows, if they take no more than `limit` bytes.
pub async fn gather(mut rows: Rows, limit: usize) -> Result<RecordBatch> {
    let (mut batches, mut bytes) = (Vec::new(), 0);
    while let Some(batch) = rows.batches.try_next().await? {
        bytes += size_of_batch(&batch);
        crate::limits::within(
            "bytes in a merge across partitions",
            bytes,
            limit,
            "--max-batch-bytes",
        )?;
        batches.push(batch);
    }
    concat_batches(&rows.schema, &batches).map_err(Error::invalid)
}

fn key_columns(rows: &RecordBatch, on: &[String]) -> Result<Vec<ArrayRef>> {
    let plain = |name: &String| {
        let values = column(rows, name)?;
        match values.data_type() {
            DataType::Dictionary(_, plain) => Ok(cast(values, plain)?),
            _ => Ok(values.clone()),
        }
    };
    on.iter().map(plain).collect()
}

fn pair_schema(source: &Schema, target: &Schema) -> SchemaRef {
    let side = |name, of: &Schema| Field::new_struct(name, of.fields().clone(), false);
    Arc::new(Schema::new(vec![side("source", source), side("target", target)]))
}
