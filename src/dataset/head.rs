//! Finding the head of a branch: the highest version in its `_versions/` folder.
//!
//! Storage decides. Lance's `latest_version_hint.json` is never read, because probing upward from
//! it stops at the first pruned version. A listing is one request, as a probe for the next version
//! would be, and it also shows that the folder has not been emptied or replaced.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use lance_table::format::is_detached_version;
use lance_table::io::commit::{ManifestLocation, ManifestNamingScheme, VERSIONS_DIR};
use object_store::ObjectStoreExt;
use parking_lot::Mutex;

use super::lance_compat::found;
use crate::error::{Error, Result};
use crate::runtime::catch_panic;
use crate::storage::{FileDetails, LanceAccess, Location, local_details, metered};

/// A directory with up to this many versions is listed for every request.
const ALWAYS_LIST_UP_TO: usize = 512;
/// A larger one is probed from its listed head for this many times as long as the listing took.
const PROBE_FACTOR: u32 = 100;

/// The version that a file in `_versions/` holds, unless it is staged, detached or no manifest.
pub fn parse_manifest_name(name: &str) -> Option<(u64, ManifestNamingScheme)> {
    let naming = ManifestNamingScheme::detect_scheme(name)?;
    let number = naming.parse_version(name)?;
    (name.ends_with(".manifest") && !is_detached_version(number)).then_some((number, naming))
}

/// Finds heads in one dataset, and keeps a directory of many versions from being listed each time.
pub struct HeadFinder {
    /// No slot above a listed head is freed within the collector's lease, which this is well inside.
    max_probing: Duration,
    listed: Mutex<Option<Listed>>,
}

#[derive(Clone)]
struct Listed {
    folder: Location,
    head: ManifestLocation,
    probe_until: Instant,
}

impl HeadFinder {
    pub fn new(slot_lease: Duration) -> Self {
        Self { max_probing: slot_lease / 4, listed: Mutex::default() }
    }

    /// The newest manifest of the branch whose files are in `folder`.
    pub async fn find(
        &self,
        access: &LanceAccess,
        folder: &Location,
    ) -> Result<Option<ManifestLocation>> {
        let Some(dir) = folder.child(VERSIONS_DIR).local_dir() else {
            // Lance reads one page and no hint from a store that it takes to list in order.
            let mut store = access.store.as_ref().clone();
            store.list_is_lexically_ordered = true;
            let handler = LanceAccess::commit_handler();
            let resolve =
                async { found(handler.resolve_latest_location(folder.path(), &store).await) };
            return catch_panic(resolve).await.map_err(|error| match error {
                Error::Internal(cause) | Error::InvalidInput(cause) => {
                    tracing::warn!(cause, "the head of a dataset cannot be found");
                    Error::InvalidState("a file in _versions has a name that is not valid".into())
                }
                other => other,
            });
        };
        if let Some(head) = self.probe(folder).await? {
            return Ok(Some(head));
        }
        let began = Instant::now();
        let listing = tokio::task::spawn_blocking(move || list_directory(&dir));
        let (count, newest) = metered("list", listing).await??;
        let head = newest.map(|(version, naming_scheme, file)| ManifestLocation {
            version,
            path: naming_scheme.manifest_path(folder.path(), version),
            size: Some(file.size),
            naming_scheme,
            e_tag: file.e_tag,
            identity: None,
        });
        let probe_until = began + (began.elapsed() * PROBE_FACTOR).min(self.max_probing);
        let reusable = head.clone().filter(|_| count > ALWAYS_LIST_UP_TO);
        *self.listed.lock() =
            reusable.map(|head| Listed { folder: folder.clone(), head, probe_until });
        Ok(head)
    }

    /// Steps upward from a recently listed head, if that is still the same file.
    async fn probe(&self, folder: &Location) -> Result<Option<ManifestLocation>> {
        let listed = self.listed.lock().clone();
        let is_usable = |it: &Listed| it.folder == *folder && Instant::now() < it.probe_until;
        let Some(mut listed) = listed.filter(is_usable) else {
            return Ok(None);
        };
        let naming = listed.head.naming_scheme;
        let stored = locate(folder, naming, listed.head.version).await?;
        if stored.is_none_or(|stored| stored.e_tag != listed.head.e_tag) {
            return Ok(None);
        }
        while let Some(next) = locate(folder, naming, listed.head.version + 1).await? {
            listed.head = next;
        }
        let head = listed.head.clone();
        *self.listed.lock() = Some(listed);
        Ok(Some(head))
    }
}

async fn locate(
    folder: &Location,
    naming_scheme: ManifestNamingScheme,
    version: u64,
) -> Result<Option<ManifestLocation>> {
    let path = naming_scheme.manifest_path(folder.path(), version);
    let file = found(folder.store().head(&path).await.map_err(Into::into))?;
    Ok(file.map(|file| ManifestLocation {
        version,
        path,
        size: Some(file.size),
        naming_scheme,
        e_tag: file.e_tag,
        identity: None,
    }))
}

type Newest = (u64, ManifestNamingScheme, FileDetails);

/// The number of versions and the newest. The object store's listing would ask for the details of
/// every file.
fn list_directory(dir: &Path) -> Result<(usize, Option<Newest>)> {
    let unavailable = |cause| Error::Unavailable(format!("listing versions: {cause}"));
    let entries = match std::fs::read_dir(dir) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok((0, None));
        }
        entries => entries.map_err(unavailable)?,
    };
    let mut count = 0;
    let mut newest = None;
    for entry in entries {
        let entry = entry.map_err(unavailable)?;
        let version = entry.file_name().to_str().and_then(parse_manifest_name);
        let is_file = entry.file_type().is_ok_and(|kind| !kind.is_dir());
        if let Some((number, naming)) = version.filter(|_| is_file) {
            count += 1;
            newest = newest.into_iter().chain([(number, naming, entry)]).max_by_key(|it| it.0);
        }
    }
    let Some((number, naming, entry)) = newest else { return Ok((0, None)) };
    match std::fs::metadata(entry.path()).and_then(|it| local_details(&it)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok((count, None)),
        file => Ok((count, Some((number, naming, file.map_err(unavailable)?)))),
    }
}
