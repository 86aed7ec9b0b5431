//! The cached listing of the V1 tables in the root.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Mutex;

#[derive(Default)]
pub struct V1Cache(pub Mutex<Option<Listing>>);

pub struct Listing {
    pub names: Arc<[String]>,
    /// A request that arrived before this instant may use the listing.
    pub valid_until: Instant,
}
