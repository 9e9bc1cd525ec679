//! Reads an HTTP request's body, and says when two requests ask for the same thing.
//!
//! What a library does differently when it builds the same request again makes no difference: the
//! order of keys and parameters, spacing, the multipart boundary, and compression.

use std::borrow::Cow;

use http::{HeaderMap, header::CONTENT_TYPE};
use memchr::memmem;

use super::encoding::{Sender, decode};
use crate::{
    message::Digest,
    protocol::{Document, FieldPath, Value},
    rules::route::Ignored,
};

/// A form with more fields counts byte for byte.
const MAX_FORM_FIELDS: usize = 16 * 1024;

/// A name and its value.
type Pair<'a> = (Cow<'a, [u8]>, Cow<'a, [u8]>);

/// A request's body without its `Content-Encoding`.
pub struct Content<'a> {
    bytes: Cow<'a, [u8]>,
    content_type: &'a str,
}

enum Parsed<'a> {
    Document(Document<'a>),
    Form(Vec<Pair<'a>>),
    /// Each value is a whole part, with its headers.
    Multipart(Vec<Pair<'a>>),
    Bytes,
}

impl<'a> Content<'a> {
    /// Returns `None` if the body cannot be decoded.
    pub fn read(headers: &'a HeaderMap, body: &'a [u8]) -> Option<Self> {
        let content_type = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or("");
        Some(Self { bytes: decode(headers, body, Sender::Client)?, content_type })
    }

    /// A form's field `order` is at `/order`.
    pub fn field(&self, path: &FieldPath) -> Option<Value> {
        let text = |bytes: &[u8]| Some(Value::Text(str::from_utf8(bytes).ok()?.to_owned().into()));
        let named = |pairs: Vec<Pair>| {
            let path = path.to_string();
            let pair = pairs.into_iter().rfind(|(name, _)| is_at(name, &path))?;
            Some(pair.1.into_owned())
        };
        match self.parse() {
            Parsed::Document(document) => document.field(path),
            Parsed::Form(pairs) => text(&named(pairs)?),
            Parsed::Multipart(parts) => text(split_part(&named(parts)?)?.1),
            Parsed::Bytes => None,
        }
    }

    /// Returns `None` for a document that is too large to be compared other than byte for byte.
    pub fn digest(&self, ignored: &Ignored) -> Option<Digest> {
        let paths: Vec<_> = ignored.fields.iter().map(ToString::to_string).collect();
        let form = |mut pairs: Vec<Pair>| {
            pairs.retain(|(name, _)| !paths.iter().any(|path| is_at(name, path)));
            digest_of_pairs(pairs, ignored)
        };
        Some(match self.parse() {
            Parsed::Document(it) => Digest::of([b"document", &it.canonical(&ignored.fields)?[..]]),
            Parsed::Form(pairs) => Digest::of([b"form", form(pairs).as_ref()]),
            Parsed::Multipart(parts) => Digest::of([b"multipart", form(parts).as_ref()]),
            Parsed::Bytes => Digest::of([b"bytes", &self.bytes[..]]),
        })
    }

    /// Game engines send JSON under any `Content-Type`, so it is tried first.
    fn parse(&self) -> Parsed<'_> {
        if let Some(document) = Document::json(&self.bytes) {
            return Parsed::Document(document);
        }
        let media_type = self.content_type.split(';').next().unwrap_or("").trim();
        let parsed = match media_type.to_ascii_lowercase().as_str() {
            "application/x-www-form-urlencoded" => pairs(&self.bytes).map(Parsed::Form),
            "multipart/form-data" => boundary(self.content_type)
                .and_then(|boundary| parts(&self.bytes, boundary))
                .map(Parsed::Multipart),
            other if other.ends_with("msgpack") => {
                Document::msgpack(&self.bytes).map(Parsed::Document)
            }
            _ => None,
        };
        parsed.unwrap_or(Parsed::Bytes)
    }
}

pub fn digest_of_query(query: &str, ignored: &Ignored) -> Digest {
    pairs(query.as_bytes()).map_or_else(|| Digest::of([query]), |it| digest_of_pairs(it, ignored))
}

/// The same for any order, except among pairs of one name, where servers go by the order.
fn digest_of_pairs(mut pairs: Vec<Pair>, ignored: &Ignored) -> Digest {
    pairs.retain(|(name, _)| !ignored.parameters.iter().any(|it| it.as_bytes() == &name[..]));
    pairs.sort_by(|a, b| a.0.cmp(&b.0));
    Digest::of(pairs.iter().flat_map(|(name, value)| [name, value]))
}

fn is_at(name: &[u8], path: &str) -> bool {
    path.as_bytes().strip_prefix(b"/") == Some(name)
}

/// `form_urlencoded` would replace what is not UTF-8, and so make different values equal.
fn pairs(text: &[u8]) -> Option<Vec<Pair<'_>>> {
    let unescape = |text: &[u8]| {
        let spaced: Vec<_> = text.iter().map(|&it| if it == b'+' { b' ' } else { it }).collect();
        Cow::Owned(percent_encoding::percent_decode(&spaced).collect())
    };
    let pairs = text.split(|&byte| byte == b'&').filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_at(memchr::memchr(b'=', pair).unwrap_or(pair.len()));
        (unescape(name), unescape(value.get(1..).unwrap_or_default()))
    });
    let pairs: Vec<_> = pairs.take(MAX_FORM_FIELDS + 1).collect();
    (pairs.len() <= MAX_FORM_FIELDS).then_some(pairs)
}

