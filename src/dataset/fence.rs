//! The fence: what a dataset's collector may delete, recorded in the config of its versions.
//!
//! The collector commits the fence before it deletes anything. Every later commit follows that
//! version and so sees the fence, which settles each race between a commit and a deletion.

use std::collections::HashMap;

use lance_table::format::Manifest;

use crate::format::{COLLECTED_BEFORE_KEY, ORPHANS_BEFORE_KEY};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Fence {
    /// Older versions are gone, unless a tag or a branch holds them.
    pub collected_before: u64,
    /// A file that was written before this time, in milliseconds, and that no version named when
    /// the fence was committed, is gone.
    pub orphans_before: i64,
}

impl Fence {
    pub fn of(manifest: &Manifest) -> Self {
        let config = &manifest.config;
        let version = config.get(COLLECTED_BEFORE_KEY).and_then(|text| text.parse().ok());
        let time = config.get(ORPHANS_BEFORE_KEY).and_then(|text| text.parse().ok());
        Self {
            // A direct writer can put any number here, and the head itself is never collected.
            collected_before: version.unwrap_or(0).min(manifest.version),
            orphans_before: time.unwrap_or(0),
        }
    }

    /// The fence that covers both. A fence never moves back.
    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self {
            collected_before: self.collected_before.max(other.collected_before),
            orphans_before: self.orphans_before.max(other.orphans_before),
        }
    }

    pub fn to_config(self) -> HashMap<String, String> {
        if self == Self::default() {
            return HashMap::new();
        }
        HashMap::from([
            (COLLECTED_BEFORE_KEY.into(), self.collected_before.to_string()),
            (ORPHANS_BEFORE_KEY.into(), self.orphans_before.to_string()),
        ])
    }
}
