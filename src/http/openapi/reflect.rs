//! Derives JSON schemas for the `lance_namespace` models from their `Deserialize` implementations.
//!
//! The models have no schemas of their own. A fake deserializer records which fields and types each
//! model asks for, so the document always matches the types that are served. `serde-reflection`
//! works the same way, but cannot handle the models' fields of free-form JSON.

use std::collections::BTreeMap;

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess,
    Visitor,
};
use serde_json::{Map, Value, json};
use utoipa::openapi::{RefOr, Schema};

/// The schemas of a model and of the models inside it, by name.
#[derive(Default)]
pub struct Reflection(BTreeMap<&'static str, Value>);

impl Reflection {
    pub fn of<T: DeserializeOwned>() -> Self {
        let mut models = Self::default();
        let probe =
            Probe { models: &mut models, found: &mut ProbeResult::default(), shallow: false };
        if let Err(cause) = T::deserialize(probe) {
            tracing::error!(%cause, "a model is missing from the OpenAPI document");
        }
        models
    }

    pub fn own_schema(self, name: &str) -> RefOr<Schema> {
        self.into_schemas()
            .find(|(found, _)| found == name)
            .map(|(_, schema)| schema)
            .unwrap_or_default()
    }

    pub fn into_schemas(self) -> impl Iterator<Item = (String, RefOr<Schema>)> {
        let typed = |(name, schema): (&str, Value)| {
            Some((name.to_owned(), serde_json::from_value(schema).ok()?))
        };
        self.0.into_iter().filter_map(typed)
    }
}

#[derive(Default)]
struct ProbeResult {
    schema: Value,
    optional: bool,
}

/// A deserializer that gives a type the simplest value it accepts, and records what it asked for.
struct Probe<'a> {
    models: &'a mut Reflection,
    found: &'a mut ProbeResult,
    /// Set inside a model that is already recorded. Options and lists are then left empty, so that
    /// recursive models terminate.
    shallow: bool,
}

macro_rules! scalars {
    ($($method:ident => $visit:ident($value:expr), $schema:tt;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.found.schema = json!($schema);
            visitor.$visit($value)
        }
    )*};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    scalars! {
        deserialize_any => visit_bool(false), {"type": ["object", "array", "string", "number", "boolean", "null"]};
        deserialize_bool => visit_bool(false), {"type": "boolean"};
        deserialize_i32 => visit_i32(0), {"type": "integer", "format": "int32"};
        deserialize_i64 => visit_i64(0), {"type": "integer", "format": "int64"};
        deserialize_f32 => visit_f32(0.0), {"type": "number", "format": "float"};
        deserialize_f64 => visit_f64(0.0), {"type": "number", "format": "double"};
        deserialize_string => visit_str(""), {"type": "string"};
    }

    serde::forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct identifier ignored_any
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.found.optional = true;
        if self.shallow { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.shallow {
            return visitor.visit_seq(SeqDeserializer::new(std::iter::empty::<()>()));
        }
        let mut members = Members::new(self.models, &["item"], false);
        let value = visitor.visit_seq(&mut members)?;
        self.found.schema = json!({"type": "array", "items": members.schemas.remove("item")});
        Ok(value)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.shallow {
            return visitor.visit_map(MapDeserializer::new(std::iter::empty::<((), ())>()));
        }
        let mut members = Members::new(self.models, &["value"], false);
        let value = visitor.visit_map(&mut members)?;
        self.found.schema =
            json!({"type": "object", "additionalProperties": members.schemas.remove("value")});
        Ok(value)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.found.schema = json!({"$ref": format!("#/components/schemas/{name}")});
        let known = self.shallow || self.models.0.contains_key(name);
        if known {
            return visitor.visit_map(&mut Members::new(self.models, fields, true));
        }
        self.models.0.insert(name, Value::Null);
        let mut members = Members::new(self.models, fields, false);
        let value = visitor.visit_map(&mut members)?;
        let schema =
            json!({"type": "object", "properties": members.schemas, "required": members.required});
        self.models.0.insert(name, schema);
        Ok(value)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.found.schema = json!({"type": "string", "enum": variants});
        visitor.visit_enum(variants.first().copied().unwrap_or_default().into_deserializer())
    }
}

/// Offers each named member once: the fields of a struct, or one item of a list or map.
struct Members<'a> {
    models: &'a mut Reflection,
    left: &'static [&'static str],
    shallow: bool,
    schemas: Map<String, Value>,
    required: Vec<&'static str>,
}

impl<'a> Members<'a> {
    fn new(models: &'a mut Reflection, names: &'static [&'static str], shallow: bool) -> Self {
        Self { models, left: names, shallow, schemas: Map::new(), required: Vec::new() }
    }
}

impl<'de> MapAccess<'de> for &mut Members<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> Result<Option<K::Value>, Error> {
        self.left.first().map(|name| seed.deserialize(name.into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let name = self.left.split_off_first().copied().unwrap_or_default();
        let mut found = ProbeResult::default();
        let value = seed.deserialize(Probe {
            models: self.models,
            found: &mut found,
            shallow: self.shallow,
        })?;
        self.schemas.insert(name.into(), found.schema);
        self.required.extend((!found.optional).then_some(name));
        Ok(value)
    }
}

impl<'de> SeqAccess<'de> for &mut Members<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Error> {
        (!self.left.is_empty()).then(|| self.next_value_seed(seed)).transpose()
    }
}
