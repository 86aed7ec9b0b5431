//! A Lance fragment together with its decoded rows.
//!
//! With the rows in memory, a commit finds what to delete and compaction rewrites it without
//! reading storage. The rows are shared with the snapshot, so they cost little extra memory.

use std::sync::Arc;

use bytes::Bytes;
use lance_file::version::ConcreteFileVersion;
use lance_table::format::Fragment as LanceFragment;
use roaring::RoaringBitmap;

use super::codec::{BATCH_ROWS, encode_data};
use super::columns::to_batch;
use super::entry::Entry;
use super::header::Header;
use crate::error::Result;

#[derive(Clone)]
pub(super) struct Fragment {
    pub stored: LanceFragment,
    /// In the order of the file, deleted ones included.
    rows: Arc<[Entry]>,
    /// The offsets of `rows`, sorted by [`Entry::key`].
    by_key: Arc<[u32]>,
    pub deleted: Arc<RoaringBitmap>,
}

impl Fragment {
    /// `entries` is in the order of the file.
    pub fn new(stored: LanceFragment, entries: Vec<Entry>) -> Self {
        let mut keys: Vec<_> = entries.iter().map(Entry::key).zip(0..).collect();
        keys.sort_unstable();
        Self {
            stored,
            by_key: keys.into_iter().map(|(_, offset)| offset).collect(),
            rows: entries.into(),
            deleted: Arc::default(),
        }
    }

    /// Encodes rows as the data file `name`. This blocks. The fragment gets its id at the commit.
    pub fn encode(
        name: String,
        header: &Header,
        format: ConcreteFileVersion,
        mut entries: Vec<Entry>,
    ) -> Result<(Self, Bytes)> {
        // Sorted rows compress better, and load faster into the snapshot.
        entries.sort_by(|a, b| a.key().cmp(&b.key()));
        let batches = entries.chunks(BATCH_ROWS as usize);
        let batches = batches.map(|rows| to_batch(&header.arrow, rows));
        let (file, bytes) = encode_data(name, &header.schema, format, batches)?;
        let mut stored = LanceFragment::new(0).with_physical_rows(entries.len());
        stored.files.push(file);
        Ok((Self::new(stored, entries), bytes))
    }

    /// Whether `other` has the same data files. Fragment ids cannot tell, as stock writers reuse
    /// them.
    pub fn has_same_files(&self, other: &LanceFragment) -> bool {
        let ours = self.stored.files.iter();
        let theirs = other.files.iter();
        ours.map(|file| (&file.path, &file.fields))
            .eq(theirs.map(|file| (&file.path, &file.fields)))
    }

    pub fn physical_rows(&self) -> u64 {
        self.rows.len() as u64
    }

    pub fn live_rows(&self) -> u64 {
        self.physical_rows().saturating_sub(self.deleted.len())
    }

    /// The rows that are not deleted, sorted by key.
    pub fn live(&self) -> impl Iterator<Item = &Entry> {
        let live = self.by_key.iter().filter(|&&at| !self.deleted.contains(at));
        live.filter_map(|&offset| self.at(offset))
    }

    /// The row at an offset, deleted or not.
    pub fn at(&self, offset: u32) -> Option<&Entry> {
        self.rows.get(offset as usize)
    }

    /// The offsets of the live rows with the id of `entry`. Only other writers store an id twice.
    pub fn find(&self, entry: &Entry) -> impl Iterator<Item = u32> {
        let wanted = Some(entry.key());
        let key = |offset| self.at(offset).map(Entry::key);
        let start = self.by_key.partition_point(|&offset| key(offset) < wanted);
        (self.by_key.iter().skip(start).copied())
            .take_while(move |&offset| key(offset) == wanted)
            .filter(|&offset| !self.deleted.contains(offset))
    }

    /// Marks the rows with the id of `entry` as deleted, and clears the reference to the deletion
    /// file, which is now out of date.
    pub fn delete(&mut self, entry: &Entry) {
        let offsets: Vec<u32> = self.find(entry).collect();
        if !offsets.is_empty() {
            Arc::make_mut(&mut self.deleted).extend(offsets);
            self.stored.deletion_file = None;
        }
    }

    pub fn needs_deletion_file(&self) -> bool {
        self.stored.deletion_file.is_none() && !self.deleted.is_empty()
    }
}
