//! The public description of a caller: the id, name, grants and expiry of its key.
//!
//! Tokens and OIDC callers are described by the same type. It never holds a secret.

use chrono::{DateTime, SubsecRound, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::grant::Grant;

/// All that is known of a key but its secret.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct KeyInfo {
    pub id: String,
    pub name: String,
    pub grants: Vec<Grant>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<DateTime<Utc>>,
}

impl KeyInfo {
    pub(super) fn new(id: String, name: String, grants: Vec<Grant>) -> Self {
        Self { id, name, grants, created_at: Utc::now().trunc_subsecs(3), expires_at: None }
    }

    pub(super) fn administrator(id: String) -> Self {
        Self::new(id, "administrator".into(), vec![Grant::unrestricted()])
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|end| end <= Utc::now())
    }
}
