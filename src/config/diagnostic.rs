//! Says where in the file a mistake is.

use std::{fmt, ops::Deref, path::Path};

#[cfg(feature = "server")]
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use toml::de::{DeTable, DeValue};

use super::hints::{look_alike, without_secrets};

/// The error is one line, `file:line:column: cause`, and quotes no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {cause}")]
pub struct ConfigError {
    place: String,
    cause: String,
}

impl ConfigError {
    pub(super) fn about(file: &Path, cause: impl fmt::Display) -> Self {
        Self { place: file.display().to_string(), cause: without_secrets(&cause.to_string()) }
    }
}

/// A cause, and the byte of the text that it points to.
#[derive(Debug)]
pub(super) struct Mistake {
    pub offset: Option<usize>,
    /// These keys and list positions lead further into the table that starts at `offset`.
    pub within: Vec<String>,
    pub cause: String,
}

impl Mistake {
    pub fn within(self, keys: Vec<String>) -> Self {
        Self { within: keys, ..self }
    }

    pub fn anywhere(cause: impl fmt::Display) -> Self {
        Self { offset: None, within: Vec::new(), cause: cause.to_string() }
    }

    pub fn in_syntax(error: toml::de::Error, text: &str) -> Self {
        let culprit = error.span().and_then(|span| text.get(span)).unwrap_or_default();
        let mistake =
            Self { offset: error.span().map(|span| span.start), ..Self::anywhere(error.message()) };
        let before = mistake.offset.and_then(|offset| text.get(..offset)).unwrap_or_default();
        let line = text.lines().nth(before.matches('\n').count()).unwrap_or_default();
        let cause = match look_alike(line, &mistake.cause) {
            _ if mistake.cause == "duplicate key" => format!("`{culprit}` is set twice"),
            Some(hint) => format!("{}; this line has {hint}", mistake.cause),
            None => return mistake,
        };
        Self { cause, ..mistake }
    }

    pub fn locate(self, file: &Path, text: &str) -> ConfigError {
        let mut error = ConfigError::about(file, self.cause.replace('\n', "\\n"));
        if let Some(before) =
            self.inner_offset(text).or(self.offset).and_then(|offset| text.get(..offset))
        {
            let lines = before.trim_start_matches('\u{feff}').split('\n');
            let (line, start) = (1..).zip(lines).last().unwrap_or((1, ""));
            error.place += &format!(":{line}:{}", start.chars().count() + 1);
        }
        error
    }

    /// Follows `within` for as long as the file has those keys. The rest came from a preset.
    fn inner_offset(&self, text: &str) -> Option<usize> {
        let (offset, first_key) = (self.offset?, self.within.first()?);
        let document = DeTable::parse(text).ok()?.into_inner();
        let mut values: Vec<_> = document.values().collect();
        let mut found = loop {
            let value = values.pop()?;
            match value.get_ref() {
                DeValue::Table(_) if value.span().start == offset => {
                    break value.get_ref().get(first_key.as_str())?;
                }
                DeValue::Table(table) => values.extend(table.values()),
                DeValue::Array(list) => values.extend(list.iter()),
                _ => {}
            }
        };
        for key in &self.within[1..] {
            let in_list =
                key.parse::<usize>().ok().and_then(|position| found.get_ref().get(position));
            found = in_list.or(found.get_ref().get(key.as_str())).unwrap_or(found);
        }
        Some(found.span().start)
    }
}

/// A value, after the byte of the file at which it starts.
#[derive(Debug, Deserialize)]
pub(super) struct At<T>(usize, T);

impl<T> At<T> {
    pub fn mistake(&self, cause: impl fmt::Display) -> Mistake {
        Mistake { offset: Some(self.0), ..Mistake::anywhere(cause) }
    }

    /// Converts the value, and blames it for a failure.
    pub fn build<U, E: fmt::Display>(
        &self,
        convert: impl FnOnce(&T) -> Result<U, E>,
    ) -> Result<U, Mistake> {
        convert(self).map_err(|cause| self.mistake(cause))
    }
}

/// Applies [`At::build`] to a key that may be absent.
pub(super) fn optional<T, U, E: fmt::Display>(
    value: &Option<At<T>>,
    convert: impl FnOnce(&T) -> Result<U, E>,
) -> Result<Option<U>, Mistake> {
    value.as_ref().map(|value| value.build(convert)).transpose()
}

/// Fails if a key is present where it could have no effect.
pub(super) fn forbid<T>(value: &Option<At<T>>, cause: &str) -> Result<(), Mistake> {
    value.as_ref().map_or(Ok(()), |value| Err(value.mistake(cause)))
}

pub(super) fn is_on(flag: &Option<At<bool>>) -> bool {
    flag.as_deref() == Some(&true)
}

/// Fails if a flag is on where it could have no effect.
pub(super) fn forbid_on(flag: &Option<At<bool>>, cause: &str) -> Result<(), Mistake> {
    if is_on(flag) { forbid(flag, cause) } else { Ok(()) }
}

impl<T> Deref for At<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.1
    }
}

#[cfg(feature = "server")]
impl<T: JsonSchema> JsonSchema for At<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}
