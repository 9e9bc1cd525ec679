//! Tests on a message's fields, all of which must hold.

use serde::{Deserialize, Serialize, Serializer};

use super::{DescriptionError, FieldPath, Value, value::Scalar};

/// For each field: a value, a list of values, `{ not = ... }` or `{ present = true }`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "toml::Table")]
#[cfg_attr(feature = "server", schemars(with = "std::collections::BTreeMap<String, serde_json::Value>", !try_from))]
pub struct Condition(Vec<(FieldPath, Test)>);

#[derive(Clone, Debug, PartialEq)]
enum Test {
    AnyOf(Vec<Value>),
    NoneOf(Vec<Value>),
    /// A null counts as absent.
    Present(bool),
}

/// The fields of a message, as a condition reads them.
pub(super) trait Fields {
    fn get(&self, path: &FieldPath) -> Option<Scalar<'_>>;

    /// Whether the field's absence means zero, as it does in protobuf.
    fn omits_zero(&self, path: &FieldPath) -> bool;

    /// Whether the field is there and not null.
    fn has(&self, path: &FieldPath) -> bool;
}

impl Condition {
    pub(super) fn matches(&self, view: &impl Fields) -> bool {
        let is_among = |path, values: &[Value]| match view.get(path) {
            Some(found) => contains(values, &found),
            None => view.omits_zero(path) && contains(values, &Scalar::Int(0)),
        };
        self.0.iter().all(|(path, test)| match test {
            Test::AnyOf(values) => is_among(path, values),
            Test::NoneOf(values) => !is_among(path, values),
            Test::Present(wanted) => view.has(path) == *wanted,
        })
    }

    /// Tests fields that are not those of a message. `field` gives none for a null.
    pub fn matches_fields(&self, field: impl Fn(&FieldPath) -> Option<Value>) -> bool {
        self.0.iter().all(|(path, test)| match (test, field(path)) {
            (Test::AnyOf(values), found) => found.is_some_and(|it| contains(values, &it)),
            (Test::NoneOf(values), found) => !found.is_some_and(|it| contains(values, &it)),
            (Test::Present(wanted), found) => found.is_some() == *wanted,
        })
    }

    pub fn paths(&self) -> impl Iterator<Item = &FieldPath> {
        self.0.iter().map(|(path, _)| path)
    }

    /// For each test of equality, a value that passes it.
    pub(super) fn required_values(&self) -> impl Iterator<Item = (&FieldPath, &Value)> {
        self.0.iter().filter_map(|(path, test)| match test {
            Test::AnyOf(values) => Some((path, values.first()?)),
            Test::NoneOf(_) | Test::Present(_) => None,
        })
    }
}

/// A number also matches its digits as text, which is how JSON often carries 64-bit numbers.
fn contains(values: &[Value], found: &Scalar) -> bool {
    values.iter().any(|value| match value {
        Value::Int(number) => found.as_int() == Some(*number),
        // Protobuf sends a boolean as a number.
        Value::Bool(flag) => value == found || *found == Scalar::Int(i128::from(*flag)),
        _ => value == found,
    })
}

impl TryFrom<toml::Table> for Condition {
    type Error = DescriptionError;

    fn try_from(table: toml::Table) -> Result<Self, Self::Error> {
        let tests = table.iter().map(|(path, test)| Ok((path.parse()?, Test::parse(test)?)));
        tests.collect::<Result<_, _>>().map(Self)
    }
}

impl Serialize for Condition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let list = |values: &[Value]| {
            let json = values.iter().map(|value| match value {
                Value::Int(number) => serde_json::Value::from(*number as i64),
                Value::Bool(flag) => (*flag).into(),
                text => text.to_text().into(),
            });
            serde_json::Value::from_iter(json)
        };
        serializer.collect_map(self.0.iter().map(|(path, test)| {
            (
                path,
                match test {
                    Test::AnyOf(values) => list(values),
                    Test::NoneOf(values) => serde_json::json!({ "not": list(values) }),
                    Test::Present(wanted) => serde_json::json!({ "present": wanted }),
                },
            )
        }))
    }
}

impl Test {
    fn parse(test: &toml::Value) -> Result<Self, DescriptionError> {
        let Some(table) = test.as_table() else { return values(test).map(Self::AnyOf) };
        match (table.len(), table.get("present"), table.get("not")) {
            (1, Some(toml::Value::Boolean(wanted)), _) => Ok(Self::Present(*wanted)),
            (1, _, Some(excluded)) => values(excluded).map(Self::NoneOf),
            _ => Err("expected a value, a list of values, `{ not = ... }` or \
                      `{ present = true }`; a nested field is written as \"/outer/inner\""
                .into()),
        }
    }
}

fn values(list: &toml::Value) -> Result<Vec<Value>, DescriptionError> {
    let convert = |value: &toml::Value| match value {
        toml::Value::String(text) => Ok(Value::Text(text.clone().into())),
        toml::Value::Integer(number) => Ok(Value::Int((*number).into())),
        toml::Value::Boolean(flag) => Ok(Value::Bool(*flag)),
        _ => Err(format!("expected text, a whole number or a boolean, not {value}").into()),
    };
    one_or_many(list).iter().map(convert).collect()
}

pub(super) fn one_or_many(value: &toml::Value) -> &[toml::Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
