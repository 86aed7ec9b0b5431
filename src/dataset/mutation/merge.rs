//! Stages a merge-insert: a hash join of the source rows with a dataset, one chunk at a time.
//!
//! Every chunk is matched with the same version, so the outcome does not depend on where the chunks
//! end. A merge across partitions has a single chunk, which all of them share.

use std::sync::Arc;

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::FieldRef;
use datafusion::logical_expr::Expr;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_core::datatypes::Schema;
use lance_table::format::Fragment;
use roaring::RoaringTreemap;
use tokio::task::spawn_blocking;

use super::deadline::Deadline;
use super::delete::matching_addresses;
use super::matcher::{Chunk, Matcher, Matches};
use super::replaced::ReplacedRows;
use super::request::{Merge, RowCounts, When};
use super::source::SpilledRows;
use super::update::Check;
use crate::dataset::cached_rows::CachedRows;
use crate::dataset::masked::{BATCH_BYTES, MaskedDataset};
use crate::dataset::pending::PendingCommit;
use crate::dataset::rows::Rows;
use crate::dataset::size::conformed_size;
use crate::error::{Error, Result};

/// The most rows in a batch of inserted ones.
const MAX_BATCH_ROWS: usize = 8192;

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// A merge and its source rows, bound to a schema.
pub struct MergePlan {
    matcher: Arc<Matcher>,
    source: Source,
    updates: bool,
    pub inserts: bool,
    deletes: bool,
    delete_if: Option<Expr>,
    pub deadline: Deadline,
}

enum Source {
    Gathered(Arc<Chunk>),
    Spilled(Arc<SpilledRows>),
}

impl MergePlan {
    /// A merge of rows that are in memory, which can be routed to many partitions.
    pub fn new(merge: &Merge, stored: &Schema, rows: RecordBatch) -> Result<Self> {
        let matcher = Matcher::new(merge, stored, rows.schema_ref())?;
        let chunk = matcher.chunk(0, &[rows])?;
        Self::bind(merge, matcher, Source::Gathered(Arc::new(chunk)))
    }

    /// A merge of any number of rows into one dataset.
    pub fn of_spilled(merge: &Merge, stored: &Schema, rows: Arc<SpilledRows>) -> Result<Self> {
        let matcher = Matcher::new(merge, stored, &rows.schema)?;
        let is_missing =
            |field: &&FieldRef| !field.is_nullable() && rows.schema.index_of(field.name()).is_err();
        let missing = matcher.table.fields().iter().find(is_missing);
        if let Some(field) = missing.filter(|_| merge.insert_unmatched) {
            return Err(Error::invalid(format!(
                "column {:?} takes no nulls, so rows cannot be inserted without it; send it, or \
                 leave out when_not_matched_insert_all",
                field.name()
            )));
        }
        Self::bind(merge, matcher, Source::Spilled(rows))
    }

    fn bind(merge: &Merge, matcher: Matcher, source: Source) -> Result<Self> {
        let delete_if = merge.delete_unmatched.filter().map(|filter| filter.bind(&matcher.table));
        Ok(Self {
            delete_if: delete_if.transpose()?,
            updates: !matches!(merge.update_matched, When::Never),
            inserts: merge.insert_unmatched,
            deletes: !matches!(merge.delete_unmatched, When::Never),
            deadline: merge.deadline.clone(),
            matcher: Arc::new(matcher),
            source,
        })
    }

    fn gathered(&self) -> Result<&Chunk> {
        match &self.source {
            Source::Gathered(chunk) => Ok(chunk),
            Source::Spilled(_) => Err(Error::internal("a spilled merge was routed to partitions")),
        }
    }

