//! Where tables live: the folders that Pennon names, and the checks on those that callers name.
//!
//! No table's location equals, contains or lies in another's. Vending and dropping rely on that.

use super::Catalog;
use super::mount::is_mounted;
use super::v1_tables::v1_name;
use crate::auth::Scope;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::manifest::{Entry, MANIFEST_DIR, Snapshot};
use crate::storage::{Location, STATE_DIR};

/// Leaves room for Lance's own names under S3's key limit and in an STS policy.
const LONGEST_FOLDER: usize = 120;

pub fn is_safe_in_path(ch: char) -> bool {
    ch.is_ascii_alphanumeric() || "_.$-".contains(ch)
}

/// A folder name that is new, and in which nothing of a user's text has any meaning.
pub fn fresh_folder(object_id: &str) -> String {
    let safe = object_id.chars().map(|ch| if is_safe_in_path(ch) { ch } else { '_' });
    let mut folder = format!("{:08x}_", rand::random::<u32>());
    folder.extend(safe.take(LONGEST_FOLDER - folder.len()));
    // With this ending it would be listed as a table of its own.
    if let Some(stem) = folder.strip_suffix(".lance") {
        folder = format!("{stem}_lance");
    }
    folder
}

impl Catalog {
    /// The location of a table row in the manifest at `base`.
    pub fn location_of(&self, base: &Location, entry: &Entry) -> Result<Location> {
        let located = self.storage.locate(base, entry.location().unwrap_or_default());
        located.ok().filter(|location| !self.is_reserved(location)).ok_or_else(|| {
            Error::InvalidState(format!(
                "table {:?} is registered at a location that this server may not use; admit it \
                 with --allow-location, or deregister the table",
                entry.id()
            ))
        })
    }

    /// Whether a location touches a manifest or Pennon's own state.
    fn is_reserved(&self, location: &Location) -> bool {
        let area = location.area();
        let mut names = location.relative_to(&area).unwrap_or_default().split('/');
        let reserved = |name: &str| {
            name.eq_ignore_ascii_case(MANIFEST_DIR) || name.eq_ignore_ascii_case(STATE_DIR)
        };
        location.contains(self.storage.root()) || names.any(reserved)
    }

    /// A location as the root manifest stores it: relative, if it lies in the root.
    pub fn stored_text(&self, location: &Location) -> String {
        let relative = location.relative_to(self.storage.root());
        relative.map_or_else(|| location.uri(), str::to_owned)
    }

    /// Checks a location that the caller chose for table `id`, in all but the root manifest's
    /// rows, which [`Claim::check`] compares it with inside the commit.
    pub async fn claim(&self, scope: &Scope, id: &Id, text: &str) -> Result<Claim> {
        if !scope.is_unrestricted() {
            return Err(Error::Denied(
                "choosing a location takes an admin grant on the root; leave location out".into(),
            ));
        }
        let root = self.storage.root();
        let mut location = self.storage.locate(root, text)?;
        if let Some(dir) = location.local_dir()
            && let Ok(real) = tokio::fs::canonicalize(dir).await
        {
            location = self.storage.locate(root, &real.to_string_lossy())?;
        }
        let refuse =
            |fault: &str| Err(Error::invalid(format!("location {text:?} {fault}; choose another")));
        if self.is_reserved(&location) {
            return refuse("overlaps the catalog's own files");
        }
        let claim = Claim::new(self.stored_text(&location), &location);
        if claim.overlap(&*self.deletions.pending().await?).is_some() {
            return refuse("overlaps a dropped table whose files are still being deleted");
        }
        if let Some(top) = location.relative_to(root).and_then(|path| path.split('/').next()) {
            let folder = root.join(top)?;
            if folder.child(MANIFEST_DIR).has_files().await? {
                return refuse("overlaps a partitioned namespace");
            }
            let snapshot = self.manifest().snapshot().await?;
            if let Some(name) = v1_name(top)
                && (folder != location || id.segments() != [name])
                && self.folder_table(&snapshot, name).await?.is_some()
            {
                return refuse(&format!("overlaps the table {name:?}"));
            }
        }
        Ok(claim)
    }

    /// Whether a table is at `location` now. The gateway serves no other prefix.
    pub async fn is_live(&self, location: &Location) -> Result<bool> {
        let root = self.manifest().snapshot().await?;
        let claim = Claim::new(self.stored_text(location), location);
        if claim.spellings.iter().any(|text| root.table_at(text).is_some()) {
            return Ok(true);
        }
        let relative = location.relative_to(self.storage.root()).unwrap_or_default();
        if let Some(name) = v1_name(relative) {
            return Ok(self.folder_table(&root, name).await?.is_some());
        }
        let Some((folder, partition)) = relative.split_once('/') else {
            return Ok(false);
        };
        let inner = self.mounts.at(folder)?.manifest.snapshot().await?;
        Ok(is_mounted(&root, folder, &inner) && inner.table_at(partition).is_some())
    }
}

/// A location, in each of the ways that a manifest may spell it.
#[derive(Debug, Clone)]
pub struct Claim {
    pub stored: String,
    spellings: Vec<String>,
}

impl Claim {
    pub fn new(stored: String, location: &Location) -> Self {
        let local = location.local_dir().map(|dir| dir.to_string_lossy().into_owned());
        let spellings = [stored.clone(), location.uri()].into_iter().chain(local).collect();
        Self { stored, spellings }
    }

    /// A table of the manifest that is at, above or below this location.
    pub fn overlap<'a>(&self, manifest: &'a Snapshot) -> Option<&'a Entry> {
        self.spellings.iter().find_map(|text| {
            let above = text.match_indices('/').filter_map(|(end, _)| text.get(..end));
            let mut at_or_above = above.chain([text.as_str()]).filter(|prefix| !prefix.is_empty());
            at_or_above
                .find_map(|prefix| manifest.table_at(prefix))
                .or_else(|| manifest.table_below(text))
        })
    }

    pub fn check(&self, manifest: &Snapshot) -> Result<()> {
        self.overlap(manifest).map_or(Ok(()), |other| {
            Err(Error::invalid(format!(
                "location {:?} overlaps the table {:?}; choose another",
                self.stored,
                other.id()
            )))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folder_names_keep_nothing_that_a_path_or_policy_reads() {
        let folder = fresh_folder("a$../*?'\" é");
        assert_eq!(folder.split_at(8).1, "_a$..______".to_owned() + "_");
        assert_eq!(fresh_folder(&"é".repeat(500)).len(), LONGEST_FOLDER);
        assert_eq!(v1_name(&fresh_folder("a$t.lance")), None);
    }
}
