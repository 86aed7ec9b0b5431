//! The schema and specs of a partitioned namespace, as its manifest's metadata records them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use lance_core::datatypes::Schema;

use super::spec::{Field, Key, Spec};
use crate::error::{Error, Result};
use crate::manifest::{Edit, Entry};
use crate::table::schema;

pub(super) const SCHEMA: &str = "schema";
/// The schema again, with the details that the spec's JSON form drops, such as time zones.
pub(super) const ARROW_SCHEMA: &str = "arrow_schema";
pub(super) const SPEC_PREFIX: &str = "partition_spec_v";

#[derive(Debug)]
pub struct Layout {
    pub schema: Schema,
    pub arrow_schema: SchemaRef,
    older: Vec<Spec>,
    /// The spec that new rows follow.
    pub newest: Spec,
}

impl Layout {
    pub(super) fn new(schema: Schema, older: Vec<Spec>, newest: Spec) -> Self {
        Self { arrow_schema: Arc::new((&schema).into()), schema, older, newest }
    }

    /// Whether a manifest with this metadata is a partitioned namespace.
    pub fn is_recorded_in(metadata: &HashMap<String, String>) -> bool {
        metadata.keys().any(|key| spec_number(key).is_some())
    }

    pub fn read(metadata: &HashMap<String, String>) -> Result<Self> {
        let schema = read_schema(metadata)?;
        let spec = |(key, text): (&String, &String)| {
            Some(Spec::from_json(spec_number(key)?, text, &schema))
        };
        let mut specs = metadata.iter().filter_map(spec).collect::<Result<Vec<_>>>()?;
        specs.sort_by_key(|spec| spec.id);
        let newest = specs.pop().ok_or_else(|| Error::invalid("there is no partition spec"))?;
        Ok(Self::new(schema, specs, newest))
    }

    pub fn record(&self, edit: &mut Edit) -> Result<()> {
        let json = serde_json::to_string(&schema::to_json_with_ids(&self.schema)?);
        edit.set_metadata(SCHEMA, &json.map_err(Error::internal)?);
        edit.set_metadata(ARROW_SCHEMA, &schema::to_ipc(&self.schema)?);
        for spec in self.specs() {
            edit.set_metadata(&format!("{SPEC_PREFIX}{}", spec.id), &spec.to_json(&self.schema)?);
            Self::prepare(spec, edit)?;
        }
        Ok(())
    }

    /// Makes sure that the manifest can hold partitions of a spec.
    pub(super) fn prepare(spec: &Spec, edit: &mut Edit) -> Result<()> {
        // A stock writer would drop the partition columns without a word.
        edit.exclude_stock_writers();
        for field in &spec.fields {
            edit.add_column(&field.column, field.key.result_type.clone())?;
        }
        if edit.get(&spec.namespace()).is_none() {
            edit.put(Entry::namespace(&spec.namespace()))?;
        }
        Ok(())
    }

    /// Every spec, newest first.
    pub fn specs(&self) -> impl Iterator<Item = &Spec> {
        std::iter::once(&self.newest).chain(self.older.iter().rev())
    }

    pub fn spec(&self, id: u32) -> Result<&Spec> {
        self.specs().find(|spec| spec.id == id).ok_or_else(|| {
            Error::invalid(format!("there is no spec v{id}; the newest is v{}", self.newest.id))
        })
    }

    fn fields(&self) -> impl Iterator<Item = &Field> {
        self.specs().flat_map(|spec| &spec.fields)
    }

    /// What a selector's key means: a partition field, or a column that one is computed from.
    pub(super) fn key(&self, name: &str) -> Result<Key> {
        if let Some(field) = self.fields().find(|field| field.name == name) {
            return Ok(field.key.clone());
        }
        let column = self.schema.fields.iter().find(|column| column.name == name);
        let source = column.filter(|_| self.fields().any(|field| field.key.source == name));
        source.map(Key::of_column).ok_or_else(|| {
            Error::invalid(format!(
                "{name:?} is not a key of this namespace; {}",
                self.valid_keys()
            ))
        })
    }

    pub(super) fn valid_keys(&self) -> String {
        let names = self.fields().flat_map(|field| [&*field.name, &*field.key.source]);
        let names: std::collections::BTreeSet<&str> = names.collect();
        format!("the keys are {}", Vec::from_iter(names).join(", "))
    }
}

pub(super) fn read_schema(properties: &HashMap<String, String>) -> Result<Schema> {
    let arrow = match (properties.get(ARROW_SCHEMA), properties.get(SCHEMA)) {
        (Some(text), _) => schema::from_ipc(text)?,
        (None, Some(text)) => schema::from_json(text)?,
        (None, None) => {
            return Err(Error::invalid(
                "a partitioned namespace needs the property schema or arrow_schema",
            ));
        }
    };
    Schema::try_from(&arrow).map_err(|cause| {
        Error::invalid(format!("Lance cannot store this schema: {}", Error::from(cause)))
    })
}

fn spec_number(key: &str) -> Option<u32> {
    key.strip_prefix(SPEC_PREFIX)?.parse().ok()
}
