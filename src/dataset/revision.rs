//! Naming a state of a dataset: a branch and a version, or a tag.

use lance::dataset::refs;
use object_store::path::PathPart;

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

/// A name becomes a file name, which has 255 bytes for it, its ending and a temporary suffix.
const LONGEST_NAME: usize = 240;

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
        if PathPart::from(name).as_ref().len() > LONGEST_NAME {
            return Err(Error::invalid(format!(
                "the name of a {} takes up to {LONGEST_NAME} bytes, with `/` and all that is not ASCII percent-encoded",
                self.noun()
            )));
        }
        let checked = match self {
            Self::Tag => refs::check_valid_tag(name),
            Self::Branch => refs::check_valid_branch(name),
        };
        match checked {
            Err(lance::Error::InvalidRef { message }) => Err(self.refuse(name, &message)),
            _ if name.split('/').any(|part| part == ".") => {
                Err(self.refuse(name, "`.` is not a folder of its own"))
            }
            other => Ok(other?),
        }
    }

    /// Also refuses the names that Lance would take and then trip over.
    pub fn check_new(self, name: &str) -> Result<()> {
        self.check(name)?;
        match self {
            Self::Tag if !name.is_ascii() => {
                Err(self.refuse(name, "Lance lists only tags that are ASCII"))
            }
            Self::Branch if name.split('/').skip(1).any(is_lance_folder) => Err(self.refuse(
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

/// Whether Lance keeps files of a dataset in a folder of this name.
pub fn is_lance_folder(name: &str) -> bool {
    name == "data" || name.starts_with('_')
}
