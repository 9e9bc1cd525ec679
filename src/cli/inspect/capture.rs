//! Reads captured messages: a recording, a browser's HAR file, or lines of text or hex.

use std::collections::BTreeMap;

use data_encoding::{BASE64, HEXLOWER_PERMISSIVE};
use serde::Deserialize;

use super::recording::Line;
use crate::{
    message::{Format, Message, Side},
    protocol::Protocol,
};

#[derive(Default)]
pub struct Connection {
    /// The URL has no query, since that may hold a token.
    pub url: Option<String>,
    /// Each message has its line number, or in a HAR file its position.
    pub messages: Vec<(usize, Side, Message)>,
}

pub fn parse(text: &str, protocol: &Protocol) -> Result<Vec<Connection>, String> {
    let text = text.trim_start_matches('\u{feff}');
    if text.lines().next().is_some_and(|line| serde_json::from_str::<Line>(line).is_ok()) {
        return recording(text);
    }
    let first_key = text.trim_start().strip_prefix('{').map(str::trim_start);
    if first_key.is_some_and(|key| key.starts_with("\"log\""))
        || text.contains("\"_webSocketMessages\"")
    {
        return har(text);
    }
    let mut messages = Vec::new();
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (number, line) in (1..).zip(lines.map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            let (from, content) = direction(line);
            let message = message(content, from, protocol);
            messages.push((
                number,
                from,
                message.map_err(|cause| format!("line {number}: {cause}"))?,
            ));
        }
    }
    if messages.is_empty() {
        return Err("there are no messages in it".into());
    }
    Ok(vec![Connection { url: None, messages }])
}

/// A line with no mark is the client's.
fn direction(line: &str) -> (Side, &str) {
    const ARROWS: [(Side, [&str; 4]); 2] =
        [(Side::Client, [">", "->", "→", "↑"]), (Side::Server, ["<-", "<", "←", "↓"])];
    for (side, arrows) in ARROWS {
        if let Some(rest) = arrows.iter().find_map(|arrow| line.strip_prefix(arrow)) {
            return (side, rest.trim_start());
        }
    }
    let (word, rest) = line.split_once(|c: char| c == ':' || c.is_whitespace()).unwrap_or_default();
    match word.to_lowercase().as_str() {
        "c" | "client" | "send" => (Side::Client, rest.trim_start()),
        "s" | "server" | "receive" => (Side::Server, rest.trim_start()),
        _ => (Side::Client, line),
    }
}

/// Socket.IO's `40` is not hex, so in a text protocol only a line that starts with `0x` is.
fn message(content: &str, from: Side, protocol: &Protocol) -> Result<Message, String> {
    let lower = content.to_ascii_lowercase();
    let digits = lower.replace("0x", "").replace("\\x", "");
    let digits = digits.replace(|c: char| c.is_whitespace() || ",:-".contains(c), "");
    let looks_like_hex =
        !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let is_binary = protocol.is_binary(from);
    if is_binary
        || lower.starts_with("0x")
        || (looks_like_hex && protocol.format() != Some(Format::Text))
    {
        let bytes = HEXLOWER_PERMISSIVE.decode(digits.as_bytes());
        return bytes
            .map(Message::binary)
            .map_err(|_| "expected bytes in hex, two digits for each".into());
    }
    // Nobody types a delimiter such as a line feed or 0x1e.
    let delimiter = protocol.delimiter();
    let content = content.as_bytes().strip_suffix(delimiter).unwrap_or(content.as_bytes());
    Ok(Message::text([content, delimiter].concat()))
}

fn recording(text: &str) -> Result<Vec<Connection>, String> {
    let mut connections = BTreeMap::<u64, Connection>::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let damaged = || format!("line {number} is not as `tideover record` wrote it");
        let line: Line = serde_json::from_str(line).map_err(|_| damaged())?;
        let connection = connections.entry(line.connection).or_default();
        connection.messages.push((number, line.side(), line.message().ok_or_else(damaged)?));
        connection.url = connection.url.take().or(line.path);
    }
    Ok(connections.into_values().collect())
}

#[derive(Deserialize)]
struct Har {
    log: Log,
}

#[derive(Deserialize)]
struct Log {
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    request: Request,
    #[serde(rename = "_webSocketMessages")]
    frames: Option<Vec<Frame>>,
}

#[derive(Deserialize)]
struct Request {
    url: String,
}

#[derive(Deserialize)]
struct Frame {
    #[serde(rename = "type")]
    direction: String,
    opcode: Option<i32>,
    data: String,
}

fn har(text: &str) -> Result<Vec<Connection>, String> {
    let har: Har =
        serde_json::from_str(text).map_err(|error| format!("not a HAR file: {error}"))?;
    let mut connections = Vec::new();
    for Entry { request, frames } in har.log.entries {
        let url = request.url.split('?').next().unwrap_or_default();
        let mut messages = Vec::new();
        for (number, frame) in (1..).zip(frames.unwrap_or_default()) {
            let from = if frame.direction == "send" { Side::Client } else { Side::Server };
            let message = match frame.opcode {
                Some(1) | None => Message::text(frame.data),
                Some(2) => (BASE64.decode(frame.data.as_bytes()).map(Message::binary))
                    .map_err(|_| format!("binary message {number} of {url} is not in base64"))?,
                Some(_) => continue,
            };
            messages.push((number, from, message));
        }
        if !messages.is_empty() {
            connections.push(Connection { url: Some(url.into()), messages });
        }
    }
    if connections.is_empty() {
        return Err("this HAR file has no WebSocket messages: record it in Chrome or Edge, with \
                    the Network panel open before the game connects"
            .into());
    }
    Ok(connections)
}
