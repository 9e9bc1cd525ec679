//! What travels in order on a channel: the opening, its verdict, the session's frames, the end.

use std::{net::SocketAddr, num::NonZeroU32, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::wire::{Reader, Writer};
use crate::message::{
    Acceptance, Close, Format, Frame, Message, Opening, Refusal, RouteTerms, Terms, Upgrade,
};

/// RFC 6455's limit on the payload of a ping, a pong or a close.
const CONTROL_PAYLOAD: usize = 125;

/// The tag of an open's field with the client's `ip:port`.
const OPEN_CLIENT: u64 = 0;
/// The tags of an accept's fields: the origin's default terms, and then those of each route.
const ACCEPT_TERMS: u64 = 0;
const ACCEPT_ROUTE: u64 = 1;
/// An empty field that turns compression on, and one with the pattern of each login route.
const ACCEPT_COMPRESS: u64 = 4;
const ACCEPT_LOGIN: u64 = 5;
/// The protocol's description, the default error's template, and the interval of the server's heartbeat.
const ACCEPT_PROTOCOL: u64 = 6;
const ACCEPT_ERROR: u64 = 7;
const ACCEPT_HEARTBEAT: u64 = 8;
/// An empty field that says that the protocol runs on Engine.IO.
const ACCEPT_ENGINE_IO: u64 = 9;
/// A field with the pattern of each kind of HTTP request that clients retry by themselves.
const ACCEPT_RETRIED: u64 = 10;

/// An item's type, numbered as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    Binary,
    Ping,
    Pong,
    Nudge,
    HalfClose,
    Close,
    Open,
    Accept,
    Refuse,
    End,
    Terms,
    DeflatedText,
    DeflatedBinary,
    FrameSize,
    /// Any other number. Such an item takes its place in the channel, and is skipped.
    Unknown = 0x1f,
}

impl Kind {
    pub fn from_code(code: u8) -> Self {
        use Kind::*;
        let all = [
            Text,
            Binary,
            Ping,
            Pong,
            Nudge,
            HalfClose,
            Close,
            Open,
            Accept,
            Refuse,
            End,
            Terms,
            DeflatedText,
            DeflatedBinary,
            FrameSize,
        ];
        all.get(usize::from(code)).copied().unwrap_or(Unknown)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    /// With its client's address, from an edge that has a certificate.
    Open(Opening, Option<SocketAddr>),
    Accept(Acceptance),
    Refuse(Refusal),
    Frame(Frame),
    /// A message's payload in the format of `permessage-deflate`.
    Deflated(Format, Bytes),
    /// The next message came in frames of at most this size.
    FrameSize(NonZeroU32),
    /// The sender has let go of the session: it sends and reads nothing more.
    End,
}

impl Item {
    pub fn encode(self) -> (Kind, Bytes) {
        let mut out = Vec::new();
        let kind = match self {
            Item::Frame(frame) => return encode_frame(frame),
            Item::Deflated(Format::Text, payload) => return (Kind::DeflatedText, payload),
            Item::Deflated(Format::Binary, payload) => return (Kind::DeflatedBinary, payload),
            Item::FrameSize(size) => {
                out.put_number(size.get());
                Kind::FrameSize
            }
            Item::End => Kind::End,
            Item::Open(opening, client) => {
                put_opening(&mut out, &opening);
                if let Some(client) = client {
                    out.put_field(OPEN_CLIENT, |out| {
                        out.put_counted(client.to_string().as_bytes())
                    });
                }
                Kind::Open
            }
            Item::Accept(Acceptance { headers, terms }) => {
                put_headers(&mut out, &headers);
                if let Some(terms) = terms {
                    put_terms(&mut out, &terms);
                }
                Kind::Accept
            }
            Item::Refuse(Refusal { status, headers, body }) => {
                out.put_number(status.as_u16());
                put_headers(&mut out, &headers);
                out.put_counted(&body);
                Kind::Refuse
            }
        };
        (kind, out.into())
    }

