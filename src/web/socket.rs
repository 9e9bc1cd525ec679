//! The game's end of a session, which does what a browser does below its `WebSocket` class: it
//! answers pings and echoes a close.

use std::collections::VecDeque;

use web_time::Instant;

use super::runtime::Runtime;
use crate::{
    host::{Effect, Event, SessionIo},
    link::{ChannelId, Channels},
    message::{Close, Compression, Format, Frame, Message, PeerEvent, Reason, Side},
    session::Session,
};

/// The codes that RFC 6455 sets aside for a close with no code, and for no close at all.
const NO_STATUS: u16 = 1005;
const ABNORMAL: u16 = 1006;

pub struct GameSocket {
    runtime: Runtime,
    /// What the session has yet to read.
    input: VecDeque<Frame>,
    /// The bytes of the game's messages that have not reached the link.
    buffered: usize,
    compression: Compression,
    has_sent_close: bool,
    is_closed: bool,
}

impl GameSocket {
    pub fn new(runtime: Runtime) -> Self {
        Self {
            runtime,
            input: VecDeque::new(),
            buffered: 0,
            compression: Compression::Plain,
            has_sent_close: false,
            is_closed: false,
        }
    }

    /// A browser compresses every message if the server agrees to its one extension.
    pub fn open(&mut self, subprotocol: &str, extensions: &str) {
        if !extensions.is_empty() {
            self.compression = Compression::Compressed;
        }
        self.runtime.opened(subprotocol, extensions);
    }

    pub fn send(&mut self, message: Message) {
        self.buffered += message.bytes.len();
        self.push(Frame::Data(Message { compression: self.compression, ..message }));
    }

    pub fn close(&mut self, close: Close) {
        self.push(Frame::Close(close));
        self.has_sent_close = true;
    }

    pub fn buffered_amount(&self) -> usize {
        self.buffered
    }

    /// The session holds nothing for the link. It may have answered some messages by itself.
    pub fn handle_drained(&mut self) {
        if self.input.is_empty() {
            self.buffered = 0;
        }
    }

    pub fn handle_close(&mut self, close: Close) {
        if !std::mem::replace(&mut self.is_closed, true) {
            match &close {
                Close::Plain => self.runtime.closed(NO_STATUS, ""),
                Close::Coded { code, reason } => self.runtime.closed(*code, reason),
                Close::Abrupt => self.runtime.closed(ABNORMAL, ""),
            }
            self.close(close);
        }
    }

    fn push(&mut self, frame: Frame) {
        if !self.has_sent_close {
            self.input.push_back(frame);
        }
    }

    fn receive(&mut self, frame: Frame) {
        match frame {
            _ if self.is_closed => {}
            Frame::Data(message) if message.format == Format::Binary => {
                self.runtime.receive_binary(&message.bytes);
            }
            Frame::Data(message) => match str::from_utf8(&message.bytes) {
                Ok(text) => self.runtime.receive_text(text),
                Err(_) => {
                    self.is_closed = true;
                    self.runtime.failed();
                    self.close(Reason::InvalidPayload.into());
                }
            },
            Frame::Ping(payload) => self.push(Frame::Pong(payload)),
            Frame::Close(close) => self.handle_close(close),
            Frame::Pong(_) | Frame::Nudge | Frame::Terms(_) | Frame::HalfClose => {}
        }
    }

    /// Whether the session has something to read.
    pub fn has_input(&self) -> bool {
        !self.input.is_empty()
    }
}

/// The two sides of the session during one turn.
pub struct Sides<'a> {
    pub socket: &'a mut GameSocket,
    pub channels: &'a mut Channels,
    pub channel: ChannelId,
    pub now: Instant,
}

impl SessionIo for Sides<'_> {
    fn read(&mut self, from: Side, wants_frames: bool, _: &Session) -> Option<PeerEvent> {
        match from {
            Side::Client => self.socket.input.pop_front_if(|_| wants_frames).map(PeerEvent::Frame),
            Side::Server => self.channels.poll_event(self.channel, wants_frames),
        }
    }

    fn poll_writable(&mut self, to: Side) -> bool {
        to == Side::Client || self.channels.poll_room(self.channel)
    }

    fn write(&mut self, to: Side, frame: Frame) {
        if to == Side::Client {
            return self.socket.receive(frame);
        }
        if let Frame::Data(message) = &frame {
            self.socket.buffered = self.socket.buffered.saturating_sub(message.bytes.len());
        }
        self.channels.send(self.now, self.channel, frame);
    }

    fn flush(&mut self, side: Side) -> bool {
        side == Side::Client || self.channels.is_flushed(self.channel)
    }

    /// A page has nowhere to file the messages that were never confirmed.
    fn close(&mut self, side: Side) -> Vec<Message> {
        match side {
            Side::Client => self.socket.handle_close(Close::Abrupt),
            Side::Server => self.channels.release(self.channel),
        }
        Vec::new()
    }

    /// An edge's session needs no store, and a page keeps no metrics.
    fn execute(&mut self, _: Effect, _: &Session) {}

    fn poll_event(&mut self) -> Option<Event> {
        None
    }

    fn has_spare_memory(&self) -> bool {
        true
    }
}
