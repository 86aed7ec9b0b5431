//! Files that a crash left half written on a local disk. The store's listings leave them out.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use chrono::{DateTime, Utc};

use super::listing::is_unfinished;
use super::location::Location;
use crate::error::{Error, Result};

impl Location {
    /// Deletes the unfinished files below that were last written before this time, in milliseconds.
    /// Nothing can name one, so a writer that is still at it merely fails.
    pub async fn delete_unfinished(&self, before_millis: i64) -> Result<()> {
        let Some(dir) = self.local_dir().filter(|_| before_millis > 0) else {
            return Ok(());
        };
        let deleted =
            tokio::task::spawn_blocking(move || delete_below(&dir, before_millis)).await?;
        deleted.map_err(|cause| Error::Unavailable(format!("sweeping {self}: {cause}")))
    }
}

fn delete_below(dir: &Path, before_millis: i64) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let visit = || {
            if entry.file_type()?.is_dir() {
                return delete_below(&entry.path(), before_millis);
            }
            if entry.file_name().to_str().is_some_and(is_unfinished) {
                let written: DateTime<Utc> = entry.metadata()?.modified()?.into();
                if written.timestamp_millis() < before_millis {
                    fs::remove_file(entry.path())?;
                }
            }
            Ok(())
        };
        match visit() {
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
    }
    Ok(())
}