    /// Gives only what a socket could have given, since the peer may be hostile.
    pub fn decode(kind: Kind, bytes: Bytes) -> Option<Self> {
        let reader = &mut Reader(&bytes);
        let fits_control = bytes.len() <= CONTROL_PAYLOAD;
        Some(match kind {
            // Whether text is UTF-8 is for the game's own ends to judge.
            Kind::Text => Item::Frame(Frame::Data(Message::text(bytes))),
            Kind::DeflatedText => Item::Deflated(Format::Text, bytes),
            Kind::DeflatedBinary => Item::Deflated(Format::Binary, bytes),
            Kind::FrameSize => Item::FrameSize(NonZeroU32::new(reader.number()?.try_into().ok()?)?),
            Kind::Binary => Item::Frame(Frame::Data(Message::binary(bytes))),
            Kind::Ping => Item::Frame(Frame::Ping(fits_control.then_some(bytes)?)),
            Kind::Pong => Item::Frame(Frame::Pong(fits_control.then_some(bytes)?)),
            Kind::Nudge => Item::Frame(Frame::Nudge),
            Kind::Terms => Item::Frame(Frame::Terms(Box::new(read_terms(reader)??))),
            Kind::HalfClose => Item::Frame(Frame::HalfClose),
            Kind::Close => Item::Frame(Frame::Close(read_close(&bytes)?)),
            Kind::Open => read_open(reader)?,
            Kind::Accept => Item::Accept(read_accept(reader)?),
            Kind::Refuse => Item::Refuse(Refusal {
                status: StatusCode::from_u16(reader.number()?.try_into().ok()?).ok()?,
                headers: read_headers(reader)?,
                body: bytes.slice_ref(reader.counted()?),
            }),
            Kind::End => Item::End,
            Kind::Unknown => return None,
        })
    }
}

fn encode_frame(frame: Frame) -> (Kind, Bytes) {
    match frame {
        Frame::Data(Message { format: Format::Text, bytes, .. }) => (Kind::Text, bytes),
        Frame::Data(Message { format: Format::Binary, bytes, .. }) => (Kind::Binary, bytes),
        Frame::Ping(bytes) => (Kind::Ping, bytes),
        Frame::Pong(bytes) => (Kind::Pong, bytes),
        Frame::Nudge => (Kind::Nudge, Bytes::new()),
        Frame::Terms(terms) => {
            let mut out = Vec::new();
            put_terms(&mut out, &terms);
            (Kind::Terms, out.into())
        }
        Frame::HalfClose => (Kind::HalfClose, Bytes::new()),
        Frame::Close(Close::Plain) => (Kind::Close, Bytes::new()),
        Frame::Close(Close::Abrupt) => (Kind::Close, Bytes::from_static(&[0])),
        Frame::Close(Close::Coded { code, reason }) => {
            (Kind::Close, [&code.to_be_bytes(), reason.as_bytes()].concat().into())
        }
    }
}

fn read_close(bytes: &[u8]) -> Option<Close> {
    match bytes {
        [] => Some(Close::Plain),
        [_] => Some(Close::Abrupt),
        [high, low, reason @ ..] => (bytes.len() <= CONTROL_PAYLOAD).then_some(Close::Coded {
            code: u16::from_be_bytes([*high, *low]),
            reason: str::from_utf8(reason).ok()?.to_owned(),
        }),
    }
}

fn put_opening(out: &mut Vec<u8>, opening: &Opening) {
    match opening {
        Opening::WebSocket(Upgrade { target, headers }) => {
            out.push(0);
            out.put_counted(target.as_str().as_bytes());
            put_headers(out, headers);
        }
        Opening::Stream => out.push(1),
        Opening::Http => out.push(2),
    }
}

fn read_open(reader: &mut Reader) -> Option<Item> {
    let opening = read_opening(reader)?;
    let mut client = None;
    for (tag, mut field) in reader.fields()? {
        if tag == OPEN_CLIENT {
            client = str::from_utf8(field.counted()?).ok()?.parse().ok();
        }
    }
    Some(Item::Open(opening, client))
}

fn read_opening(reader: &mut Reader) -> Option<Opening> {
    match reader.byte()? {
        0 => Some(Opening::WebSocket(Upgrade {
            target: reader.counted()?.try_into().ok()?,
            headers: read_headers(reader)?,
        })),
        1 => Some(Opening::Stream),
        2 => Some(Opening::Http),
        _ => None,
    }
}

fn put_headers(out: &mut Vec<u8>, headers: &HeaderMap) {
    out.put_number(headers.len() as u64);
    for (name, value) in headers {
        out.put_counted(name.as_ref());
        out.put_counted(value.as_bytes());
    }
}

fn read_headers(reader: &mut Reader) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for _ in 0..reader.number()? {
        let name = HeaderName::from_bytes(reader.counted()?).ok()?;
        headers.try_append(name, HeaderValue::from_bytes(reader.counted()?).ok()?).ok()?;
    }
    Some(headers)
}

