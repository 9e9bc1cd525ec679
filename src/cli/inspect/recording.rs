//! The capture that `tideover record` writes: one line of JSON for each message.

use std::time::Duration;

use data_encoding::HEXLOWER_PERMISSIVE;
use serde::{Deserialize, Serialize};

use crate::message::{Format, Message, Side};

#[derive(Deserialize, Serialize)]
pub struct Line {
    pub connection: u64,
    /// The first line of a WebSocket has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The time since the connection opened, from which a reader can tell a heartbeat's interval.
    ms: u64,
    from: Sender,
    #[serde(flatten)]
    content: Content,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Sender {
    Client,
    Server,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Hex(String),
}

impl Line {
    pub fn new(
        connection: u64,
        path: Option<String>,
        age: Duration,
        from: Side,
        message: &Message,
    ) -> Self {
        let from = match from {
            Side::Client => Sender::Client,
            Side::Server => Sender::Server,
        };
        let content = match message.format {
            Format::Text => Content::Text(String::from_utf8_lossy(&message.bytes).into_owned()),
            Format::Binary => Content::Hex(HEXLOWER_PERMISSIVE.encode(&message.bytes)),
        };
        Self { connection, path, ms: age.as_millis() as u64, from, content }
    }

    pub fn side(&self) -> Side {
        match self.from {
            Sender::Client => Side::Client,
            Sender::Server => Side::Server,
        }
    }

    /// `None` if its hex is not valid.
    pub fn message(&self) -> Option<Message> {
        match &self.content {
            Content::Text(text) => Some(Message::text(text.clone())),
            Content::Hex(hex) => {
                HEXLOWER_PERMISSIVE.decode(hex.as_bytes()).ok().map(Message::binary)
            }
        }
    }
}
