//! [`Revision`]: a version of a branch, or a tag. Also checks the names of branches and tags.

use lance::dataset::refs;
use object_store::path::PathPart;

use super::lance_compat::{can_list_tag, collides_with_branch_files, has_dot_segment};
use crate::error::{Error, Result};

/// Which state of a table to read. The default is the latest version of the main branch.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Revision {
    pub branch: Option<String>,
    pub version: Option<u64>,
    pub tag: Option<String>,
}

impl Revision {
    pub fn new(branch: Option<&str>, version: Option<i64>, tag: Option<&str>) -> Result<Self> {
        if tag.is_some() && (branch.is_some() || version.is_some()) {
            return Err(Error::invalid("give either tag, or version and branch"));
        }
        let branch = branch.filter(|name| *name != "main");
        branch.map(|name| RefKind::Branch.check(name)).transpose()?;
        tag.map(|name| RefKind::Tag.check(name)).transpose()?;
        let version = version.map(u64::try_from).transpose();
        Ok(Self {
            branch: branch.map(str::to_owned),
            version: version.map_err(|_| Error::invalid("version must not be negative"))?,
            tag: tag.map(str::to_owned),
        })
    }

    pub fn on_branch(branch: Option<&str>) -> Result<Self> {
        Self::new(branch, None, None)
    }

    pub fn at(version: u64) -> Self {
        Self { version: Some(version), ..Self::default() }
    }

    pub fn is_latest(&self) -> bool {
        *self == Self::default()
    }

    pub fn not_found(&self) -> Error {
        match self {
            Self { tag: Some(tag), .. } => RefKind::Tag.not_found(tag),
            Self { version: Some(version), .. } => {
                Error::VersionNotFound(format!("the table has no version {version}"))
            }
            Self { branch: Some(branch), .. } => RefKind::Branch.not_found(branch),
            _ => Error::VersionNotFound("the table is declared and has no version yet".into()),
        }
    }
}

/// A name becomes a file name, whose 255 bytes must also fit an extension and a temporary suffix.
const MAX_NAME_BYTES: usize = 240;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefKind {
    Tag,
    Branch,
}

impl RefKind {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Tag => "tag",
            Self::Branch => "branch",
        }
    }

    fn refuse(self, name: &str, fault: &str) -> Error {
        Error::invalid(format!("{name:?} cannot name a {}: {fault}", self.noun()))
    }

    /// Refuses a name that no tag or branch can have.
    pub fn check(self, name: &str) -> Result<()> {
        if PathPart::from(name).as_ref().len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "the name of a {} takes up to {MAX_NAME_BYTES} bytes, with `/` and all that is not ASCII percent-encoded",
                self.noun()
            )));
        }
        let checked = match self {
            Self::Tag => refs::check_valid_tag(name),
            Self::Branch => refs::check_valid_branch(name),
        };
        match checked {
            Err(lance::Error::InvalidRef { message }) => Err(self.refuse(name, &message)),
            _ if has_dot_segment(name) => Err(self.refuse(name, "`.` is not a folder of its own")),
            other => Ok(other?),
        }
    }

    /// Checks the name of a new tag or branch, which must also be one that Lance handles correctly.
    pub fn check_new(self, name: &str) -> Result<()> {
        self.check(name)?;
        match self {
            Self::Tag if !can_list_tag(name) => {
                Err(self.refuse(name, "Lance lists only tags that are ASCII"))
            }
            Self::Branch if collides_with_branch_files(name) => Err(self.refuse(
                name,
                "`data` or a leading `_` after a `/` would put it among the files of another",
            )),
            _ => Ok(()),
        }
    }

    pub fn not_found(self, name: &str) -> Error {
        let message = format!("the table has no {} {name:?}", self.noun());
        match self {
            Self::Tag => Error::TagNotFound(message),
            Self::Branch => Error::BranchNotFound(message),
        }
    }
}
