//! Paginated listing of a location's files in key order, for buckets and local directories alike.
//!
//! A bucket paginates by itself. In a directory the names are read and sorted, and only the files
//! on the page are asked for their metadata.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use chrono::{DateTime, Utc};
use object_store::list::{PaginatedListOptions, PaginatedListStore};

use super::location::Location;
use super::meter::metered;
use crate::error::{Error, Result};

/// Which files to list. Names are relative to the location.
#[derive(Debug, Clone)]
pub struct PageRequest {
    /// What each name starts with. It may end in the middle of a segment.
    pub prefix: String,
    /// Only names greater than this.
    pub after: String,
    /// Whether to list a subfolder as one entry in place of its files, like S3's `/` delimiter.
    pub use_delimiter: bool,
    pub limit: usize,
}

#[derive(Debug, Default)]
pub struct Page {
    pub entries: Vec<Entry>,
    /// Whether to ask again, after the last entry.
    pub more: bool,
}

/// A file, or a folder, whose name ends in a slash.
#[derive(Debug)]
pub struct Entry {
    pub name: String,
    pub file: Option<FileDetails>,
}

#[derive(Debug)]
pub struct FileDetails {
    pub size: u64,
    pub modified: DateTime<Utc>,
    pub e_tag: Option<String>,
}

/// Whether the path is of the form `name#1`, which the local store gives to a write in progress.
pub fn is_unfinished(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let suffix = name.split_once('#').map_or("", |(_, suffix)| suffix);
    !suffix.is_empty() && suffix.bytes().all(|byte| byte.is_ascii_digit())
}

impl Location {
    pub async fn list_page(&self, request: PageRequest) -> Result<Page> {
        let limit = request.limit;
        let mut page = if let Some(cloud) = self.cloud() {
            self.bucket_page(&**cloud, &request).await?
        } else {
            self.directory_page(request).await?
        };
        page.more |= page.entries.len() > limit;
        page.entries.truncate(limit);
        Ok(page)
    }

    async fn bucket_page(
        &self,
        store: &dyn PaginatedListStore,
        request: &PageRequest,
    ) -> Result<Page> {
        let base = match self.path().as_ref() {
            "" => String::new(),
            path => format!("{path}/"),
        };
        let prefix = format!("{base}{}", request.prefix);
        let mut options = PaginatedListOptions {
            offset: (!request.after.is_empty()).then(|| format!("{base}{}", request.after)),
            delimiter: request.use_delimiter.then(|| "/".into()),
            max_keys: Some(request.limit),
            ..PaginatedListOptions::default()
        };
        // A store may send an empty page, or only the folder that ended the page before.
        loop {
            let reply =
                metered("list", store.list_paginated(Some(&prefix), options.clone())).await?;
            let folders = reply.result.common_prefixes.iter().map(|it| (format!("{it}/"), None));
            let files = reply.result.objects.into_iter().map(|file| {
                let details = FileDetails {
                    size: file.size,
                    modified: file.last_modified,
                    e_tag: file.e_tag,
                };
                (file.location.into(), Some(details))
            });
            let entry = |(key, file): (String, _)| {
                let name = key.strip_prefix(&base)?.to_owned();
                (name.starts_with(&request.prefix) && name > request.after)
                    .then_some(Entry { name, file })
            };
            let mut entries: Vec<Entry> = folders.chain(files).filter_map(entry).collect();
            entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            let more = reply.page_token.is_some();
            if !more || !entries.is_empty() {
                return Ok(Page { entries, more });
            }
            options.page_token = reply.page_token;
        }
    }

    async fn directory_page(&self, request: PageRequest) -> Result<Page> {
        let folder = request.prefix.rsplit_once('/').map(|(folder, _)| folder);
        let start = folder.map_or_else(|| Ok(self.clone()), |folder| self.join(folder))?;
        let folder = folder.map(|folder| format!("{folder}/")).unwrap_or_default();
        let dir =
            start.local_dir().ok_or_else(|| Error::internal("this store cannot list by page"))?;
        let list = move || {
            let mut entries = Vec::new();
            walk(&dir, &folder, &request, &mut entries).map(|()| entries)
        };
        let entries = metered("list", tokio::task::spawn_blocking(list)).await?;
        let entries =
            entries.map_err(|cause| Error::Unavailable(format!("listing {self}: {cause}")))?;
        Ok(Page { entries, more: false })
    }
}

