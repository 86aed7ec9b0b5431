//! The request to create an API key, and its validation.
//!
//! A new key never allows more than the caller's own admin grants do.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::grant::{Grant, MAX_GRANTS};
use super::scope::{Proof, Scope};
use crate::error::{Error, Result};
use crate::limits::Limits;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub name: String,
    pub grants: Vec<Grant>,
    /// Without it the key lasts as long as the caller's own.
    #[schema(minimum = 1)]
    pub ttl_seconds: Option<u32>,
}

impl NewKey {
    pub fn check(&self, caller: &Scope, limits: &Limits) -> Result<()> {
        self.require_within(caller)?;
        if !(1..=MAX_GRANTS).contains(&self.grants.len()) {
            return Err(Error::invalid(format!("a key takes 1 to {MAX_GRANTS} grants")));
        }
        if self.grants.iter().any(|grant| grant.selector.0.len() > limits.max_id_segments) {
            return Err(Error::invalid(
                "a grant's selector has more keys than a namespace can have levels",
            ));
        }
        if self.ttl_seconds == Some(0) {
            return Err(Error::invalid("ttl_seconds must be at least 1, or left out"));
        }
        let names = self
            .grants
            .iter()
            .flat_map(|grant| grant.namespace.iter().chain(grant.selector.0.keys()));
        names.chain([&self.name]).try_for_each(|name| limits.check_name(name))
    }

    pub(super) fn require_within(&self, caller: &Scope) -> Result<()> {
        if caller.proof() == Proof::Token {
            // Such a key would outlast the revocation of the token's own.
            return Err(Error::Denied(
                "a token cannot make keys; make a token with it instead".into(),
            ));
        }
        let within = caller.is_admin_anywhere() && caller.administers(&self.grants);
        within.then_some(()).ok_or_else(cannot_manage_key)
    }
}

pub(super) fn cannot_manage_key() -> Error {
    Error::Denied(
        "managing a key takes an admin grant that includes each of its grants; \
         GET /v1/auth/whoami shows yours"
            .into(),
    )
}