fn put_terms(out: &mut Vec<u8>, terms: &Terms) {
    out.put_field(ACCEPT_TERMS, |out| {
        put_timeout(out, terms.timeout);
        out.extend([terms.keeps_ids, terms.dedups].map(u8::from));
    });
    for (tag, is_set) in [(ACCEPT_COMPRESS, terms.compress), (ACCEPT_ENGINE_IO, terms.is_engine_io)]
    {
        if is_set {
            out.put_field(tag, |_| {});
        }
    }
    for (tag, json) in [(ACCEPT_PROTOCOL, &terms.protocol), (ACCEPT_ERROR, &terms.error)] {
        if let Some(json) = json {
            out.put_field(tag, |out| out.put_counted(json));
        }
    }
    if let Some(interval) = terms.server_heartbeat {
        out.put_field(ACCEPT_HEARTBEAT, |out| out.put_duration(interval));
    }
    for (tag, patterns) in [(ACCEPT_LOGIN, &terms.logins), (ACCEPT_RETRIED, &terms.retried)] {
        for pattern in patterns {
            out.put_field(tag, |out| out.put_counted(pattern.as_bytes()));
        }
    }
    for route in &terms.routes {
        out.put_field(ACCEPT_ROUTE, |out| {
            out.put_counted(route.pattern.as_bytes());
            put_timeout(out, route.timeout);
            out.push(route.dedups.into());
            out.put_counted(route.error.as_deref().unwrap_or_default());
        });
    }
}

fn read_accept(reader: &mut Reader) -> Option<Acceptance> {
    Some(Acceptance { headers: read_headers(reader)?, terms: read_terms(reader)? })
}

/// The outer `None` is for malformed fields, and the inner for none.
fn read_terms(reader: &mut Reader) -> Option<Option<Terms>> {
    let mut found = None::<Terms>;
    for (tag, mut field) in reader.fields()? {
        match tag {
            ACCEPT_TERMS => {
                let terms = found.get_or_insert_default();
                terms.timeout = read_timeout(&mut field)?;
                terms.keeps_ids = field.byte()? != 0;
                terms.dedups = field.byte()? != 0;
            }
            ACCEPT_COMPRESS => found.get_or_insert_default().compress = true,
            ACCEPT_ENGINE_IO => found.get_or_insert_default().is_engine_io = true,
            ACCEPT_PROTOCOL => found.get_or_insert_default().protocol = read_json(&mut field)?,
            ACCEPT_ERROR => found.get_or_insert_default().error = read_json(&mut field)?,
            ACCEPT_HEARTBEAT => {
                found.get_or_insert_default().server_heartbeat = Some(field.duration()?);
            }
            ACCEPT_LOGIN => found.get_or_insert_default().logins.push(read_pattern(&mut field)?),
            ACCEPT_RETRIED => found.get_or_insert_default().retried.push(read_pattern(&mut field)?),
            ACCEPT_ROUTE => {
                let route = RouteTerms {
                    pattern: read_pattern(&mut field)?,
                    timeout: read_timeout(&mut field)?,
                    dedups: field.byte()? != 0,
                    error: read_json(&mut field)?,
                };
                found.get_or_insert_default().routes.push(route);
            }
            _ => {}
        }
    }
    Some(found)
}

fn read_pattern(reader: &mut Reader) -> Option<String> {
    Some(str::from_utf8(reader.counted()?).ok()?.to_owned())
}

