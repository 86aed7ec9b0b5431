//! Purging: getting removed rows out of the files, and not merely marked as deleted.
//!
//! A commit rewrites the small fragments itself. A large one would make its cost grow with the
//! catalog, so the version only names it, and a later merge rewrites it for many removals at once.

use std::collections::BTreeSet;

use lance_table::format::Manifest as LanceManifest;

use super::entry::Entry;
use super::fragment::Fragment;
use crate::format::UNPURGED_KEY;

const MAX_INLINE_ROWS: u64 = 4096;
/// How many retention windows pass between two rewrites. Each makes other replicas load the result.
pub(super) const WINDOWS_PER_PURGE: u32 = 10;

/// The fragments that hold purged rows, by the names of their first files.
#[derive(Default)]
pub(super) struct Unpurged(BTreeSet<String>);

fn name(fragment: &Fragment) -> &str {
    fragment.stored.files.first().map_or("", |file| &file.path)
}

impl Unpurged {
    pub fn of(version: &LanceManifest) -> Self {
        let names = version.config.get(UNPURGED_KEY).and_then(|it| serde_json::from_str(it).ok());
        Self(names.unwrap_or_default())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, fragment: &Fragment) -> bool {
        self.0.contains(name(fragment))
    }

    pub fn insert(&mut self, fragment: &Fragment) {
        self.0.insert(name(fragment).into());
    }

    /// Takes one of `fragments` out of the set.
    pub fn pop<'a>(&mut self, fragments: &'a [Fragment]) -> Option<&'a Fragment> {
        fragments.iter().find(|fragment| self.0.remove(name(fragment)))
    }

    /// Notes the large fragments that have deleted rows, and moves the others' live rows to `rows`.
    pub fn purge(&mut self, fragments: &mut Vec<Fragment>, rows: &mut Vec<Entry>) {
        let is_small =
            |it: &mut Fragment| !it.deleted.is_empty() && it.live_rows() <= MAX_INLINE_ROWS;
        for fragment in fragments.extract_if(.., is_small) {
            rows.extend(fragment.live().cloned());
        }
        fragments.iter().filter(|it| !it.deleted.is_empty()).for_each(|it| self.insert(it));
    }

    /// Writes those that are still among `fragments` into their version.
    pub fn record(&self, fragments: &[Fragment], version: &mut LanceManifest) {
        let left = fragments.iter().filter(|it| self.contains(it) && !it.deleted.is_empty());
        let names: Vec<_> = left.map(name).collect();
        version.config.remove(UNPURGED_KEY);
        if !names.is_empty() {
            version.config.insert(UNPURGED_KEY.into(), serde_json::json!(names).to_string());
        }
    }
}