/// The value of a parameter in a header such as `Content-Type`.
fn parameter<'a>(header: &'a str, name: &str) -> Option<&'a str> {
    let mut parameters = header.split(';').filter_map(|parameter| parameter.split_once('='));
    let (_, value) = parameters.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
    Some(value.trim().trim_matches('"'))
}

pub fn boundary(content_type: &str) -> Option<&str> {
    parameter(content_type, "boundary").filter(|boundary| !boundary.is_empty())
}

/// The parts of a multipart body (RFC 2046, section 5.1.1), by their names.
fn parts<'a>(body: &'a [u8], boundary: &str) -> Option<Vec<Pair<'a>>> {
    let delimiter = format!("\r\n--{boundary}");
    let (next, first) = (memmem::Finder::new(&delimiter), &delimiter.as_bytes()[2..]);
    let mut rest = &body[memmem::find(body, first)? + first.len()..];
    let mut parts = Vec::new();
    while !rest.starts_with(b"--") {
        if parts.len() == MAX_FORM_FIELDS {
            return None;
        }
        let (part, after) = rest.split_at(next.find(rest)?);
        let head = str::from_utf8(split_part(part)?.0).unwrap_or("");
        let name = head.lines().find_map(|line| parameter(line, "name")).unwrap_or("");
        parts.push((name.as_bytes().into(), part.into()));
        rest = &after[delimiter.len()..];
    }
    Some(parts)
}

/// A part's headers and its value.
fn split_part(part: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memmem::find(part, b"\r\n\r\n")?;
    Some((&part[..end], &part[end + 4..]))
}

#[cfg(test)]
mod tests {
    use http::header::CONTENT_ENCODING;

    use super::*;

    const FORM: &str = "application/x-www-form-urlencoded";

    fn ignored() -> Ignored {
        Ignored { fields: vec!["/try".parse().unwrap()], parameters: vec!["_".into()] }
    }

    /// The digest of a body, and its field `/order`.
    fn read(content_type: &str, body: &str) -> (Digest, Option<Value>) {
        let headers = HeaderMap::from_iter([(CONTENT_TYPE, content_type.parse().unwrap())]);
        let content = Content::read(&headers, body.as_bytes()).unwrap();
        (content.digest(&ignored()).unwrap(), content.field(&"/order".parse().unwrap()))
    }

    fn multipart(boundary: &str, fields: &[(&str, &str)]) -> (Digest, Option<Value>) {
        let part = |(name, value): &(&str, &str)| {
            let head = format!("Content-Disposition: form-data; name=\"{name}\"");
            format!("--{boundary}\r\n{head}\r\n\r\n{value}\r\n")
        };
        let body = fields.iter().map(part).collect::<String>() + &format!("--{boundary}--\r\n");
        read(&format!("Multipart/Form-Data; boundary=\"{boundary}\""), &body)
    }

    #[test]
    fn a_request_that_is_built_again_is_the_same_and_any_other_is_not() {
        for [first, again, other] in [
            [r#"{"order":"a b","n":1}"#, r#"{ "n": 1, "try": 2, "order": "a b" }"#, "{}"]
                .map(|body| read(FORM, body)),
            ["order=a+b&n=1&n=2", "n=1&_=7&n=2&order=a%20b&try=2", "order=a+b&n=2&n=1"]
                .map(|body| read(FORM, body)),
            [
                multipart("one", &[("order", "a b"), ("n", "1")]),
                multipart("two", &[("n", "1"), ("try", "2"), ("order", "a b")]),
                multipart("one", &[("order", "a b"), ("n", "2")]),
            ],
        ] {
            assert_eq!(first, again);
            assert_eq!(first.1, Some(Value::Text("a b".into())));
            assert_ne!(first.0, other.0);
        }
        let query = |text| digest_of_query(text, &ignored());
        assert_eq!(query("a=1&b=2&_=1"), query("b=2&_=2&a=1"));
        assert_ne!(query("a=%fe"), query("a=%ff"));
    }

    #[test]
    fn the_time_in_a_gzip_header_makes_no_difference() {
        let headers = HeaderMap::from_iter([(CONTENT_ENCODING, "gzip".parse().unwrap())]);
        for time in [1, 2] {
            let header = [0x1f, 0x8b, 8, 0, time, 0, 0, 0, 2, 3];
            let body =
                [&header[..], b"\x2b\x2e\xcf\x2f\x4a\x01\x00\x0f\xc7\xe5\x9a\x05\x00\x00\x00"]
                    .concat();
            let digest = Content::read(&headers, &body).unwrap().digest(&ignored());
            assert_eq!(digest, Some(read("text/plain", "sword").0));
        }
    }
}
