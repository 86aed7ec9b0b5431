//! The id of a namespace or table, as a request gives it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::limits::{Limits, within};

/// What joins the segments of an id in the manifest and, by default, in a path.
pub const DELIMITER: &str = "$";

/// A path of names, of which the last few may be selector segments. The root's is empty.
#[derive(Debug, Clone, Default)]
pub struct Id {
    segments: Vec<String>,
    /// The `selector` of the request's body, which narrows the id as further segments would.
    selector: SelectorText,
}

impl Id {
    pub fn new(segments: Vec<String>, selector: SelectorText, limits: &Limits) -> Result<Self> {
        let limit = limits.max_id_segments;
        within("segments in an id", segments.len(), limit, "--max-id-segments")?;
        if segments.iter().any(String::is_empty) {
            return Err(Error::invalid(
                "the id has an empty segment; the root namespace is the delimiter alone",
            ));
        }
        Ok(Self { segments, selector })
    }

    pub fn segments(&self) -> &[String] {
        &self.segments
    }

    pub fn selector(&self) -> &SelectorText {
        &self.selector
    }

    pub fn is_root(&self) -> bool {
        self.segments.is_empty()
    }

    pub fn parent(&self) -> &[String] {
        self.segments.split_last().map_or(&[], |(_, parent)| parent)
    }

    pub fn name(&self) -> &str {
        self.segments.last().map_or("", String::as_str)
    }

    /// The `object_id` of this id's manifest row. The id must lie outside every partitioned
    /// namespace.
    pub fn object_id(&self) -> Result<String> {
        if let Some(name) = self.segments.iter().find(|name| name.contains(DELIMITER)) {
            return Err(Error::invalid(format!(
                "the name {name:?} holds `$`, which separates the names of an id; choose another"
            )));
        }
        if !self.selector.0.is_empty() {
            return Err(Error::invalid(format!(
                "{:?} is not a partitioned namespace, so it takes no selector",
                self.to_string()
            )));
        }
        Ok(self.to_string())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.segments.join(DELIMITER))
    }
}

/// Splits an object id into its names.
pub fn segments_of(object_id: &str) -> Vec<String> {
    let names = object_id.split(DELIMITER).filter(|name| !name.is_empty());
    names.map(str::to_owned).collect()
}

/// A selector as JSON carries it: keys, and values that are not yet parsed to a column's type.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, utoipa::ToSchema)]
#[schema(as = Selector, value_type = HashMap<String, Value>)]
pub struct SelectorText(pub BTreeMap<String, Option<String>>);

impl<'de> Deserialize<'de> for SelectorText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let given = Option::<BTreeMap<String, Value>>::deserialize(deserializer)?;
        let as_text = |(key, value)| match value {
            Value::Null => Ok((key, None)),
            Value::String(text) => Ok((key, Some(text))),
            Value::Bool(_) | Value::Number(_) => Ok((key, Some(value.to_string()))),
            _ => Err(serde::de::Error::custom(format!(
                "the value of {key:?} must be a string, a number, a boolean or null"
            ))),
        };
        let pairs = given.into_iter().flatten().map(as_text);
        pairs.collect::<Result<_, _>>().map(Self)
    }
}
