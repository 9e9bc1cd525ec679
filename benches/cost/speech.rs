//! What the players and the server say to each other.

use anyhow::{Context, Result};
use memchr::memmem;
use serde::Deserialize;
use tideover::message::Format;
use tokio_tungstenite::tungstenite::Message;

use crate::rig::dialects::{DIALECTS, Dialect, Wrap};
use crate::rig::game::{self, Call, Padding};

/// Stands before the id in a dialect's payload, so that the server need not read the dialect.
const MARK: &str = "call#";
const ID_DIGITS: usize = 10;
/// Makes a dialect's messages about as long as the game's.
const FILLER: &str = "abcdefghijklmnopqrstuvwxyzabcdefghijklmnopqrstuvwxyz";

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "String")]
pub enum Speech {
    /// The JSON-RPC of [`game`].
    #[default]
    Game,
    Dialect(&'static Dialect),
}

impl Speech {
    pub fn preset(self) -> &'static str {
        match self {
            Self::Game => "json-rpc",
            Self::Dialect(dialect) => dialect.preset,
        }
    }

    pub fn request(self, call: Call, size: usize, padding: &Padding) -> Message {
        match self {
            Self::Game => call.request(size, padding),
            Self::Dialect(dialect) => say(dialect.request, call.id),
        }
    }

    pub fn reply(self, request: Message) -> Option<Message> {
        let Self::Dialect(dialect) = self else {
            return Call::read(&request).map(|_| game::reply(request));
        };
        let request = request.into_data();
        let digits = &request[memmem::find(&request, MARK.as_bytes())? + MARK.len()..][..ID_DIGITS];
        Some(say(dialect.reply, str::from_utf8(digits).ok()?.parse().ok()?))
    }

    pub fn answers(self, reply: &Message, call: Call) -> bool {
        match self {
            Self::Game => Call::read(reply) == Some(call),
            Self::Dialect(dialect) => *reply == say(dialect.reply, call.id),
        }
    }
}

impl TryFrom<String> for Speech {
    type Error = anyhow::Error;

    fn try_from(name: String) -> Result<Self> {
        let dialect = DIALECTS.iter().find(|dialect| dialect.name == name);
        dialect.map(Self::Dialect).with_context(|| format!("there is no dialect {name}"))
    }
}

fn say(wrap: Wrap, id: u32) -> Message {
    let message = wrap(id, &format!(r#"{{"state":"{MARK}{id:0ID_DIGITS$}{FILLER}"}}"#));
    match message.format {
        Format::Text => Message::Text(message.bytes.try_into().expect("text is UTF-8")),
        Format::Binary => Message::Binary(message.bytes),
    }
}
