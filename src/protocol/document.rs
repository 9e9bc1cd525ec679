//! A JSON or MessagePack value outside any message, such as an HTTP body, and the one spelling by
//! which two such values are compared.

use smallvec::SmallVec;

use super::{
    FieldPath, Value,
    body::{Body, json},
    path::Location,
    value::Scalar,
};

/// Sorting takes several times a body's size in memory, so a larger one counts byte for byte.
pub(super) const MAX_SORTED_BYTES: usize = 1 << 20;
/// What lies deeper counts byte for byte.
const MAX_SORTED_DEPTH: u8 = 16;
/// No MessagePack value starts with this byte, so it sets punctuation apart from values.
const MSGPACK_UNUSED: u8 = 0xc1;

#[derive(Clone, Copy)]
pub struct Document<'a> {
    encoding: Body,
    bytes: &'a [u8],
}

impl<'a> Document<'a> {
    /// `None` unless the bytes are an object or a list.
    pub fn json(bytes: &'a [u8]) -> Option<Self> {
        Self::new(Body::Json, bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))
    }

    pub fn msgpack(bytes: &'a [u8]) -> Option<Self> {
        Self::new(Body::Msgpack, bytes)
    }

    fn new(encoding: Body, bytes: &'a [u8]) -> Option<Self> {
        encoding.scan(bytes, |_| {}).map(|()| Self { encoding, bytes })
    }

    /// A null counts as absent.
    pub fn field(self, path: &FieldPath) -> Option<Value> {
        let value = self.encoding.normalize(self.encoding.decode(self.raw(path)?)?);
        match (value, path.mask) {
            (Scalar::Null, _) => None,
            (value, Some(mask)) => Some(Value::Int(value.as_int()? & i128::from(mask))),
            (value, None) => Some(value.into_owned()),
        }
    }

    /// The document with its keys in order, and without spacing and the `ignored` fields. `None`
    /// if it is too large for that.
    pub fn canonical(self, ignored: &[FieldPath]) -> Option<Vec<u8>> {
        if self.bytes.len() > MAX_SORTED_BYTES {
            return None;
        }
        let left_out: Vec<_> = ignored.iter().filter_map(|path| self.raw(path)).collect();
        let mut canonical = Vec::with_capacity(self.bytes.len());
        write_canonical(self.encoding, self.bytes, &left_out, &mut canonical);
        Some(canonical)
    }

    fn raw(self, path: &FieldPath) -> Option<&'a [u8]> {
        let Location::Body(segments) = &path.location else { return None };
        self.encoding.find(self.bytes, segments)
    }
}

/// `left_out` are slices of `body`. Stored records depend on the form that this writes.
pub(super) fn write_canonical(encoding: Body, body: &[u8], left_out: &[&[u8]], out: &mut Vec<u8>) {
    write_sorted(encoding, body, MAX_SORTED_DEPTH, left_out, out);
}

fn write_sorted(encoding: Body, value: &[u8], depth: u8, left_out: &[&[u8]], out: &mut Vec<u8>) {
    let mut members = SmallVec::<[(&[u8], &[u8]); 8]>::new();
    let is_container = depth > 0
        && encoding
            .scan(value, |member| {
                let mut key = &value[member.start..member.value.start];
                if encoding.is_json() {
                    key = key.trim_ascii_end();
                    key = key.strip_suffix(b":").unwrap_or(key).trim_ascii_end();
                }
                members.push((key, &value[member.value]));
            })
            .is_some();
    if !is_container {
        return out.extend(value);
    }
    members.retain(|(_, value)| !left_out.iter().any(|other| std::ptr::eq(*other, *value)));
    // The sort is stable: a list's items, whose keys are empty, keep their order.
    members.sort_by_key(|(key, _)| *key);
    let (escape, is_list): (&[u8], _) = match encoding {
        Body::Msgpack => (&[MSGPACK_UNUSED], matches!(value[0], 0x90..=0x9f | 0xdc | 0xdd)),
        _ => (&[], json::is_array(value)),
    };
    out.extend(escape.iter().chain(if is_list { b"[" } else { b"{" }));
    for (key, value) in members {
        out.extend(key);
        write_sorted(encoding, value, depth - 1, left_out, out);
        out.push(b',');
    }
    out.extend(escape.iter().chain(b"]"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_keys_spacing_and_ignored_fields_make_no_difference() {
        let ignored = ["/meta/try".parse().unwrap()];
        let json = |text: &str| Document::json(text.as_bytes()).unwrap().canonical(&ignored);
        let first = json(r#"{"a":[1,2],"meta":{}}"#);
        assert_eq!(first, json("\u{feff}{ \"meta\" : {\"try\": 2},\n \"a\": [1, 2] }"));
        assert_ne!(first, json(r#"{"a":[2,1],"meta":{}}"#));

        let msgpack = |bytes: &[u8]| Document::msgpack(bytes).unwrap().canonical(&[]);
        assert_eq!(msgpack(b"\x82\xa1a\x01\xa1b\x02"), msgpack(b"\x82\xa1b\x02\xa1a\x01"));
        assert_ne!(msgpack(b"\x91\x80"), msgpack(b"\x91\x90"));
    }
}