/// An empty text stands for none.
fn read_json(reader: &mut Reader) -> Option<Option<Bytes>> {
    Some(Some(Bytes::copy_from_slice(reader.counted()?)).filter(|json| !json.is_empty()))
}

/// Zero stands for never.
fn put_timeout(out: &mut Vec<u8>, timeout: Option<Duration>) {
    out.put_duration(timeout.map_or(Duration::ZERO, |time| time.max(Duration::from_millis(1))));
}

fn read_timeout(reader: &mut Reader) -> Option<Option<Duration>> {
    Some(Some(reader.duration()?).filter(|timeout| !timeout.is_zero()))
}

#[cfg(test)]
mod tests {
    use http::header::SET_COOKIE;

    use super::*;

    #[test]
    fn every_item_comes_through_unchanged() {
        let cookies = ["a=1", "b=2"].map(|text| (SET_COOKIE, HeaderValue::from_static(text)));
        let headers = HeaderMap::from_iter(cookies);
        let route = RouteTerms {
            pattern: "shop.*".into(),
            timeout: Some(Duration::from_secs(2)),
            dedups: true,
            error: Some("\"sold out\"".into()),
        };
        let terms = Some(Terms {
            timeout: None,
            dedups: false,
            keeps_ids: true,
            routes: vec![route],
            compress: true,
            logins: vec!["auth.*".into()],
            protocol: Some("{}".into()),
            error: None,
            is_engine_io: true,
            retried: vec!["POST /rpc/*".into()],
            server_heartbeat: Some(Duration::from_secs(25)),
        });
        let target = "/play?a=1&a=2".parse().unwrap();
        let frames = [
            Frame::Data(Message::text("é")),
            Frame::Data(Message::binary(vec![0xff])),
            Frame::Data(Message::text(vec![0xff])),
            Frame::Ping("1".into()),
            Frame::Pong("2".into()),
            Frame::Nudge,
            Frame::Terms(Box::new(terms.clone().unwrap())),
            Frame::HalfClose,
            Frame::Close(Close::Plain),
            Frame::Close(Close::Abrupt),
            Frame::Close(Close::Coded { code: 4400, reason: "kicked".into() }),
        ];
        let others = [
            Item::Open(Opening::WebSocket(Upgrade { target, headers: headers.clone() }), None),
            Item::Open(Opening::Stream, Some(([192, 0, 2, 7], 4000).into())),
            Item::Open(Opening::Http, None),
            Item::Accept(Acceptance::default()),
            Item::Accept(Acceptance { headers: headers.clone(), terms }),
            Item::Refuse(Refusal { status: StatusCode::UNAUTHORIZED, headers, body: "no".into() }),
            Item::Deflated(Format::Text, "a".into()),
            Item::Deflated(Format::Binary, "b".into()),
            Item::FrameSize(NonZeroU32::MAX),
            Item::End,
        ];
        for item in frames.map(Item::Frame).into_iter().chain(others) {
            let (kind, bytes) = item.clone().encode();
            assert_eq!(Kind::from_code(kind as u8), kind);
            assert_eq!(Item::decode(kind, bytes), Some(item));
        }
    }

    #[test]
    fn unknown_fields_are_skipped() {
        let terms = Some(Terms::default());
        let items = [
            Item::Open(Opening::Stream, Some(([192, 0, 2, 7], 4000).into())),
            Item::Accept(Acceptance { terms, ..Acceptance::default() }),
            Item::Refuse(Refusal {
                status: StatusCode::FORBIDDEN,
                headers: HeaderMap::new(),
                body: "no".into(),
            }),
        ];
        for item in items {
            let (kind, bytes) = item.clone().encode();
            let extended = [&bytes[..], b"\x63\x03new"].concat();
            assert_eq!(Item::decode(kind, extended.into()), Some(item));
        }
    }

    #[test]
    fn what_no_websocket_could_carry_is_malformed() {
        assert_eq!(Item::decode(Kind::FrameSize, vec![0].into()), None);
        assert_eq!(Item::decode(Kind::Ping, vec![0; 126].into()), None);
        assert_eq!(Item::decode(Kind::Open, b"\0\x01/\x01\x01a\x03b\r\n"[..].into()), None);
    }
}