    fn chunks(&self) -> BoxStream<'_, Result<Arc<Chunk>>> {
        let rows = match &self.source {
            Source::Gathered(chunk) => return stream::iter([Ok(chunk.clone())]).boxed(),
            Source::Spilled(rows) => rows,
        };
        let mut next_start = 0;
        let index = move |batches: Vec<RecordBatch>| {
            let start = next_start;
            next_start += batches.iter().map(|batch| batch.num_rows() as u64).sum::<u64>();
            let matcher = self.matcher.clone();
            async move { spawn_blocking(move || matcher.chunk(start, &batches).map(Arc::new)).await? }
        };
        rows.chunks(self.matcher.source.clone()).and_then(index).boxed()
    }

    /// These columns of the source rows, with nulls for those that the source lacks.
    pub fn columns(&self, names: &[&str]) -> Result<RecordBatch> {
        let rows = &self.gathered()?.rows;
        let column = |field: &FieldRef| {
            let given = rows.column_by_name(field.name()).cloned();
            let values =
                given.unwrap_or_else(|| new_null_array(field.data_type(), rows.num_rows()));
            (field.name().clone(), values)
        };
        let fields = self.matcher.table.fields().iter();
        let named = fields.filter(|field| names.contains(&field.name().as_str()));
        Ok(RecordBatch::try_from_iter(named.map(column))?)
    }

    /// Whether a source row has the same value in this column as every target row that it meets.
    pub fn is_on(&self, column: &str) -> bool {
        let has = |key: &[String]| key.iter().any(|name| name == column);
        has(&self.matcher.on) && (self.matcher.unique.is_empty() || has(&self.matcher.unique))
    }

    /// Whether a matched row can get another value in this column.
    pub fn sets(&self, column: &str) -> bool {
        self.matcher.sets(column)
    }

    /// A predicate that every target row passes which the merge depends on, if one is known.
    pub fn reach(&self) -> Option<Expr> {
        let Source::Gathered(chunk) = &self.source else { return None };
        let lookup = self.matcher.lookup(chunk)?;
        if self.deletes { Some(lookup.or(self.delete_if.clone()?)) } else { Some(lookup) }
    }

    pub async fn find(&self, masked: &MaskedDataset) -> Result<Matches> {
        self.matcher.find(self.gathered()?, masked, None).await
    }

    /// Enforces [`Merge::unique`] across partitions, given what was found in each of them.
    pub fn require_unique<'a>(&self, found: impl Iterator<Item = &'a Matches>) -> Result<()> {
        let chunk = self.gathered()?;
        let mut inserted = positions_of(chunk);
        let mut taken = RoaringTreemap::new();
        for matches in found {
            inserted -= &matches.positions;
            taken |= &matches.taken;
        }
        self.matcher.require_unique(chunk, &inserted, &taken)
    }

    /// Whether a row in these fragments has a key of a source row.
    pub async fn matches_any(
        &self,
        masked: &MaskedDataset,
        fragments: Vec<Fragment>,
    ) -> Result<bool> {
        if fragments.is_empty() {
            return Ok(false);
        }
        let mut chunks = self.chunks();
        while let Some(chunk) = chunks.try_next().await? {
            let matches = self.matcher.find(&chunk, masked, Some(&fragments)).await?;
            if !matches.positions.is_empty() || !matches.taken.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `masked` is `None` for an unwritten dataset. Of the source rows at the positions `arrivals`,
    /// those that match nothing here are inserted.
    pub async fn stage(
        &self,
        masked: Option<&MaskedDataset>,
        pending: &mut PendingCommit,
        arrivals: &RoaringTreemap,
        check: Check,
    ) -> Result<RowCounts> {
        let mut counts = RowCounts::default();
        let mut matched = RoaringTreemap::new();
        let replaced = ReplacedRows::new(pending);
        let mut chunks = self.chunks();
        while let Some(chunk) = chunks.try_next().await? {
            let matches = match masked {
                Some(masked) => self.matcher.find(&chunk, masked, None).await?,
                None => Matches::default(),
            };
            let inserted = (positions_of(&chunk) & arrivals) - &matches.positions;
            self.matcher.require_unique(&chunk, &inserted, &matches.taken)?;
            counts.inserted += inserted.len();
            matched |= &matches.addresses;

            let mut batches = self.inserted_rows(chunk.clone(), inserted);
            if let Some(masked) = masked.filter(|_| self.updates && !matches.row_ids.is_empty()) {
                let is_read = |name: &str| self.matcher.reads(name);
                let old = match CachedRows::resident(masked).await? {
                    Some(rows) => rows.among(&matches.row_ids).scan(None, is_read)?,
                    None => masked.take_rows(&matches.row_ids, is_read).await?,
                };
                let updated = self.updated_rows(chunk, old, replaced.clone(), check.clone());
                batches = updated.chain(batches).boxed();
            }
            replaced.write(pending, Rows { schema: self.matcher.table.clone(), batches }).await?;
        }
        let mut removed = replaced.into_addresses();
        counts.updated = removed.len();
        if let Some(masked) = masked.filter(|_| self.deletes) {
            let scan = self.matcher.scan(masked, None);
            let deleted =
                matching_addresses(masked, scan, self.delete_if.as_ref()).await? - matched;
            counts.deleted = deleted.len();
            removed |= deleted;
        }
        pending.remove(removed).await?;
        Ok(counts)
    }

    fn updated_rows(
        &self,
        chunk: Arc<Chunk>,
        old: Batches,
        replaced: ReplacedRows,
        check: Check,
    ) -> Batches {
        let matcher = self.matcher.clone();
        let update = Arc::new(move |old: RecordBatch| -> Result<Vec<RecordBatch>> {
            let updated = matcher.updated_rows(&chunk, &old, &replaced)?;
            updated.iter().try_for_each(|batch| check(batch))?;
            Ok(updated)
        });
        let updated = old.and_then(move |old| {
            let update = update.clone();
            async move { spawn_blocking(move || update(old)).await? }
        });
        updated.map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten().boxed()
    }

    /// Streams in small batches, since the columns that the source lacks may be wide even as nulls.
    fn inserted_rows(&self, chunk: Arc<Chunk>, positions: RoaringTreemap) -> Batches {
        let matcher = self.matcher.clone();
        let row_bytes = conformed_size(&chunk.rows, &matcher.table) / chunk.rows.num_rows().max(1);
        let rows_per_batch = usize::try_from(BATCH_BYTES).unwrap_or(usize::MAX) / row_bytes.max(1);
        let start = chunk.start;
        let offsets = stream::iter(positions).map(move |position| position - start);
        let batches = offsets.chunks(rows_per_batch.clamp(1, MAX_BATCH_ROWS));
        batches.map(move |offsets| matcher.inserted_rows(&chunk, offsets)).boxed()
    }
}

fn positions_of(chunk: &Chunk) -> RoaringTreemap {
    let mut positions = RoaringTreemap::new();
    positions.insert_range(chunk.start..chunk.start + chunk.rows.num_rows() as u64);
    positions
}
