//! Loads a version into memory, starting from one that is already loaded.
//!
//! Only the files that the loaded version lacks are read. A file that is missing or cannot be
//! decoded is reported as damage, never skipped.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::{try_join, try_join_all};
use futures::stream::{self, StreamExt, TryStreamExt};
use lance_table::format::Fragment as LanceFragment;
use object_store::path::Path;
use roaring::RoaringBitmap;
use tokio::task::spawn_blocking;

use super::codec::{decode_data, decode_deletions, decode_manifest};
use super::columns::to_entries;
use super::entry::Entry;
use super::folder::{Folder, VersionFile};
use super::fragment::Fragment;
use super::header::Header;
use super::snapshot::Snapshot;
use super::version::Version;
use crate::error::{Error, Result};

const MAX_CONCURRENT_FRAGMENTS: usize = 16;

pub(super) async fn load(folder: &Folder, from: Arc<Version>, to: &VersionFile) -> Result<Version> {
    let path = folder.version_path(to.naming, to.number);
    let stored = match decode_manifest(&to.bytes) {
        Ok(stored) if stored.version == to.number => stored,
        Ok(_) => return Err(folder.report_damage(&path, &"it holds another version")),
        Err(newer @ Error::Unsupported(_)) => return Err(newer),
        Err(cause) => return Err(folder.report_damage(&path, &cause)),
    };
    let header = Arc::new(Header::read(&stored)?);
    let from =
        if header.extends(&from.snapshot.header) { from } else { Arc::new(Version::absent()?) };
    let loader = Loader { folder, header: &header, from: &from };
    let loading: Vec<_> = stored.fragments.iter().map(|f| loader.load(f)).collect();
    let loading = stream::iter(loading).buffered(MAX_CONCURRENT_FRAGMENTS);
    let fragments: Vec<Fragment> = loading.try_collect().await?;
    let naming = to.naming;
    let version = spawn_blocking(move || {
        let mut snapshot = Snapshot::clone(&from.snapshot);
        snapshot.version = stored.version;
        snapshot.set_header(header);
        apply_difference(&mut snapshot, &from.fragments, &fragments);
        Version { snapshot: Arc::new(snapshot), stored, naming, fragments }
    });
    Ok(version.await?)
}

struct Loader<'a> {
    folder: &'a Folder,
    header: &'a Arc<Header>,
    from: &'a Version,
}

impl Loader<'_> {
    async fn load(&self, stored: &LanceFragment) -> Result<Fragment> {
        let known = self.from.fragments.iter().find(|f| f.has_same_files(stored));
        let rows = async {
            match known {
                Some(known) => Ok(known.clone()),
                None => self.read_rows(stored).await,
            }
        };
        let (mut fragment, deleted) = try_join(rows, self.read_deletions(stored, known)).await?;
        fragment.stored = stored.clone();
        fragment.deleted = deleted;
        Ok(fragment)
    }

    async fn read_rows(&self, stored: &LanceFragment) -> Result<Fragment> {
        let paths: Vec<Path> =
            (stored.files.iter()).map(|file| self.folder.data_path(&file.path)).collect();
        let contents = try_join_all(paths.iter().map(|path| self.read(path))).await?;
        let stored = stored.clone();
        let header = self.header.clone();
        let known = self.from.snapshot.clone();
        let path = paths.first().unwrap_or(self.folder.location.path());
        self.decode(path, move || decode_rows(stored, contents, &header, &known)).await
    }

    async fn read_deletions(
        &self,
        stored: &LanceFragment,
        known: Option<&Fragment>,
    ) -> Result<Arc<RoaringBitmap>> {
        let Some(file) = stored.deletion_file.clone() else {
            return Ok(Arc::default());
        };
        if let Some(known) = known.filter(|f| f.stored.deletion_file == stored.deletion_file) {
            return Ok(known.deleted.clone());
        }
        let path = self.folder.deletion_path(stored.id, &file);
        let bytes = self.read(&path).await?;
        let decode = move || {
            let deleted = decode_deletions(&file.file_type, bytes)?;
            match file.num_deleted_rows {
                Some(count) if count as u64 != deleted.len() => Err(wrong_length()),
                _ => Ok(Arc::new(deleted)),
            }
        };
        self.decode(&path, decode).await
    }

    async fn read(&self, path: &Path) -> Result<Bytes> {
        let found = self.folder.get(path).await?;
        let (bytes, _) =
            found.ok_or_else(|| self.folder.report_damage(path, &"it does not exist"))?;
        Ok(bytes)
    }

    /// Runs a decoder off the runtime. It does no I/O, so any failure or panic means a damaged
    /// file.
    async fn decode<T: Send + 'static>(
        &self,
        path: &Path,
        decode: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let decoded = spawn_blocking(decode).await.map_err(Error::from).flatten();
        decoded.map_err(|cause| self.folder.report_damage(path, &cause))
    }
}

