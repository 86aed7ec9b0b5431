//! Names the folders that hold tables.
//!
//! A generated name has no character that is special in a path or in an access policy.

use crate::id::Id;

/// Leaves room for Lance's own names under S3's key limit and in an STS policy.
const MAX_FOLDER_BYTES: usize = 120;

pub fn is_safe_in_path(ch: char) -> bool {
    ch.is_ascii_alphanumeric() || "_.$-".contains(ch)
}

/// A new folder name: a random prefix, then `object_id` with its unsafe characters replaced.
pub fn random_folder(object_id: &str) -> String {
    let safe = object_id.chars().map(|ch| if is_safe_in_path(ch) { ch } else { '_' });
    let mut folder = format!("{:08x}_", rand::random::<u32>());
    folder.extend(safe.take(MAX_FOLDER_BYTES - folder.len()));
    // A folder that ends in `.lance` would also be listed as a V1 table.
    if let Some(stem) = folder.strip_suffix(".lance") {
        folder = format!("{stem}_lance");
    }
    folder
}

pub const V1_SUFFIX: &str = ".lance";

/// Most file systems limit a file name to 255 bytes.
pub const MAX_V1_NAME_BYTES: usize = 255 - V1_SUFFIX.len();

/// The name of the V1 table that `folder` would hold, if it has the form `<name>.lance`.
pub fn v1_name(folder: &str) -> Option<&str> {
    folder.strip_suffix(V1_SUFFIX).filter(|name| !name.is_empty() && !name.contains(['/', '$']))
}

/// `<name>.lance`, where stock clients look for a root table. `None` if `id` is not in the root, or
/// its name is not safe in a path.
pub fn v1_folder(id: &Id) -> Option<String> {
    let name = id.name();
    let usable = id.parent().is_empty()
        && name.len() <= MAX_V1_NAME_BYTES
        && name.chars().all(is_safe_in_path);
    usable.then(|| format!("{name}{V1_SUFFIX}"))
}

/// Whether `location` has the form that [`random_folder`] generates.
pub fn is_random_folder(location: &str) -> bool {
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
        let folder = random_folder("a$../*?'\" é");
        assert_eq!(folder.split_at(8).1, "_a$..______".to_owned() + "_");
        assert_eq!(random_folder(&"é".repeat(500)).len(), MAX_FOLDER_BYTES);
        assert_eq!(v1_name(&random_folder("a$t.lance")), None);
    }
}
