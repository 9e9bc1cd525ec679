//! The `protocol` key: a preset's name, or a description.

use std::fmt;

#[cfg(feature = "server")]
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, value::MapAccessDeserializer},
};

use super::{
    diagnostic::{At, Mistake},
    hints::unknown,
};
use crate::protocol::{Description, Protocol};

pub(super) struct ProtocolKey(Description);

pub(super) fn compile(key: &At<ProtocolKey>) -> Result<Protocol, Mistake> {
    let mut description = key.0.clone();
    if let Some(name) = &mut description.preset {
        *name = name.trim().to_lowercase();
        if !Protocol::PRESETS.contains(&name.as_str()) {
            let cause = unknown("protocol", name, Protocol::PRESETS);
            return Err(key.mistake(cause).within(vec!["preset".into()]));
        }
    }
    Protocol::new(description).map_err(|error| key.mistake(error.cause).within(error.key))
}

impl<'de> Deserialize<'de> for ProtocolKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NameOrTable).map(Self)
    }
}

/// An untagged enum would lose the line of a mistake in the table.
struct NameOrTable;

impl<'de> de::Visitor<'de> for NameOrTable {
    type Value = Description;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a preset's name, or a [proxy.protocol] table")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<Description, E> {
        Ok(Description::of_preset(name))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Description, A::Error> {
        Description::deserialize(MapAccessDeserializer::new(table))
    }
}

#[cfg(feature = "server")]
impl JsonSchema for ProtocolKey {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Protocol".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [{ "enum": Protocol::PRESETS }, generator.subschema_for::<Description>()] })
    }
}
