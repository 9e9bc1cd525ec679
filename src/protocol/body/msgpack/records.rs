//! Turns the records of the msgpackr library, in which Colyseus's clients send objects, into maps.
//!
//! The first object with a given set of keys is written as the extension `d4 72 ID`, a list of the
//! keys, and then the values. Later ones in the same message are the byte `ID` and the values.

use memchr::memmem;
use rmp::encode::write_map_len;

use super::{head, open, skip};

const DEFINITION: [u8; 2] = [0xd4, 0x72];
/// This form has an id of two bytes. No client sends it by default, so it is not expanded.
const WIDE_DEFINITION: [u8; 2] = [0xd5, 0x72];
/// The ids are 64 bytes from this one on. Each is an ordinary number until it is defined.
const FIRST_ID: u8 = 0x40;
const MAX_DEPTH: usize = 1024;

#[derive(Clone, Copy)]
struct Keys<'a> {
    count: u32,
    bytes: &'a [u8],
}

/// A record whose values are being copied.
struct OpenRecord<'a> {
    remaining_keys: &'a [u8],
    /// How many values follow the record in the maps and lists around it.
    values_after: u64,
}

/// Whether a body defines a record, in any form that msgpackr reads.
pub fn occur_in(body: &[u8]) -> bool {
    let forms = [DEFINITION, WIDE_DEFINITION];
    if forms.iter().all(|form| memmem::find(body, form).is_none()) {
        return false;
    }
    // The same two bytes can also be part of another value.
    let (mut rest, mut values_left) = (body, 1u64);
    while values_left > 0 && !forms.iter().any(|form| rest.starts_with(form)) {
        let Some(head) = head(rest) else { return false };
        rest = rest.get(head.width.saturating_add(head.data)..).unwrap_or_default();
        values_left = (values_left - 1).saturating_add(head.children);
    }
    values_left > 0
}

/// Writes the body in plain MessagePack. Fails if it is malformed, or once `out` is over `limit`.
pub fn expand(mut body: &[u8], limit: usize, out: &mut Vec<u8>) -> Option<()> {
    let mut definitions = [None; 64];
    let mut open_records = Vec::<OpenRecord>::new();
    let mut values_left = 1u64;
    while out.len() <= limit && open_records.len() <= MAX_DEPTH {
        if values_left > 0 {
            values_left -= 1;
            if let Some(Keys { count, bytes }) = take_record(&mut body, &mut definitions) {
                write_map_len(out, count).ok()?;
                open_records.push(OpenRecord { remaining_keys: bytes, values_after: values_left });
                values_left = 0;
            } else {
                let head = head(body)?;
                out.extend(body.split_off(..head.width.checked_add(head.data)?)?);
                values_left = values_left.checked_add(head.children)?;
            }
        } else if let Some(record) = open_records.pop_if(|it| it.remaining_keys.is_empty()) {
            values_left = record.values_after;
        } else if let Some(OpenRecord { remaining_keys: keys, .. }) = open_records.last_mut() {
            out.extend(keys.split_off(..skip(keys, 0)?)?);
            values_left = 1;
        } else {
            return body.is_empty().then_some(());
        }
    }
    None
}

/// If a record starts here, consumes all that is in front of its values.
fn take_record<'a>(body: &mut &'a [u8], definitions: &mut [Option<Keys<'a>>]) -> Option<Keys<'a>> {
    let is_definition = body.starts_with(&DEFINITION);
    let (id, mut rest) = body.strip_prefix(&DEFINITION).unwrap_or(body).split_first()?;
    let definition = definitions.get_mut(usize::from(id.checked_sub(FIRST_ID)?))?;
    if is_definition {
        let (false, count, width) = open(rest)? else { return None };
        let list = rest.split_off(..skip(rest, 0)?)?;
        *definition = Some(Keys { count, bytes: &list[width..] });
    }
    definition.inspect(|_| *body = rest)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::from_json;

    fn expand(body: &[u8], limit: usize) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        super::expand(body, limit, &mut out).map(|()| out)
    }

    #[test]
    fn a_definition_inside_a_string_is_none() {
        assert!(!super::occur_in(b"\x91\xa2\xd4\x72"));
        assert!(super::occur_in(b"\x92\xa2\xd4\x72\xd4\x72\x40\x90"));
    }

    #[test]
    fn records_become_maps_at_any_depth() {
        let body = b"\xd4\x72\x40\x92\xa1a\xa1b\x93\xd4\x72\x41\x91\xa1n\x01\x41\xcc\xc8\x42\xd4\x72\x42\x90";
        let mut plain = Vec::new();
        from_json(&json!({ "a": [{ "n": 1 }, { "n": 200 }, 0x42], "b": {} }), &mut plain).unwrap();
        assert_eq!(expand(body, plain.len()), Some(plain.clone()));
        assert_eq!(expand(&plain, plain.len()), Some(plain.clone()));
        assert_eq!(expand(body, plain.len() - 1), None);
        // A cut just behind the first or the last `d4 72 ID` leaves an ordinary extension.
        for end in 4..body.len() - 1 {
            assert_eq!(expand(&body[..end], usize::MAX), None, "{end}");
        }
    }
}
