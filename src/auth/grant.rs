//! Grants: a role over a namespace and all below it, optionally narrowed to some partitions.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::id::SelectorText;

/// The most grants that a key or an OIDC caller can have.
pub(super) const MAX_GRANTS: usize = 256;

/// Each role includes the ones before it.
#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Reads rows and lists.
    Reader,
    /// Also changes rows, and creates tables and partitions.
    Writer,
    /// Also drops, renames, creates namespaces and makes keys.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reader => "reader",
            Self::Writer => "writer",
            Self::Admin => "admin",
        })
    }
}

// A misspelt `selector` must not be read as a grant without one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// The names of the namespace; none for the root.
    pub namespace: Vec<String>,
    /// Narrows the grant to matching rows of partitioned namespaces, and to no plain table.
    #[serde(default)]
    pub selector: SelectorText,
    pub role: Role,
}

impl Grant {
    pub(super) fn unrestricted() -> Self {
        Self { namespace: Vec::new(), selector: SelectorText::default(), role: Role::Admin }
    }

    /// What both grants allow, if anything.
    pub(super) fn intersection(&self, other: &Self) -> Option<Self> {
        let mut shared = Self {
            namespace: self.namespace.clone().max(other.namespace.clone()),
            selector: self.selector.clone(),
            role: self.role.min(other.role),
        };
        shared.selector.0.extend(other.selector.0.clone());
        (self.includes(&shared) && other.includes(&shared)).then_some(shared)
    }

    /// Whether everything that `other` allows is allowed by this grant.
    pub(super) fn includes(&self, other: &Self) -> bool {
        let kept = |(key, value)| other.selector.0.get(key) == Some(value);
        self.role >= other.role
            && other.namespace.starts_with(&self.namespace)
            && self.selector.0.iter().all(kept)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn grant(namespace: &[&str], selector: &Value, role: &str) -> Grant {
        from_value(json!({"namespace": namespace, "selector": selector, "role": role})).unwrap()
    }

    #[test]
    fn a_grant_includes_only_narrower_ones() {
        let acme = json!({"tenant": "acme"});
        let own = grant(&["a"], &acme, "writer");
        assert!(own.includes(&own));
        assert!(own.includes(&grant(&["a", "b"], &json!({"tenant": "acme", "n": 1}), "reader")));
        for wider in [
            grant(&["a"], &acme, "admin"),
            grant(&[], &acme, "reader"),
            grant(&["ab"], &acme, "reader"),
            grant(&["a"], &json!({}), "reader"),
            grant(&["a"], &json!({"tenant": null}), "reader"),
        ] {
            assert!(!own.includes(&wider), "{wider:?}");
        }
    }

    #[test]
    fn two_grants_share_only_what_both_allow() {
        let own = grant(&["a"], &json!({"tenant": "acme"}), "admin");
        let both = grant(&["a", "b"], &json!({"tenant": "acme", "n": 1}), "reader");
        let other = grant(&["a", "b"], &json!({"n": 1}), "reader");
        assert_eq!(own.intersection(&other), Some(both.clone()));
        assert_eq!(other.intersection(&own), Some(both));
        for apart in [
            grant(&["b"], &json!({}), "admin"),
            grant(&["a"], &json!({"tenant": "globex"}), "admin"),
        ] {
            assert_eq!(own.intersection(&apart), None);
        }
    }

    #[test]
    fn a_misspelt_selector_is_refused() {
        let given = json!({"namespace": [], "selectors": {"tenant": "acme"}, "role": "reader"});
        assert!(from_value::<Grant>(given).is_err());
    }
}
