//! [`Scope`]: an authenticated caller, and the checks of what its grants allow.

use std::fmt::Display;
use std::sync::Arc;

use super::grant::{Grant, Role};
use super::key_info::KeyInfo;
use crate::error::{Error, Result};

#[derive(Debug, Clone)]
pub struct Scope(Arc<KeyInfo>, Proof);

/// The kind of credential that the caller presented.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Proof {
    Key,
    Token,
    #[serde(rename = "oidc")]
    Identity,
}

/// The refusal for anything outside a grant. It reads the same whether or not the thing exists.
pub fn denied(role: Role, id: &impl Display) -> Error {
    Error::Denied(format!(
        "this key has no {role} grant that covers {:?}; GET /v1/auth/whoami shows its grants",
        id.to_string()
    ))
}

impl Scope {
    pub(super) fn new(key: KeyInfo, proof: Proof) -> Self {
        Self(Arc::new(key), proof)
    }

    #[cfg(test)]
    pub fn administrator() -> Self {
        Self::new(KeyInfo::administrator("test".into()), Proof::Key)
    }

    pub fn proof(&self) -> Proof {
        self.1
    }

    pub fn key(&self) -> &KeyInfo {
        &self.0
    }

    /// The same caller, restricted to what both its own grants and `grants` allow.
    #[must_use]
    pub fn within(&self, grants: &[Grant]) -> Self {
        if grants == self.0.grants {
            return self.clone();
        }
        let own = self.0.grants.iter();
        let shared = own.flat_map(|own| grants.iter().filter_map(|other| own.intersection(other)));
        Self::new(KeyInfo { grants: shared.collect(), ..self.key().clone() }, self.1)
    }

    /// The grants on `path` and on the namespaces above it.
    pub fn grants_over<'a>(&'a self, path: &'a [String]) -> impl Iterator<Item = &'a Grant> {
        let grants = self.0.grants.iter();
        grants.filter(move |grant| path.starts_with(&grant.namespace))
    }

    /// The caller's role over all that a namespace holds.
    pub fn role_in(&self, namespace: &[String]) -> Option<Role> {
        let whole = self.grants_over(namespace).filter(|grant| grant.selector.0.is_empty());
        whole.map(|grant| grant.role).max()
    }

    /// The caller's role in `namespace`, which must be `role` or a higher one to act on `id`.
    pub fn require(&self, role: Role, namespace: &[String], id: &impl Display) -> Result<Role> {
        let granted = self.role_in(namespace).filter(|granted| *granted >= role);
        granted.ok_or_else(|| denied(role, id))
    }

    /// Whether a grant lies at or below `path`, so that the caller may browse its way there.
    fn has_grant_below(&self, path: &[String]) -> bool {
        self.0.grants.iter().any(|grant| grant.namespace.starts_with(path))
    }

    /// Whether the caller may know of a namespace: a grant lies on it, above it or below it.
    pub fn can_browse(&self, path: &[String]) -> bool {
        self.has_grant_below(path) || self.grants_over(path).next().is_some()
    }

    pub fn is_unrestricted(&self) -> bool {
        self.role_in(&[]) == Some(Role::Admin)
    }

    pub(super) fn is_admin_anywhere(&self) -> bool {
        self.0.grants.iter().any(|grant| grant.role == Role::Admin)
    }

    /// Whether the caller may make, see and revoke a key with these grants.
    pub fn administers(&self, grants: &[Grant]) -> bool {
        let own = || self.0.grants.iter().filter(|own| own.role == Role::Admin);
        grants.iter().all(|grant| own().any(|own| own.includes(grant)))
    }
}
