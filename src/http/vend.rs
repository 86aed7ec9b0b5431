//! Handing a dataset to a client: its address as the client sees it, and credentials for it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use axum::http::uri::Authority;

use super::audit::Outcome;
use super::extract::Caller;
use crate::auth::Role;
use crate::catalog::TableHandle;
use crate::error::Result;
use crate::metrics::METRICS;
use crate::storage::Location;
use crate::vending::{Access, Holder};

impl Caller {
    pub fn uri_of(&self, location: &Location) -> String {
        self.app.vendor.address(location).uri
    }

    /// Reads back a location that a reply gave, which may be one of the gateway's.
    pub fn real_location<'a>(&self, given: &'a str) -> Cow<'a, str> {
        self.app.vendor.locate(given).map_or(given.into(), |location| location.uri().into())
    }

    /// The `storage_options` for a dataset: none if it is wider than the caller's grant.
    pub async fn credentials(
        &self,
        handle: &TableHandle,
        wanted: bool,
    ) -> Result<Option<HashMap<String, String>>> {
        let Some(role) = handle.role().filter(|_| wanted) else {
            return Ok(None);
        };
        let access =
            if role == Role::Reader || self.app.read_only { Access::Read } else { Access::Write };
        let key = self.scope.key();
        let holder = Holder {
            key_id: &key.id,
            expires_at: key.expires_at.map(Into::into),
            server_url: &self.server_url(),
        };
        let options = self.app.vendor.vend(handle.location(), access, &holder).await?;
        if options.is_some() {
            let access = if access == Access::Read { "read" } else { "write" };
            METRICS.vends.get_or_create(&[("access", access)]).inc();
            let folder = Some(handle.location().path().as_ref());
            self.trail.note(|facts| {
                self.app.audit.record("vend", facts, folder, Outcome::Access(access));
            });
        }
        Ok(options.map(Arc::unwrap_or_clone))
    }

    /// The `Host` header affects only the reply to the client that sent it.
    fn server_url(&self) -> Cow<'_, str> {
        if let Some(url) = &self.app.public_url {
            return url.into();
        }
        let host = self.host.as_ref().and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let (scheme, _) = self.app.local_url.split_once("://").unwrap_or_default();
        host.map_or(self.app.local_url.as_str().into(), |host| format!("{scheme}://{host}").into())
    }
}
