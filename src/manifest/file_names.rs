//! File names that record which version a data or deletion file was written for.
//!
//! Only that version can be the first to refer to the file. Once it is committed without the file,
//! the file is an orphan.

use lance_table::io::deletion::DELETIONS_DIR;
use object_store::path::Path;

/// Names a commit's data file after its version, which tells pruning when it is an orphan.
pub(super) fn data_file_name(version: u64) -> String {
    format!("v{version}-{:016x}.lance", rand::random::<u64>())
}

/// The only version that can have introduced a file, if its name says.
pub(super) fn intended_version(path: &Path) -> Option<u64> {
    let name = path.filename()?;
    if let Some((version, _)) = name.strip_prefix('v').and_then(|n| n.split_once('-')) {
        return version.parse().ok();
    }
    // A deletion file is `<fragment>-<version read>-<random>`.
    let is_deletion = path.parts().any(|part| part.as_ref() == DELETIONS_DIR);
    let read: u64 = name.split('-').nth(1)?.parse().ok()?;
    read.checked_add(1).filter(|_| is_deletion)
}
