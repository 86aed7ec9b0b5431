//! Names of tags and branches that Lance accepts and then mishandles.

/// Lance percent-encodes a tag's name twice when it lists tags. So one tag whose name is not ASCII
/// makes the whole list fail.
pub fn can_list_tag(name: &str) -> bool {
    name.is_ascii()
}

/// Each segment of a branch's name becomes a folder, which `.` cannot be.
pub fn has_dot_segment(name: &str) -> bool {
    name.split('/').any(|segment| segment == ".")
}

/// The branch `a/data` would lie in the data folder of the branch `a`.
pub fn collides_with_branch_files(name: &str) -> bool {
    name.split('/').skip(1).any(is_lance_folder)
}

/// Whether Lance keeps files of a dataset in a folder of this name.
pub fn is_lance_folder(name: &str) -> bool {
    name == "data" || name.starts_with('_')
}

#[cfg(test)]
mod tests {
    use lance::dataset::refs::check_valid_branch;

    use super::super::fixtures::one_row_dataset;
    use super::*;

    #[tokio::test]
    async fn lance_cannot_list_a_tag_that_is_not_ascii() {
        let dataset = one_row_dataset().await;
        dataset.tags().create("plain", 1_u64).await.unwrap();
        assert!(dataset.tags().list().await.is_ok());

        dataset.tags().create("été", 1_u64).await.unwrap();
        assert!(dataset.tags().list().await.is_err());
    }

    #[test]
    fn lance_accepts_branches_that_have_no_folder_of_their_own() {
        for name in ["a/./b", "a/data", "a/_versions"] {
            assert!(check_valid_branch(name).is_ok(), "{name}");
            assert!(has_dot_segment(name) || collides_with_branch_files(name), "{name}");
        }
    }
}