/// Adds the entries of `dir`, whose own name is `folder`, until there is one more than the limit.
fn walk(
    dir: &std::path::Path,
    folder: &str,
    request: &PageRequest,
    found: &mut Vec<Entry>,
) -> io::Result<()> {
    let mut names = Vec::new();
    for child in ignore_missing(fs::read_dir(dir))?.into_iter().flatten() {
        let child = child?;
        let file_name = child.file_name();
        let Some(kind) = ignore_missing(child.file_type())? else {
            continue;
        };
        let Some(file_name) = file_name.to_str().filter(|it| !it.contains(char::is_control)) else {
            continue;
        };
        let is_folder = kind.is_dir() || (kind.is_symlink() && child.path().is_dir());
        // With its slash, a folder sorts exactly where its files do.
        let name = format!("{folder}{file_name}{}", if is_folder { "/" } else { "" });
        let holds_start = is_folder && !request.use_delimiter && request.after.starts_with(&name);
        if name.starts_with(&request.prefix)
            && (name > request.after || holds_start)
            && !is_unfinished(&name)
        {
            names.push(name);
        }
    }
    names.sort_unstable();
    for name in names {
        if found.len() > request.limit {
            break;
        }
        let path = dir.join(name.strip_prefix(folder).unwrap_or(&name));
        if !name.ends_with('/') {
            if let Some(metadata) = ignore_missing(fs::metadata(path))?.filter(Metadata::is_file) {
                let file = Some(local_details(&metadata)?);
                found.push(Entry { name, file });
            }
        } else if !request.use_delimiter {
            walk(&path, &name, request, found)?;
        } else if has_a_file(&path)? {
            found.push(Entry { name, file: None });
        }
    }
    Ok(())
}

/// A bucket has no empty folders, so a directory must not show any.
fn has_a_file(dir: &std::path::Path) -> io::Result<bool> {
    for child in ignore_missing(fs::read_dir(dir))?.into_iter().flatten() {
        let path = child?.path();
        let found = if path.is_dir() {
            has_a_file(&path)?
        } else {
            !is_unfinished(&path.to_string_lossy())
        };
        if found {
            return Ok(true);
        }
    }
    Ok(false)
}

fn ignore_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound};

    match outcome {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// The same details, ETag included, that the local store gives for the file.
pub fn local_details(metadata: &Metadata) -> io::Result<FileDetails> {
    let size = metadata.len();
    let modified = metadata.modified()?;
    let micros = modified.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
    Ok(FileDetails {
        size,
        modified: modified.into(),
        e_tag: Some(format!("\"{:x}-{micros:x}-{size:x}\"", metadata.ino())),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use object_store::ObjectStoreExt;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::storage::{Storage, StorageOptions};

    async fn root_in(dir: &tempfile::TempDir) -> Location {
        let storage =
            Storage::open(dir.path().to_str().unwrap(), &[], &StorageOptions::default()).await;
        storage.unwrap().root().clone()
    }

    /// `-` sorts before the slash and `0` after it, which a plain walk of directories gets wrong.
    fn name(random: &mut StdRng) -> String {
        let segments = random.random_range(1..4);
        let segment = |_| ["a", "a-", "a0", "b", "é"][random.random_range(0..5)];
        (0..segments).map(segment).collect::<Vec<_>>().join("/")
    }

    #[tokio::test]
    async fn pages_of_a_directory_are_those_of_a_sorted_set_of_keys() {
        let dir = tempfile::tempdir().unwrap();
        let mut random = StdRng::seed_from_u64(4);
        let root = root_in(&dir).await;
        let keys: BTreeSet<String> = (0..60).map(|_| format!("{}.f", name(&mut random))).collect();
        for key in keys.iter().map(String::as_str).chain(["a/unfinished#1", "c/d/only#2"]) {
            fs::create_dir_all(dir.path().join(key).parent().unwrap()).unwrap();
            fs::write(dir.path().join(key), "").unwrap();
        }
        for _ in 0..300 {
            let mut start_of = |most| {
                let length = random.random_range(0..most);
                name(&mut random).chars().take(length).collect()
            };
            let mut request = PageRequest {
                prefix: start_of(4),
                after: start_of(6),
                use_delimiter: random.random(),
                limit: random.random_range(1..9),
            };
            let shown = |key: &String| {
                let slash =
                    key.strip_prefix(&request.prefix)?.find('/').filter(|_| request.use_delimiter);
                Some(slash.map_or(&**key, |at| &key[..=request.prefix.len() + at]).to_owned())
            };
            let expected: BTreeSet<String> =
                keys.iter().filter_map(shown).filter(|it| *it > request.after).collect();
            let mut listed = Vec::new();
            loop {
                let page = root.list_page(request.clone()).await.unwrap();
                assert!(page.entries.len() <= request.limit);
                listed.extend(page.entries.into_iter().map(|entry| entry.name));
                if !page.more {
                    break;
                }
                request.after.clone_from(listed.last().unwrap());
            }
            assert_eq!(listed, Vec::from_iter(expected), "{request:?}");
        }
    }

    #[tokio::test]
    async fn a_listed_file_has_the_details_that_the_store_gives() {
        let dir = tempfile::tempdir().unwrap();
        let root = root_in(&dir).await;
        let file = root.child("file");
        root.store().put(file.path(), "text".into()).await.unwrap();
        let stored = root.store().head(file.path()).await.unwrap();

        let request = PageRequest {
            prefix: String::new(),
            after: String::new(),
            use_delimiter: false,
            limit: 1,
        };
        let listed = root.list_page(request).await.unwrap().entries.remove(0).file.unwrap();
        assert_eq!(
            (listed.size, listed.modified, listed.e_tag),
            (stored.size, stored.last_modified, stored.e_tag)
        );
    }
}
