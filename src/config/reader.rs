//! Gives serde the values of a parsed file, and words its errors in TOML's terms.
//!
//! The `toml` crate has a deserializer too, but it compiles each table's visitor four times, which
//! is half a megabyte of the library that games ship.

use std::{fmt, slice};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, Error as _, Expected, IntoDeserializer, Unexpected, Visitor},
};
use toml::{
    Spanned,
    de::{DeString, DeTable, DeValue},
};

use super::{diagnostic::Mistake, hints::unknown};

type Value<'a> = &'a Spanned<DeValue<'a>>;

/// `home_of` says in which table a key belongs, if in any.
pub(super) fn read<'a, T: Deserialize<'a>>(
    value: Value<'a>,
    home_of: fn(&str) -> Option<&'static str>,
) -> Result<T, Mistake> {
    T::deserialize(Reader(value)).map_err(|error| {
        let Error { mut cause, offset, unknown_key } = *error.at(value.span().start);
        if let Some(key) = unknown_key
            && let Some(home) = home_of(&key)
        {
            cause = format!("`{key}` is in the wrong table: it goes {home}");
        }
        Mistake { offset, ..Mistake::anywhere(cause) }
    })
}

/// It is boxed wherever it is returned, which keeps the visitors small.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct Error {
    cause: String,
    offset: Option<usize>,
    unknown_key: Option<String>,
}

impl Error {
    /// The innermost value is the one to blame.
    fn at(mut self: Box<Self>, offset: usize) -> Box<Self> {
        self.offset.get_or_insert(offset);
        self
    }
}

impl de::Error for Box<Error> {
    fn custom<T: fmt::Display>(cause: T) -> Self {
        Box::new(Error { cause: cause.to_string(), offset: None, unknown_key: None })
    }

    /// A value in the wrong place may be a secret, so only its type is named.
    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = found.to_string();
        let kind = found.split(['"', '`']).next().unwrap_or_default().trim_end();
        Self::custom(format!("found {kind}, expected {expected}"))
    }

    fn unknown_variant(found: &str, known: &'static [&'static str]) -> Self {
        Self::custom(unknown("value", found, known))
    }

    fn unknown_field(found: &str, known: &'static [&'static str]) -> Self {
        let cause = unknown("key", found, known);
        Box::new(Error { cause, offset: None, unknown_key: Some(found.into()) })
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("this table needs the key `{key}`"))
    }
}

#[derive(Clone, Copy)]
struct Reader<'a>(Value<'a>);

impl<'a> Reader<'a> {
    fn read<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value, Box<Error>> {
        seed.deserialize(self).map_err(|error| error.at(self.0.span().start))
    }

    fn wrong_type(self, expected: &dyn Expected) -> Box<Error> {
        de::Error::invalid_type(Unexpected::Other(self.0.get_ref().type_str()), expected)
    }
}

impl<'a> Deserializer<'a> for Reader<'a> {
    type Error = Box<Error>;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        match self.0.get_ref() {
            DeValue::String(text) => visitor.visit_str(text),
            DeValue::Integer(number) => {
                let number = i64::from_str_radix(number.as_str(), number.radix());
                visitor.visit_i64(number.map_err(Self::Error::custom)?)
            }
            DeValue::Float(number) => {
                visitor.visit_f64(number.as_str().parse().map_err(Self::Error::custom)?)
            }
            DeValue::Boolean(flag) => visitor.visit_bool(*flag),
            DeValue::Array(list) => visitor.visit_seq(Elements(list.iter())),
            DeValue::Table(table) => visitor.visit_map(Entries::of(table)),
            DeValue::Datetime(_) => Err(self.wrong_type(&visitor)),
        }
    }

    /// A key that is absent is `None`, so one that is read is not.
    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        visitor.visit_newtype_struct(self)
    }

    /// The only tuple struct is `At`, which asks for a value's offset and then for the value.
    fn deserialize_tuple_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        visitor.visit_seq(Located { offset: Some(self.0.span().start), value: self })
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        match self.0.get_ref() {
            DeValue::Table(table) => visitor.visit_map(Entries::of(table)),
            _ => Err(self.wrong_type(&visitor)),
        }
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        match self.0.get_ref() {
            DeValue::String(name) => visitor.visit_enum((**name).into_deserializer()),
            _ => Err(self.wrong_type(&"a string")),
        }
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool u8 u16 u32 u64 i8 i16 i32 i64 f32 f64 char str string bytes byte_buf
        seq tuple map unit unit_struct identifier ignored_any
    }
}

struct Elements<'a>(slice::Iter<'a, Spanned<DeValue<'a>>>);

impl<'a> de::SeqAccess<'a> for Elements<'a> {
    type Error = Box<Error>;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Self::Error> {
        self.0.next().map(|value| Reader(value).read(seed)).transpose()
    }
}

struct Entries<'a> {
    rest: toml::map::Iter<'a, Spanned<DeString<'a>>, Spanned<DeValue<'a>>>,
    value: Option<Value<'a>>,
}

impl<'a> Entries<'a> {
    fn of(table: &'a DeTable<'a>) -> Self {
        Self { rest: table.iter(), value: None }
    }
}

impl<'a> de::MapAccess<'a> for Entries<'a> {
    type Error = Box<Error>;

    fn next_key_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Self::Error> {
        let Some((key, value)) = self.rest.next() else { return Ok(None) };
        self.value = Some(value);
        let name = seed.deserialize((**key.get_ref()).into_deserializer());
        name.map(Some).map_err(|error: Box<Error>| error.at(key.span().start))
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<S::Value, Self::Error> {
        Reader(self.value.expect("serde asks for a key first")).read(seed)
    }
}

struct Located<'a> {
    offset: Option<usize>,
    value: Reader<'a>,
}

impl<'a> de::SeqAccess<'a> for Located<'a> {
    type Error = Box<Error>;

    fn next_element_seed<S: DeserializeSeed<'a>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Self::Error> {
        match self.offset.take() {
            Some(offset) => seed.deserialize(offset.into_deserializer()).map(Some),
            None => seed.deserialize(self.value).map(Some),
        }
    }
}
