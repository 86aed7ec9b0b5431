//! Maps each storage area to its vending mechanism, and to the bucket and keys that clients see.
//!
//! The gateway presents an area outside S3 under an alias bucket. The alias depends on the area
//! alone, so it is the same on every replica and reveals nothing of the server's directories.

use std::time::Duration;

use object_store::path::Path;
use sha2::{Digest, Sha256};

use super::azure::Azure;
use super::gcs::Gcs;
use super::issuer::CachingIssuer;
use super::options::{Mode, VendingOptions};
use super::sts::Sts;
use crate::error::{Error, Result};
use crate::storage::{Backend, Location, Storage, escape_path};

const ROOT_BUCKET: &str = "pennon";

/// A location as clients see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub uri: String,
    /// The path from the top of the bucket that `uri` names.
    pub path: Path,
}

impl Address {
    pub(super) fn real(location: &Location) -> Self {
        Self { uri: location.uri(), path: location.path().clone() }
    }
}

pub(super) enum Mechanism {
    Cloud(CachingIssuer),
    Gateway,
}

pub(super) struct Mapping {
    pub area: Location,
    pub bucket: String,
    pub mechanism: Mechanism,
}

impl Mapping {
    pub fn is_gateway(&self) -> bool {
        matches!(self.mechanism, Mechanism::Gateway)
    }

    fn is_alias(&self) -> bool {
        self.is_gateway() && !matches!(self.area.backend(), Backend::S3 { .. })
    }

    /// The object key under which clients see a location of this area.
    pub fn key_of<'a>(&self, location: &'a Location) -> &'a str {
        let within = location.relative_to(&self.area).filter(|_| self.is_alias());
        within.unwrap_or(location.path().as_ref())
    }

    pub fn address(&self, location: &Location) -> Address {
        let key = self.key_of(location);
        match Path::parse(key) {
            Ok(path) if self.is_alias() => {
                Address { uri: format!("s3://{}/{}", self.bucket, escape_path(&path)), path }
            }
            _ => Address::real(location),
        }
    }

    fn locate(&self, key: &str) -> Option<Location> {
        let within = strip_folder(self.key_of(&self.area), key);
        match within {
            _ if key == self.key_of(&self.area) => Some(self.area.clone()),
            Some(relative) => self.area.join(relative).ok(),
            None => None,
        }
    }
}

/// What follows the folder `prefix` in `key`. The empty prefix is the top of the bucket.
pub(super) fn strip_folder<'a>(prefix: &str, key: &'a str) -> Option<&'a str> {
    if prefix.is_empty() {
        return Some(key);
    }
    key.strip_prefix(prefix)?.strip_prefix('/')
}

/// One mapping for each area, or none when vending is off.
pub(super) struct Mappings(Vec<Mapping>);

impl Mappings {
    pub fn new(options: &VendingOptions, storage: &Storage, no_auth: bool) -> Result<Self> {
        if options.is_off(no_auth) {
            return Ok(Self(Vec::new()));
        }
        if !(Duration::from_secs(1)..=Duration::from_hours(7 * 24))
            .contains(&options.credential_ttl)
        {
            return Err(Error::invalid("--credential-ttl must be from 1s to 7d"));
        }
        let mapping = |area: &Location| {
            Ok(Mapping {
                area: area.clone(),
                bucket: bucket_of(area, storage),
                mechanism: mechanism_for(area, options)?,
            })
        };
        let mappings = Self(storage.areas().map(mapping).collect::<Result<_>>()?);
        if wants_sts(options) && mappings.iter().all(Mapping::is_gateway) {
            return Err(Error::invalid(
                "--sts-endpoint and --sts-role-arn need an s3:// root, and --vending sts or auto; \
                 leave them out to use the gateway",
            ));
        }
        let is_taken = |name| mappings.iter().any(|it| it.is_alias() && it.bucket == name);
        if let Some(real) = mappings
            .iter()
            .find(|it| matches!(it.area.backend(), Backend::S3 { .. }) && is_taken(&*it.bucket))
        {
            return Err(Error::invalid(format!(
                "the gateway serves the root as the bucket {:?}, so --allow-location cannot name \
                 a real bucket of that name; use another bucket, or --vending none",
                real.bucket
            )));
        }
        Ok(mappings)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapping> {
        self.0.iter()
    }

    pub fn of(&self, location: &Location) -> Option<&Mapping> {
        self.iter().find(|mapping| mapping.area.contains(location))
    }

    pub fn address(&self, location: &Location) -> Address {
        match self.of(location) {
            Some(mapping) => mapping.address(location),
            None => Address::real(location),
        }
    }

    /// The location that the gateway serves under a bucket and key.
    pub fn locate(&self, bucket: &str, key: &str) -> Option<Location> {
        self.iter()
            .filter(|mapping| mapping.is_gateway() && mapping.bucket == bucket)
            .find_map(|mapping| mapping.locate(key))
    }

    pub fn locate_uri(&self, uri: &str) -> Option<Location> {
        let rest = uri.strip_prefix("s3://").filter(|it| !it.contains(['?', '#']))?;
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        self.locate(bucket, Path::from_url_path(path).ok()?.as_ref())
    }
}

fn bucket_of(area: &Location, storage: &Storage) -> String {
    match area.backend() {
        Backend::S3 { bucket, .. } => bucket.clone(),
        _ if area == storage.root() => ROOT_BUCKET.into(),
        _ => format!("{ROOT_BUCKET}-{:.16}", hex::encode(Sha256::digest(area.uri()))),
    }
}

fn wants_sts(options: &VendingOptions) -> bool {
    options.vending == Mode::Sts || options.sts_endpoint.is_some() || options.sts_role_arn.is_some()
}

fn mechanism_for(area: &Location, options: &VendingOptions) -> Result<Mechanism> {
    match (options.vending, area.backend()) {
        (Mode::Sts | Mode::Auto, Backend::S3 { bucket, settings }) if wants_sts(options) => {
            Ok(Mechanism::Cloud(CachingIssuer::new(Sts::new(bucket, settings, options)?)))
        }
        (mode, Backend::Gcs(settings))
            if mode == Mode::Gcs || (mode == Mode::Auto && settings.is_configured) =>
        {
            Ok(Mechanism::Cloud(CachingIssuer::new(Gcs::new(settings, options)?)))
        }
        (mode, Backend::Azure(settings))
            if mode == Mode::Azure || (mode == Mode::Auto && settings.is_configured) =>
        {
            Ok(Mechanism::Cloud(CachingIssuer::new(Azure::new(settings, options)?)))
        }
        (Mode::Gcs | Mode::Azure, _) => Err(Error::invalid(format!(
            "{area} is not in the cloud that --vending names; use --vending auto or gateway"
        ))),
        (Mode::Sts, _) => Err(Error::invalid(format!(
            "--vending sts works only on s3:// locations, and {area} is not one; use --vending \
             auto or gateway"
        ))),
        _ => Ok(Mechanism::Gateway),
    }
}
