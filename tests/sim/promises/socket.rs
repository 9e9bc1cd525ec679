//! A connection as the game sees it: whole messages, with pings and the closing handshake answered.

use std::time::Instant;

use bytes::{Bytes, BytesMut};
use tideover::message::{Close, Frame, Message};

use super::plug::Plug;

pub struct Socket {
    pub plug: Plug,
    /// On a stream, what has been read and not yet heard.
    lines: Option<BytesMut>,
}

pub enum Heard {
    Message(Bytes),
    Pong,
    End(Close),
}

impl Socket {
    pub fn new(plug: Plug, is_stream: bool) -> Self {
        Self { plug, lines: is_stream.then(BytesMut::new) }
    }

    pub fn say(&self, now: Instant, text: impl Into<String>) {
        let end = if self.lines.is_some() { "\n" } else { "" };
        self.plug.send(now, Frame::Data(Message::text(text.into() + end)));
    }

    pub fn hear(&mut self, now: Instant) -> Option<Heard> {
        loop {
            if let Some(lines) = &mut self.lines
                && let Some(end) = memchr::memchr(b'\n', lines)
            {
                return Some(Heard::Message(lines.split_to(end + 1).freeze().slice(..end)));
            }
            match (self.plug.receive(now)?, &mut self.lines) {
                (Frame::Data(chunk), Some(lines)) => lines.extend_from_slice(&chunk.bytes),
                (Frame::Data(message), None) => return Some(Heard::Message(message.bytes)),
                (Frame::Ping(payload), _) => self.plug.send(now, Frame::Pong(payload)),
                (Frame::Pong(_), _) => return Some(Heard::Pong),
                (end, _) => {
                    let close = if let Frame::Close(close) = end { close } else { Close::Plain };
                    self.plug.send(now, Frame::Close(close.clone()));
                    return Some(Heard::End(close));
                }
            }
        }
    }
}
