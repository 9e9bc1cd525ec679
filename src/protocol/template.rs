//! Messages that the sidecar writes itself, with `{placeholders}`.
//!
//! A body in JSON, MessagePack or protobuf is written as JSON. Inside quotes a placeholder gives
//! escaped text; outside, a JSON value of the field's own type.

use serde::{Deserialize, Serialize, Serializer, de::IgnoredAny};

use super::{
    DescriptionError, Value,
    body::{Body, json},
    layout::Layout,
    path::is_name,
    value::Scalar,
};

/// What a template can name besides the request's fields.
const PLACEHOLDERS: &[&str] = &[
    "reason",
    "outcome",
    "details",
    "id",
    "route",
    "reply_route",
    "sequence",
    "resource",
    "current",
];

/// A body as text, or a table of `body` and the values of header fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(try_from = "toml::Value")]
#[cfg_attr(feature = "server", schemars(with = "serde_json::Value", !try_from))]
pub struct Template {
    header: Vec<(String, Text)>,
    body: Text,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Text(Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Literal(String),
    Placeholder { name: String, in_quotes: bool },
}

/// Gives a placeholder's value, which is null if there is none.
pub(super) type Values<'a> = &'a dyn Fn(&str) -> Value;

impl Template {
    /// The template as JSON, which an origin sends to its edges.
    pub fn export(&self) -> bytes::Bytes {
        serde_json::to_vec(self).expect("all its keys are text").into()
    }

    pub fn import(exported: &[u8]) -> Option<Self> {
        serde_json::from_slice(exported).ok()
    }

    pub(super) fn body(&self, body: Body, values: Values) -> Option<Vec<u8>> {
        let text = self.body.fill(body != Body::Bytes, values);
        if text.is_empty() { Some(text) } else { body.transcode(text) }
    }

    /// The value that the template gives to a header field.
    pub(super) fn header_field(&self, name: &str, values: Values) -> Option<Value> {
        let (_, text) = self.header.iter().find(|(field, _)| field == name)?;
        Some(Scalar::text_or_raw(&text.fill(false, values)).into_owned())
    }

    /// Whether the layout has every header field that the template sets.
    pub(super) fn fits_header(&self, layout: &Layout) -> bool {
        self.header.iter().all(|(name, _)| layout.header.position(name).is_some())
    }

    pub(super) fn has_body(&self) -> bool {
        !self.body.0.is_empty()
    }

    pub(super) fn is_list(&self) -> bool {
        self.body.fill(true, &|_| Value::Null).starts_with(b"[")
    }

    pub(super) fn check(
        &self,
        layout: &Layout,
        is_field: impl Fn(&str) -> bool,
    ) -> Result<(), DescriptionError> {
        let texts = self.header.iter().map(|(_, text)| text).chain([&self.body]);
        for part in texts.flat_map(|text| &text.0) {
            if let Part::Placeholder { name, .. } = part
                && !PLACEHOLDERS.contains(&name.as_str())
                && !is_field(name)
            {
                let known = PLACEHOLDERS.join(", ");
                return Err(format!("`{{{name}}}` is not a named field, nor one of {known}").into());
            }
        }
        let sample: Values = &|_| Value::Int(1);
        for (name, _) in &self.header {
            let position = layout.header.position(name);
            let position = position.ok_or_else(|| format!("the header has no field `{name}`"))?;
            let value = self.header_field(name, sample).unwrap_or(Value::Null);
            (layout.header.0[position].encoding.encode(&value, &mut Vec::new()))
                .ok_or_else(|| format!("`{}` does not fit the field `{name}`", value.to_text()))?;
        }
        let text = self.body.fill(true, sample);
        if layout.body != Body::Bytes && !text.is_empty() {
            serde_json::from_slice::<IgnoredAny>(&text).map_err(|error| {
                format!("the template is not JSON once it is filled in: {error}")
            })?;
            layout.body.transcode(text).ok_or(
                "a protobuf template is an object whose keys are field numbers, \
                 as in {\"1\":7,\"2\":\"{reason}\"}",
            )?;
        }
        Ok(())
    }
}

impl TryFrom<toml::Value> for Template {
    type Error = DescriptionError;

    fn try_from(source: toml::Value) -> Result<Self, Self::Error> {
        let text = |value: &toml::Value| match value {
            toml::Value::String(text) => Ok(Text::parse(text)),
            toml::Value::Integer(number) => Ok(Text::parse(&number.to_string())),
            _ => Err(DescriptionError::from("expected a template as text, in 'single quotes'")),
        };
        let toml::Value::Table(mut table) = source else {
            return Ok(Self { header: Vec::new(), body: text(&source)? });
        };
        let body = table.remove("body").as_ref().map(text).transpose()?.unwrap_or_default();
        let header = table.iter().map(|(name, value)| Ok((name.clone(), text(value)?)));
        Ok(Self { header: header.collect::<Result<_, Self::Error>>()?, body })
    }
}

impl Serialize for Template {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let header = self.header.iter().map(|(name, text)| (name.as_str(), text.source()));
        serializer.collect_map(header.chain([("body", self.body.source())]))
    }
}

impl Text {
    fn parse(mut rest: &str) -> Self {
        let mut parts = Vec::new();
        let mut literal = String::new();
        let mut in_quotes = false;
        let mut escaped = false;
        while let Some(next) = rest.chars().next() {
            rest = &rest[next.len_utf8()..];
            if next == '{'
                && let Some((name, after)) = rest.split_once('}')
                && is_name(name)
            {
                parts.push(Part::Literal(std::mem::take(&mut literal)));
                parts.push(Part::Placeholder { name: name.into(), in_quotes });
                rest = after;
                continue;
            }
            literal.push(next);
            in_quotes ^= next == '"' && !escaped;
            escaped = next == '\\' && !escaped;
        }
        if !literal.is_empty() {
            parts.push(Part::Literal(literal));
        }
        Self(parts)
    }

    /// The text that [`Text::parse`] read.
    fn source(&self) -> String {
        let source = |part: &Part| match part {
            Part::Literal(text) => text.clone(),
            Part::Placeholder { name, .. } => format!("{{{name}}}"),
        };
        self.0.iter().map(source).collect()
    }

    fn fill(&self, as_json: bool, values: Values) -> Vec<u8> {
        let mut out = Vec::new();
        for part in &self.0 {
            match part {
                Part::Literal(text) => out.extend(text.bytes()),
                Part::Placeholder { name, .. } if !as_json => values(name).write_text(&mut out),
                Part::Placeholder { name, in_quotes: false } => match values(name) {
                    // Bytes from a header or a binary body are no JSON, even if they look like it.
                    Value::Raw(raw) if str::from_utf8(&raw).is_err() => {
                        out.extend(json::quote(&String::from_utf8_lossy(&raw)).bytes());
                    }
                    value => out.extend(json::encode(&value)),
                },
                Part::Placeholder { name, in_quotes: true } => {
                    let quoted = json::quote(&values(name).to_text());
                    out.extend(&quoted.as_bytes()[1..quoted.len() - 1]);
                }
            }
        }
        out
    }
}