fn wrong_length() -> Error {
    Error::internal("it does not hold as many rows as the version says")
}

fn decode_rows(
    stored: LanceFragment,
    contents: Vec<Bytes>,
    header: &Header,
    known: &Snapshot,
) -> Result<Fragment> {
    let mut files = Vec::new();
    for (file, bytes) in stored.files.iter().zip(contents) {
        files.push(decode_data(file, &header.schema, bytes)?.into_iter());
    }
    let mut entries = Vec::new();
    loop {
        let parts: Vec<_> = files.iter_mut().filter_map(Iterator::next).collect();
        let Some(first) = parts.first() else { break };
        // Compaction rewrites rows that are already in memory. Those are shared, not held twice.
        let shared = |entry: Entry| match known.get_same_id(&entry) {
            Some(same) if *same == entry => same.clone(),
            _ => entry,
        };
        entries.extend(to_entries(&parts, first.num_rows())?.into_iter().map(shared));
    }
    if stored.physical_rows.is_some_and(|n| n != entries.len()) {
        return Err(wrong_length());
    }
    Ok(Fragment::new(stored, entries))
}

/// Turns the snapshot of the fragments `old` into that of `new`.
fn apply_difference(snapshot: &mut Snapshot, old: &[Fragment], new: &[Fragment]) {
    let mut removed: Vec<&Entry> = Vec::new();
    let mut incoming: Vec<&Entry> = Vec::new();
    for before in old {
        match new.iter().find(|f| f.has_same_files(&before.stored)) {
            Some(after) if Arc::ptr_eq(&before.deleted, &after.deleted) => {}
            Some(after) => {
                let deleted = &*after.deleted - &*before.deleted;
                let restored = &*before.deleted - &*after.deleted;
                removed.extend(deleted.iter().filter_map(|offset| before.at(offset)));
                incoming.extend(restored.iter().filter_map(|offset| after.at(offset)));
            }
            None => removed.extend(before.live()),
        }
    }
    let is_new = |fragment: &&Fragment| !old.iter().any(|f| f.has_same_files(&fragment.stored));
    incoming.extend(new.iter().filter(is_new).flat_map(Fragment::live));

    // Both lists are a few sorted runs, which the stable sort merges.
    incoming.sort_by_key(|entry| entry.key());
    incoming.dedup_by_key(|entry| entry.id());
    removed.sort_by_key(|entry| entry.key());
    let mut next_incoming = incoming.iter().peekable();
    for entry in removed {
        while next_incoming.next_if(|next| next.key() < entry.key()).is_some() {}
        if next_incoming.peek().is_some_and(|next| next.id() == entry.id()) {
            continue;
        }
        if let Some(present) = snapshot.get_same_id(entry).cloned() {
            snapshot.delete(&present);
        }
        if let Some(duplicate) = new.iter().find_map(|f| f.at(f.find(entry).next()?)) {
            snapshot.insert(duplicate);
        }
    }
    let mut added = Vec::new();
    for entry in incoming {
        match snapshot.get_same_id(entry).cloned() {
            Some(present) if present == *entry => continue,
            Some(present) => snapshot.delete(&present),
            None => {}
        }
        added.push(entry.clone());
    }
    snapshot.extend(&added);
}
