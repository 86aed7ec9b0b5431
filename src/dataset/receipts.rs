//! Receipts: what makes a write with an idempotency key happen once in each dataset.
//!
//! The commit that changes the rows also puts a receipt in the dataset's config, and no commit is
//! made on a head that has a receipt for its key. A receipt holds only hashes and numbers.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use lance::Dataset;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::mutation::request::RowCounts;
use crate::error::{Conflict, Error, Result};
use crate::format::RECEIPTS_KEY;

/// Every version carries its dataset's receipts, at about 40 bytes each.
const MAX_RECEIPTS: usize = 1000;
const KEY_HASH_BYTES: usize = 12;
const FINGERPRINT_BYTES: usize = 6;

/// The identity of a write that may be sent more than once, and a digest of its request.
#[derive(Debug, Clone)]
pub struct IdempotencyKey {
    hash: String,
    /// Shared with the upload, so it is complete only once all the rows have been read.
    request: Arc<Mutex<Sha256>>,
}

/// What one write did to one dataset.
#[derive(Debug, Clone)]
pub struct Receipt {
    key_hash: String,
    fingerprint: String,
    /// The version that the write made.
    pub version: u64,
    pub counts: RowCounts,
    /// How many datasets the whole write changes.
    pub datasets: u64,
}

impl IdempotencyKey {
    /// Two writes have the same key if they have the same `identity`.
    pub fn new(identity: &[u8]) -> Self {
        // The identity is not stored, so it salts the fingerprint against guesses at the rows.
        let digest = Sha256::new().chain_update(identity);
        Self { hash: short_hash(digest.clone(), KEY_HASH_BYTES), request: Arc::new(digest.into()) }
    }

    /// Adds the next bytes of the request to its fingerprint.
    pub fn digest(&self, bytes: &[u8]) {
        self.request.lock().update(bytes);
    }

    /// A random-looking id that is the same whenever this request is sent with this key.
    pub fn derived_id(&self, index: usize) -> Uuid {
        let digest = self.request.lock().clone().chain_update((index as u64).to_le_bytes());
        let bytes = digest.finalize().first_chunk().copied().unwrap_or_default();
        uuid::Builder::from_random_bytes(bytes).into_uuid()
    }

    /// The receipt for a commit that is still to be made.
    pub fn receipt(&self, counts: RowCounts, datasets: u64) -> Receipt {
        let fingerprint = short_hash(self.request.lock().clone(), FINGERPRINT_BYTES);
        Receipt { key_hash: self.hash.clone(), fingerprint, version: 0, counts, datasets }
    }

    /// Whether any request has been committed under this key.
    pub fn is_used_in(&self, dataset: &Dataset) -> bool {
        find(stored(dataset), &self.hash).is_some()
    }

    /// The receipt of this very request. Fails if the key was used for another.
    pub fn receipt_in(&self, dataset: &Dataset) -> Result<Option<Receipt>> {
        self.receipt(RowCounts::default(), 0).earlier_in(stored(dataset))
    }
}

impl Receipt {
    pub(super) fn has_key_of(&self, other: &Self) -> bool {
        self.key_hash == other.key_hash
    }

    /// Fails with [`Conflict::Repeated`] if this write has been committed already.
    pub(super) fn require_new(&self, head: &Dataset) -> Result<()> {
        match self.earlier_in(stored(head))? {
            Some(Self { version, .. }) => Err(Error::Conflict(Conflict::Repeated { version })),
            None => Ok(()),
        }
    }

    fn earlier_in(&self, stored: &str) -> Result<Option<Self>> {
        match find(stored, &self.key_hash) {
            Some(earlier) if earlier.fingerprint != self.fingerprint => Err(Error::invalid(
                "this Idempotency-Key was used for a different request; give each write its own \
                 key, and repeat a write unchanged",
            )),
            earlier => Ok(earlier),
        }
    }

    fn encode(&self, version: u64) -> String {
        let Self { key_hash, fingerprint, datasets, .. } = self;
        let RowCounts { inserted, updated, deleted } = self.counts;
        format!("{key_hash},{fingerprint},{version},{inserted},{updated},{deleted},{datasets}")
    }

    fn decode(text: &str) -> Option<Self> {
        let mut fields = text.split(',');
        let key_hash = fields.next()?.to_owned();
        let fingerprint = fields.next()?.to_owned();
        let mut number = || fields.next()?.parse::<u64>().ok();
        let version = number()?;
        let counts = RowCounts { inserted: number()?, updated: number()?, deleted: number()? };
        Some(Self { key_hash, fingerprint, version, counts, datasets: number()? })
    }
}

/// The config entry that adds `new` receipts, if there are any, to the version after `head`.
pub(super) fn receipts_entry<'a>(
    head: Option<&Dataset>,
    new: impl IntoIterator<Item = &'a Receipt>,
) -> Option<(String, String)> {
    let version = head.map_or(1, |head| head.version_id() + 1);
    let new: Vec<_> = new.into_iter().map(|receipt| receipt.encode(version)).collect();
    (!new.is_empty()).then(|| (RECEIPTS_KEY.into(), prepend(&new, head.map_or("", stored))))
}

/// A dataset's receipts: newest first, with a space between them.
fn stored(dataset: &Dataset) -> &str {
    dataset.config().get(RECEIPTS_KEY).map_or("", String::as_str)
}

fn prepend(new: &[String], stored: &str) -> String {
    let all = new.iter().map(String::as_str).chain(stored.split_ascii_whitespace());
    all.take(MAX_RECEIPTS).collect::<Vec<_>>().join(" ")
}

/// A direct writer can put anything in the config, so text that is no receipt is passed over.
fn find(stored: &str, key_hash: &str) -> Option<Receipt> {
    stored.split(' ').filter(|text| text.starts_with(key_hash)).find_map(Receipt::decode)
}

fn short_hash(digest: Sha256, bytes: usize) -> String {
    URL_SAFE_NO_PAD.encode(digest.finalize().into_iter().take(bytes).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receipt(key: &str, request: &str) -> Receipt {
        let key = IdempotencyKey::new(key.as_bytes());
        key.digest(request.as_bytes());
        key.receipt(RowCounts { inserted: 1, updated: 2, deleted: 3 }, 4)
    }

    #[test]
    fn a_receipt_is_found_by_its_key_and_request() {
        let stored = prepend(&[receipt("a", "rows").encode(7)], "not,a receipt");
        let found = receipt("a", "rows").earlier_in(&stored).unwrap().unwrap();
        assert_eq!((found.version, found.counts.deleted, found.datasets), (7, 3, 4));
        assert!(receipt("b", "rows").earlier_in(&stored).unwrap().is_none());
        let reused = receipt("a", "other rows").earlier_in(&stored);
        assert!(matches!(reused, Err(Error::InvalidInput(_))));
    }

    #[test]
    fn only_the_newest_receipts_are_kept() {
        let numbered = |number: usize| receipt(&number.to_string(), "rows");
        let stored = (0..=MAX_RECEIPTS)
            .fold(String::new(), |stored, number| prepend(&[numbered(number).encode(1)], &stored));
        assert!(numbered(0).earlier_in(&stored).unwrap().is_none());
        assert!(numbered(1).earlier_in(&stored).unwrap().is_some());
        assert!(stored.len() < 40 * MAX_RECEIPTS);
    }
}
