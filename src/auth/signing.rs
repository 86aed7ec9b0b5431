//! The key that signs tokens and gateway credentials.
//!
//! It is never stored in a bucket, where anyone who can read the root could sign with it.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::error::{Error, Result};
use crate::format::SIGNING_KEY_FILE;
use crate::secret::Secret;
use crate::storage::Storage;

/// Returns the first that exists of: the configured key, one derived from the administrator's key,
/// and one stored in a local root. Otherwise the key is random, and only this process accepts what
/// it signs.
pub async fn signing_key(
    given: Option<&Secret>,
    admin_key: Option<&Secret>,
    storage: &Storage,
    read_only: bool,
) -> Result<Secret> {
    if let Some(key) = given {
        return Ok(key.clone());
    }
    if let Some(admin) = admin_key {
        let mac =
            Hmac::<Sha256>::new_from_slice(admin.expose().as_bytes()).map_err(Error::internal)?;
        let derived = mac.chain_update("pennon signing key").finalize();
        return Ok(hex::encode(derived.into_bytes()).into());
    }
    let kept = match storage.state(SIGNING_KEY_FILE).local_dir() {
        Some(file) => tokio::task::spawn_blocking(move || read_or_create(&file, read_only)).await?,
        None => Err(io::Error::other("the root is a bucket")),
    };
    Ok(kept.unwrap_or_else(|cause| {
        tracing::warn!(%cause, "no signing key is kept, so tokens and gateway credentials end with this process; set PENNON_SIGNING_KEY");
        Secret::random()
    }))
}

fn read_or_create(file: &Path, read_only: bool) -> io::Result<Secret> {
    if !read_only && !file.try_exists()? {
        file.parent().map(fs::create_dir_all).transpose()?;
        // A hard link is atomic and never replaces a file, so replicas that start together all read
        // the same complete key.
        let temporary = file.with_extension(uuid::Uuid::new_v4().simple().to_string());
        let mut out =
            fs::File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
        let linked = out
            .write_all(Secret::random().expose().as_bytes())
            .and_then(|()| out.sync_all())
            .and_then(|()| fs::hard_link(&temporary, file));
        fs::remove_file(temporary)?;
        match linked {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    let key = fs::read_to_string(file)?;
    if key.trim().len() < Secret::MIN_LENGTH {
        return Err(io::Error::other(format!("{} is damaged", file.display())));
    }
    Ok(key.into())
}
