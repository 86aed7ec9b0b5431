//! What vended credentials allow, and the checks that decide whether they still apply.

use async_trait::async_trait;

use crate::error::Result;
use crate::storage::Location;

/// What credentials allow. Writing includes reading.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Debug)]
pub enum Access {
    Read,
    Write,
}

/// Whether a key and a table still exist. The gateway asks on every request, so that a revocation
/// or a drop takes effect at once.
#[async_trait]
pub trait LivenessCheck: Send + Sync {
    async fn key_is_valid(&self, key_id: &str) -> Result<bool>;
    async fn table_is_live(&self, location: &Location) -> Result<bool>;
}
