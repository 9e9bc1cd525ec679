//! The game's messages.

use serde::{Deserialize, Serialize};

pub const HELLO: &str = r#"{"hello":1}"#;
pub const BEAT: &str = r#"{"beat":1}"#;
pub const BEAT_ANSWER: &str = r#"{"beat":2}"#;
/// The error that means "it did not happen".
pub const TRY_AGAIN: i64 = -32001;
pub const KICKED: u16 = 4400;
/// How many items come before the reply to a `Watch`.
pub const ITEMS: u64 = 3;

/// Each has a route of its own in the configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Method {
    Login,
    Logout,
    Act,
    Buy,
    Draw,
    Tap,
    Gift,
    Watch,
    Look,
    Save,
    Note,
    Chat,
    Trade,
    Shout,
    Battle,
    Spend,
    Move,
    News,
    Spot,
    Glow,
}

/// Any message, as far as the game reads it.
#[derive(Debug, Deserialize)]
pub struct Words<'a> {
    pub id: Option<u64>,
    pub method: Option<Method>,
    pub params: Option<Params>,
    pub result: Option<Success>,
    #[serde(borrow)]
    pub error: Option<Error<'a>>,
    pub seq: Option<u64>,
    /// Of a stream: the run, and the item's number.
    pub item: Option<(u64, u64)>,
    /// Of a numbered message: the stream, and the number in it.
    pub n: Option<(usize, u64)>,
}

/// Players number their wishes alike, so their requests differ only by where they come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Params {
    pub wish: usize,
    pub price: u64,
    pub seen: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// In a login, and in what the durable outbox keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub account: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Success {
    pub account: usize,
    pub run: u64,
    pub price: u64,
    pub diamonds: u64,
}

#[derive(Debug, Deserialize)]
pub struct Error<'a> {
    /// Only in the sidecar's.
    #[serde(borrow)]
    pub data: Option<Details<'a>>,
}

#[derive(Debug, Deserialize)]
pub struct Details<'a> {
    pub reason: &'a str,
    pub outcome: &'a str,
}

/// The members of a batch, or the one message.
pub fn read(text: &str) -> Vec<Words<'_>> {
    let members = if text.starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::from_str(text).map(|words| vec![words])
    };
    members.unwrap_or_else(|error| panic!("promise 4: {text} arrived, and {error}"))
}

pub fn json(value: impl Serialize) -> String {
    serde_json::to_string(&value).unwrap()
}

/// A numbered message in a spelling that no serializer would keep. Some need many fragments. Some
/// are of no known kind, and some are the server's requests or the client's replies.
pub fn numbered(method: Method, stream: usize, number: u64) -> String {
    let padding = "x".repeat(if number.is_multiple_of(23) { 9000 } else { 0 });
    let kind = match (method, number % 7) {
        (Method::Move | Method::News, 3) => r#""other":0"#.to_owned(),
        (Method::Move, 5) => format!(r#""id":{}"#, number % 24),
        (Method::News, 5) => format!(r#""id":{},"method":"News""#, number % 24),
        _ => format!(r#""method" :"{method:?}""#),
    };
    format!(r#"{{ "n":[{stream} ,{number}],"odd":[ 1.50,"\u0041{padding}"],{kind}}}"#)
}

pub fn envelope(kind: &str, id: &str, payload: Option<&str>) -> String {
    let (name, payload) = payload.map_or(("", ""), |payload| (r#","payload":"#, payload));
    [r#"{"type":""#, kind, r#"","id":""#, id, "\"", name, payload, "}"].concat()
}

/// The id of an envelope, and its payload unless it is an ACK or a NACK.
pub fn open_envelope(text: &str) -> Option<(&str, Option<&str>)> {
    let (_kind, rest) = text.strip_prefix(r#"{"type":""#)?.split_once('"')?;
    let (id, rest) = rest.strip_prefix(r#","id":""#)?.split_once('"')?;
    Some((id, rest.strip_suffix('}')?.strip_prefix(r#","payload":"#)))
}
