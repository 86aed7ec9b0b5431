//! Changing the metadata of fields.
//!
//! Some keys say how a column's files are read or how it is computed. Those never change here.

use std::collections::HashMap;

use lance::Dataset;
use lance_core::datatypes::{Field, LANCE_FIELD_ID_KEY};

use super::schema::field_at;
use crate::error::{Error, Result};
use crate::sql::COMPUTED;

type Metadata = HashMap<String, String>;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct FieldUpdate {
    pub path: String,
    /// `None` deletes a key.
    pub entries: HashMap<String, Option<String>>,
    /// Whether keys that are not among `entries` are deleted.
    pub replace: bool,
}

fn is_fixed(key: &str) -> bool {
    let whole =
        [LANCE_FIELD_ID_KEY, COMPUTED, "packed", "lance-encoding:packed", "lance-encoding:blob"];
    let starts = ["computed_column.", "ARROW:extension:"];
    whole.contains(&key) || starts.iter().any(|start| key.starts_with(start))
}

impl FieldUpdate {
    fn apply(&self, metadata: &mut Metadata) -> Result<()> {
        if self.replace {
            // Lance lets a primary or clustering key be set once, and never removed.
            metadata.retain(|key, _| is_fixed(key) || key.starts_with("lance-schema:"));
        }
        for (key, value) in &self.entries {
            if is_fixed(key) && metadata.get(key) != value.as_ref() {
                return Err(Error::invalid(format!(
                    "the key {key:?} says how {:?} is stored or computed, and cannot change; \
                     add a new column instead",
                    self.path
                )));
            }
            match value {
                Some(value) => metadata.insert(key.clone(), value.clone()),
                None => metadata.remove(key),
            };
        }
        Ok(())
    }
}

/// Applies the updates in order, as one commit.
pub async fn update(dataset: &mut Dataset, updates: &[FieldUpdate]) -> Result<()> {
    let schema = dataset.schema().clone();
    let mut wanted: HashMap<i32, (&Field, Metadata)> = HashMap::new();
    for update in updates {
        let field = field_at(&schema, &update.path)?;
        let (_, metadata) =
            wanted.entry(field.id).or_insert_with(|| (field, field.metadata.clone()));
        update.apply(metadata)?;
    }
    let mut commit = dataset.update_field_metadata();
    for (id, (field, after)) in wanted {
        let before = &field.metadata;
        let keys = before.keys().chain(after.keys());
        let changed = keys.filter(|key| before.get(*key) != after.get(*key));
        let entries: HashMap<_, _> =
            changed.map(|key| (key.clone(), after.get(key).cloned())).collect();
        commit = commit.update(id, entries)?;
    }
    Ok(commit.await.map(drop)?)
}
