//! Prepares a commit: encodes a batch of changes as the files of the next version.
//!
//! Nothing here touches storage, so a prepared commit can be dropped at no cost.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use lance_table::feature_flags::apply_feature_flags;
use lance_table::format::{DeletionFile, DeletionFileType, Manifest as LanceManifest};
use object_store::path::Path;

use super::codec::{encode_deletions, encode_manifest};
use super::compact::{Merge, merge_small_fragments};
use super::edit::Changes;
use super::file_names::data_file_name;
use super::folder::Folder;
use super::fragment::Fragment;
use super::header::Header;
use super::prune::announce_pruning;
use super::purge::Unpurged;
use super::version::Version;
use crate::error::{Error, Result};

/// Version N+1, ready to be written.
pub(super) struct PendingCommit {
    pub version: Arc<Version>,
    /// At most one data file, and the deletion files. They are written before the version file.
    pub files: Vec<(Path, Bytes)>,
    /// The version's own file, whose creation is the commit.
    pub bytes: Bytes,
}

impl PendingCommit {
    /// `None` if there is nothing to write. This blocks.
    pub fn new(
        folder: &Folder,
        retention: Duration,
        base: &Version,
        changes: Changes,
        merge: Option<&Merge>,
    ) -> Result<Option<Self>> {
        let Changes { mut snapshot, removed, mut added, purges } = changes;
        let header = snapshot.header.clone();
        let mut fragments = base.fragments.clone();
        let merged = merge.and_then(|merge| merge.apply(&header, &mut fragments));
        let includes_merge = merged.is_some();
        let mut unpurged = Unpurged::of(&base.stored);
        if let Some((merge, merged)) = merge.zip(merged.as_ref())
            && merge.sources.iter().any(|source| unpurged.contains(source))
        {
            // A row may have been purged while the merge was being written.
            unpurged.insert(merged);
        }
        let same_rows = removed.is_empty() && added.is_empty();
        if same_rows && !includes_merge && header.same_as(&base.snapshot.header) {
            return Ok(None);
        }
        Header::check_writable(&base.stored)?;

        let mut ids = free_fragment_ids(&base.stored);
        let mut assign_id = |mut fragment: Fragment| -> Result<Fragment> {
            let id = ids.next();
            fragment.stored.id = id.ok_or_else(|| Error::internal("no fragment id is free"))?;
            Ok(fragment)
        };
        fragments.extend(merged.map(&mut assign_id).transpose()?);
        for fragment in &mut fragments {
            for entry in &removed {
                fragment.delete(entry);
            }
        }
        if purges {
            unpurged.purge(&mut fragments, &mut added);
        }
        merge_small_fragments(&mut fragments, &mut added);

        snapshot.version = base.number() + 1;
        let mut files = Vec::new();
        if !added.is_empty() {
            let name = data_file_name(snapshot.version);
            let path = folder.data_path(&name);
            let (fragment, bytes) = Fragment::encode(name, &header, base.file_format(), added)?;
            fragments.push(assign_id(fragment)?);
            files.push((path, bytes));
        }
        for fragment in fragments.iter_mut().filter(|f| f.needs_deletion_file()) {
            files.push(add_deletion_file(folder, base.number(), fragment)?);
        }
        fragments.sort_by_key(|fragment| fragment.stored.id);

        let mut stored = next_manifest(&base.stored, &header, &fragments, retention)?;
        unpurged.record(&fragments, &mut stored);
        let bytes = encode_manifest(&mut stored)?;
        let version = Arc::new(Version {
            snapshot: Arc::new(snapshot),
            stored,
            naming: base.naming,
            fragments,
        });
        Ok(Some(Self { version, files, bytes }))
    }
}

/// The unused fragment ids, in order. Lance's ids have 32 bits, which months of commits at full
/// rate use up. They then wrap around, which is safe because no index refers to them.
fn free_fragment_ids(base: &LanceManifest) -> impl Iterator<Item = u64> {
    let next = base.max_fragment_id().map_or(0, |id| id + 1);
    let end = u32::MAX;
    let ids = (next..end.into()).chain(0..end.into());
    ids.filter(|&id| base.fragments.iter().all(|fragment| fragment.id != id))
}

fn add_deletion_file(folder: &Folder, base: u64, fragment: &mut Fragment) -> Result<(Path, Bytes)> {
    let file = DeletionFile {
        read_version: base,
        id: rand::random(),
        file_type: DeletionFileType::Bitmap,
        num_deleted_rows: fragment.deleted.len().try_into().ok(),
        base_id: None,
    };
    let path = folder.deletion_path(fragment.stored.id, &file);
    fragment.stored.deletion_file = Some(file);
    Ok((path, encode_deletions(&fragment.deleted)?))
}

/// The Lance manifest that follows `base`. It leaves out any index that a stock writer built, and
/// stock readers then scan.
fn next_manifest(
    base: &LanceManifest,
    header: &Header,
    fragments: &[Fragment],
    retention: Duration,
) -> Result<LanceManifest> {
    let fragments = Arc::new(fragments.iter().map(|f| f.stored.clone()).collect());
    let mut next = LanceManifest::new_from_previous(base, header.schema.clone(), fragments);
    next.table_metadata = header.table_metadata();
    announce_pruning(&mut next, retention);
    next.update_max_fragment_id();
    next.update_max_field_id();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    next.set_timestamp(now.as_nanos());
    apply_feature_flags(&mut next, false, false)?;
    Ok(next)
}
