//! Updates the metadata of fields.
//!
//! The keys that say how a column is stored or computed cannot be changed.

use std::collections::HashMap;

use lance::Dataset;
use lance_core::datatypes::{Field, LANCE_FIELD_ID_KEY};

use super::schema::field_at;
use crate::error::{Error, Result};
use crate::sql::COMPUTED_KEY;

type Metadata = HashMap<String, String>;

#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct FieldUpdate {
    pub path: String,
    /// `None` deletes a key.
    pub entries: HashMap<String, Option<String>>,
    /// Whether keys that are not among `entries` are deleted.
    pub replace: bool,
}

fn is_immutable(key: &str) -> bool {
    let keys = [
        LANCE_FIELD_ID_KEY,
        COMPUTED_KEY,
        "packed",
        "lance-encoding:packed",
        "lance-encoding:blob",
    ];
    let prefixes = ["computed_column.", "ARROW:extension:"];
    keys.contains(&key) || prefixes.iter().any(|prefix| key.starts_with(prefix))
}

impl FieldUpdate {
    fn apply(&self, metadata: &mut Metadata) -> Result<()> {
        if self.replace {
            // Lance lets a primary or clustering key be set once, and never removed.
            metadata.retain(|key, _| is_immutable(key) || key.starts_with("lance-schema:"));
        }
        for (key, value) in &self.entries {
            if is_immutable(key) && metadata.get(key) != value.as_ref() {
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
