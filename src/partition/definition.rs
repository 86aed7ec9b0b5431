//! Reading the properties of CreateNamespace as the definition of a partitioned namespace.

use std::collections::HashMap;

use super::layout::{ARROW_SCHEMA, Layout, SCHEMA, SPEC_PREFIX, read_schema};
use super::partition_by;
use super::spec::Spec;
use crate::error::{Error, Result};
use crate::limits::{Limits, within};

const PARTITION_BY: &str = "partition_by";
const FIRST_SPEC: &str = "partition_spec_v1";

/// Takes the definition out of `properties`, or leaves them whole if they hold no spec.
pub fn define(
    properties: &mut HashMap<String, String>,
    depth: usize,
    limits: &Limits,
) -> Result<Option<Layout>> {
    let is_spec = |key: &String| key == PARTITION_BY || key.starts_with(SPEC_PREFIX);
    let specs: Vec<(String, String)> = properties.extract_if(|key, _| is_spec(key)).collect();
    if specs.is_empty() && properties.contains_key(ARROW_SCHEMA) {
        return Err(Error::invalid(
            "arrow_schema is for a partitioned namespace; add partition_by",
        ));
    }
    if specs.is_empty() {
        return Ok(None);
    }
    refuse_unsupported(properties)?;
    if properties.contains_key(SCHEMA) && properties.contains_key(ARROW_SCHEMA) {
        return Err(Error::invalid("give either schema or arrow_schema, not both"));
    }
    let mut schema = read_schema(properties)?;
    properties.retain(|key, _| key != SCHEMA && key != ARROW_SCHEMA);
    if let Some(column) =
        schema.fields.iter().find(|column| lance_core::is_system_column(&column.name))
    {
        return Err(Error::invalid(format!(
            "Lance reserves the column name {:?}; choose another",
            column.name
        )));
    }

    let spec = match specs.as_slice() {
        [(key, text)] if key == PARTITION_BY => partition_by::parse(1, text, &schema)?,
        [(key, text)] if key == FIRST_SPEC => Spec::from_json(1, text, &schema)?,
        _ => {
            return Err(Error::invalid("give exactly one of partition_by and partition_spec_v1"));
        }
    };
    if spec.fields.is_empty() {
        return Err(Error::invalid("the spec has no fields; for one dataset, create a table"));
    }
    let (deepest, limit) = (depth + spec.fields.len(), limits.max_id_segments);
    within("segments in the id of a partition", deepest, limit, "--max-id-segments")?;
    spec.fields.iter().try_for_each(|field| limits.check_name(&field.name))?;

    // Lance numbers the fields of every new dataset afresh, so only those ids can match a
    // partition that a client creates.
    schema.try_reassign_field_ids(None)?;
    Ok(Some(Layout::new(schema, Vec::new(), spec)))
}

fn refuse_unsupported(properties: &HashMap<String, String>) -> Result<()> {
    if let Some(key) = ["template", "adopt"].into_iter().find(|key| properties.contains_key(*key)) {
        return Err(Error::Unsupported(format!(
            "the property {key} is not supported; give a schema and insert the rows"
        )));
    }
    match properties.get("commit_mode").map(String::as_str) {
        None | Some("independent") => Ok(()),
        Some("atomic") => {
            Err(Error::Unsupported("commit_mode atomic is not supported; use independent".into()))
        }
        Some(other) => {
            Err(Error::invalid(format!("{other:?} is not a commit_mode; use independent")))
        }
    }
}
