//! The grant templates of `--oidc-grants`, which are filled in from the claims of a JWT.
//!
//! A claim becomes a whole name or value and is never parsed. A missing claim grants nothing.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::Value;

use super::grant::{Grant, MAX_GRANTS, Role};
use crate::error::{Error, Result};
use crate::id::{DELIMITER, SelectorText};

#[derive(Debug, Clone, Default)]
pub struct Templates(Vec<Template>);

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Template {
    namespace: Vec<String>,
    #[serde(default)]
    selector: SelectorText,
    role: Role,
    /// The template applies only if each of these claims equals, or is a list with, its value.
    #[serde(default)]
    when: BTreeMap<String, Value>,
}

impl FromStr for Templates {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let templates: Vec<Template> = serde_json::from_str(text).map_err(|cause| {
            Error::invalid(format!("it is not a JSON array of grants: {cause}"))
        })?;
        let mut texts = templates
            .iter()
            .flat_map(|it| it.namespace.iter().chain(it.selector.0.values().flatten()));
        match texts.find(|text| text.contains(['{', '}']) && placeholder(text).is_none()) {
            Some(text) => {
                Err(Error::invalid(format!("in {text:?}, a {{claim}} must be the whole text")))
            }
            None => Ok(Self(templates)),
        }
    }
}

impl Templates {
    pub(super) fn fill(&self, claims: &Value) -> Vec<Grant> {
        self.0.iter().flat_map(|template| template.fill(claims)).take(MAX_GRANTS).collect()
    }
}

impl Template {
    /// A claim that is a list gives one grant for each of its items.
    fn fill(&self, claims: &Value) -> Vec<Grant> {
        if !self.when.iter().all(|(name, wanted)| claim_items(claims, name).contains(wanted)) {
            return Vec::new();
        }
        let mut grants = vec![Grant {
            namespace: Vec::new(),
            selector: SelectorText::default(),
            role: self.role,
        }];
        for name in &self.namespace {
            let mut names = expand(claims, name);
            names.retain(|name| !name.contains(DELIMITER));
            grants =
                cross_product(&grants, &names, |grant, name| grant.namespace.push(name.clone()));
        }
        for (key, value) in &self.selector.0 {
            let values = value
                .as_ref()
                .map_or(vec![None], |it| expand(claims, it).into_iter().map(Some).collect());
            grants = cross_product(&grants, &values, |grant, value| {
                grant.selector.0.insert(key.clone(), value.clone());
            });
        }
        grants
    }
}

fn cross_product<T>(
    grants: &[Grant],
    choices: &[T],
    narrow: impl Fn(&mut Grant, &T),
) -> Vec<Grant> {
    let pairs =
        grants.iter().flat_map(|grant| choices.iter().map(move |choice| (grant.clone(), choice)));
    let narrowed = |(mut grant, choice)| {
        narrow(&mut grant, choice);
        grant
    };
    pairs.take(MAX_GRANTS).map(narrowed).collect()
}

fn placeholder(text: &str) -> Option<&str> {
    text.strip_prefix('{')?.strip_suffix('}').filter(|name| !name.contains(['{', '}']))
}

/// A claim by its name or by a dotted path, as a list.
fn claim_items<'a>(claims: &'a Value, name: &str) -> &'a [Value] {
    let nested = || name.split('.').try_fold(claims, |parent, name| parent.get(name));
    match claims.get(name).or_else(nested) {
        Some(Value::Array(items)) => items,
        Some(only) => std::slice::from_ref(only),
        None => &[],
    }
}

/// The values of a `{claim}` placeholder, or the text itself if it is not one.
fn expand(claims: &Value, template: &str) -> Vec<String> {
    let Some(name) = placeholder(template) else {
        return vec![template.into()];
    };
    let text = |item: &Value| match item {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    };
    claim_items(claims, name).iter().filter_map(text).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tenants(claims: &Value) -> Vec<Option<String>> {
        let text =
            r#"[{"namespace": ["c"], "selector": {"tenant": "{org.id}"}, "role": "reader"}]"#;
        let grants = text.parse::<Templates>().unwrap().fill(claims);
        grants.iter().map(|grant| grant.selector.0["tenant"].clone()).collect()
    }

    #[test]
    fn a_claim_is_taken_literally_and_a_list_item_by_item() {
        assert_eq!(tenants(&json!({"org": {"id": "{sub}"}, "sub": "b"})), [Some("{sub}".into())]);
        assert_eq!(tenants(&json!({"org.id": ["a", 7]})), [Some("a".into()), Some("7".into())]);
    }

    #[test]
    fn a_claim_with_no_usable_value_grants_nothing() {
        for value in [json!(null), json!(""), json!([]), json!({}), json!(true), json!([null])] {
            assert_eq!(tenants(&json!({"org": {"id": value}})), []);
        }
        assert_eq!(tenants(&json!({})), []);
    }
}
