//! The properties of tables and namespaces. Keys that start with `pennon.` belong to the server.

use std::collections::HashMap;

use crate::error::{Error, Result};
use crate::format::RESERVED_PREFIX;
use crate::manifest::Entry;

/// Every replica keeps every row's properties in memory.
const MAX_PROPERTIES_BYTES: usize = 64 << 10;

/// The property by which a plain table asks for upkeep, or declines it.
const MAINTAIN_KEY: &str = "pennon_maintain";

pub type Properties = HashMap<String, String>;

/// Refuses properties that are too large or have a reserved key.
pub fn check_properties(properties: &Properties) -> Result<()> {
    if properties.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
        > MAX_PROPERTIES_BYTES
    {
        return Err(Error::invalid(
            "properties may take up to 64 KiB; keep larger values in the table",
        ));
    }
    if let Some(text) = properties.get(MAINTAIN_KEY).filter(|text| parse_switch(text).is_none()) {
        return Err(Error::invalid(format!("{MAINTAIN_KEY} must be true or false, not {text:?}")));
    }
    match properties.keys().find(|key| key.starts_with(RESERVED_PREFIX)) {
        Some(key) => Err(Error::invalid(format!(
            "properties that start with `pennon.` are reserved; rename {key:?}"
        ))),
        None => Ok(()),
    }
}

/// The properties that callers see. The reserved ones hold such things as the grants of a view's
/// creator.
pub fn public_properties(row: &Entry) -> Properties {
    let mut properties = row.properties();
    properties.retain(|key, _| !key.starts_with(RESERVED_PREFIX));
    properties
}

pub fn asks_for_upkeep(table: &Entry) -> Option<bool> {
    parse_switch(&table.property(MAINTAIN_KEY)?)
}

fn parse_switch(text: &str) -> Option<bool> {
    text.trim().to_lowercase().parse().ok()
}
