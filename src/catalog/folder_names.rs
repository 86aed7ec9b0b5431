//! The names of the folders that hold tables.
//!
//! No character of a user's text that has a meaning in a path or a policy reaches a folder name.

use crate::id::Id;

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

pub const SUFFIX: &str = ".lance";

/// A file name takes 255 bytes on most file systems.
pub const LONGEST_NAME: usize = 255 - SUFFIX.len();

pub fn v1_name(folder: &str) -> Option<&str> {
    folder.strip_suffix(SUFFIX).filter(|name| !name.is_empty() && !name.contains(['/', '$']))
}

/// The folder by which a stock client would look for this table, if it is safe to use.
pub fn v1_folder(id: &Id) -> Option<String> {
    let name = id.name();
    let usable =
        id.parent().is_empty() && name.len() <= LONGEST_NAME && name.chars().all(is_safe_in_path);
    usable.then(|| format!("{name}{SUFFIX}"))
}

pub fn is_drawn_at_random(location: &str) -> bool {
    let prefix = location.split_once('_').map_or("", |(prefix, _)| prefix);
    prefix.len() == 8
        && prefix.chars().all(|ch| ch.is_ascii_hexdigit())
        && v1_name(location).is_none()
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
