//! Scans and edits JSON. The container being listed is checked in full. Inside its values only strings and brackets
//! are followed, with a counter, so depth costs no stack and cannot be used to slip past a rule.

mod skip;

use std::borrow::Cow;

use super::{Key, Member, splice};
use crate::protocol::{Value, path::Segment, value::Scalar};

pub fn scan<'a>(json: &'a [u8], mut visit: impl FnMut(Member<'a>)) -> Option<()> {
    let open = skip_space(json, 0);
    let close = match json.get(open)? {
        b'{' => b'}',
        b'[' => b']',
        _ => return None,
    };
    let mut at = skip_space(json, open + 1);
    let mut position = 0;
    while *json.get(at)? != close {
        if position > 0 {
            at = skip_past(json, at, b',')?;
        }
        let start = at;
        let mut key = Key::Position(position);
        if close == b'}' {
            if *json.get(at)? != b'"' {
                return None;
            }
            let (end, escaped) = skip_string(json, at)?;
            let name =
                if escaped { unescape(&json[at..end]) } else { json[at + 1..end - 1].into() };
            key = Key::Name(name);
            at = skip_past(json, skip_space(json, end), b':')?;
        }
        let end = skip_value(json, at)?;
        visit(Member { key, start, value: at..end });
        at = skip_space(json, end);
        position += 1;
    }
    (skip_space(json, at + 1) == json.len()).then_some(())
}

pub fn is_array(json: &[u8]) -> bool {
    json.get(skip_space(json, 0)) == Some(&b'[')
}

#[inline]
pub fn decode(value: &[u8]) -> Scalar<'_> {
    let decoded = match value {
        [b'0'..=b'9', ..] if value.len() < 19 && value.iter().all(u8::is_ascii_digit) => {
            // This is the usual id, so it is read without 128-bit arithmetic.
            let number = value.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
            Some(Scalar::Int(number.into()))
        }
        b"null" => Some(Scalar::Null),
        b"true" => Some(Scalar::Bool(true)),
        b"false" => Some(Scalar::Bool(false)),
        [b'"', text @ .., b'"'] if !text.contains(&b'\\') => {
            str::from_utf8(text).ok().map(|text| Scalar::Text(text.into()))
        }
        [b'"', ..] => serde_json::from_slice(value).ok().map(|text| Scalar::Text(Cow::Owned(text))),
        [b'{' | b'[', ..] => None,
        _ => str::from_utf8(value).ok().and_then(|digits| digits.parse().ok()).map(Scalar::Int),
    };
    decoded.unwrap_or(Scalar::Raw(value.into()))
}

pub fn decode_key(member: &[u8]) -> Option<Scalar<'_>> {
    Some(decode(&member[..skip_value(member, 0)?]))
}

/// Spells a fraction, list or object as a server that parsed it would give it back.
pub fn normalize(raw: &[u8]) -> Option<Value> {
    /// This builds a tree, so it is done only for what is small enough to be an id or a key.
    const MAX_BYTES: usize = 1024;
    if raw.len() > MAX_BYTES {
        return None;
    }
    let parsed: serde_json::Value = serde_json::from_slice(raw).ok()?;
    Some(match parsed.as_f64() {
        Some(number) if number.fract() == 0.0 && number.abs() < 1e38 => Value::Int(number as i128),
        _ => Value::Raw(parsed.to_string().into_bytes().into()),
    })
}

pub fn encode(value: &Scalar) -> Vec<u8> {
    match value {
        Scalar::Null => b"null".into(),
        Scalar::Text(text) => quote(text).into(),
        Scalar::Raw(raw) if skip_value(raw, 0) == Some(raw.len()) => raw.to_vec(),
        Scalar::Raw(_) => quote(&value.to_text()).into(),
        Scalar::Bool(_) | Scalar::Int(_) => value.to_text().into(),
    }
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Adds a key to an object, or the next item to a list.
pub fn append(container: &[u8], key: &Segment, value: &[u8]) -> Option<Vec<u8>> {
    let mut count = 0;
    scan(container, |_| count += 1)?;
    let mut member = Vec::from(if count == 0 { "" } else { "," });
    if !is_array(container) {
        member.extend(quote(&key.name).bytes().chain([b':']));
    } else if key.number != Some(count) {
        return None;
    }
    member.extend(value);
    let close = container.trim_ascii_end().len() - 1;
    Some(splice(container, close..close, &member))
}

/// Takes out every member with this key, and a comma with each.
pub fn remove(container: &[u8], key: &Key) -> Option<Vec<u8>> {
    let mut copied = skip_space(container, skip_space(container, 0) + 1);
    let mut out = container.get(..copied)?.to_vec();
    let mut kept_any = false;
    scan(container, |member| {
        if member.key != *key {
            out.extend(&container[if kept_any { copied } else { member.start }..member.value.end]);
            kept_any = true;
        }
        copied = member.value.end;
    })?;
    out.extend(&container[copied..]);
    Some(out)
}

fn unescape(quoted: &[u8]) -> Cow<'_, [u8]> {
    if !quoted.contains(&b'\\') {
        return quoted[1..quoted.len() - 1].into();
    }
    serde_json::from_slice(quoted).map_or(quoted.into(), |text: String| text.into_bytes().into())
}

fn skip_space(json: &[u8], mut at: usize) -> usize {
    while matches!(json.get(at), Some(b' ' | b'\t' | b'\n' | b'\r')) {
        at += 1;
    }
    at
}

fn skip_past(json: &[u8], at: usize, mark: u8) -> Option<usize> {
    (*json.get(at)? == mark).then(|| skip_space(json, at + 1))
}

#[inline(always)]
fn skip_value(json: &[u8], at: usize) -> Option<usize> {
    let rest = json.get(at..)?;
    let word = |word: &[u8]| rest.starts_with(word).then_some(at + word.len());
    match rest.first()? {
        b'"' => skip_string(json, at).map(|(end, _)| end),
        b'{' | b'[' => skip::end_of_value(rest).map(|length| at + length),
        b't' => word(b"true"),
        b'f' => word(b"false"),
        b'n' => word(b"null"),
        b'-' | b'0'..=b'9' => {
            let in_number =
                |byte: &&u8| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E');
            Some(at + rest.iter().take_while(in_number).count())
        }
        _ => None,
    }
}

/// The end of the string that opens at `at`, and whether it may have escapes.
#[inline(always)]
fn skip_string(json: &[u8], at: usize) -> Option<(usize, bool)> {
    match skip::short_text(json.get(at + 1..)?) {
        Some(length) => Some((at + length + 2, false)),
        None => Some((at + skip::end_of_value(&json[at..])?, true)),
    }
}
