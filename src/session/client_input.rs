//! The client's messages that have been received and not yet admitted.

use web_time::Instant;

use super::{context::Context, undelivered};
use crate::{
    message::{Message, Outcome, Reason, Side},
    protocol::Piece,
};

#[derive(Debug)]
pub(super) struct ClientInput {
    /// The codec may hold messages. The client is not read again until it holds none.
    has_unread: bool,
    /// The next of them, if it had to wait for something.
    waiting: Option<Box<Piece>>,
    heard_at: Instant,
}

impl ClientInput {
    pub fn new(now: Instant) -> Self {
        Self { has_unread: false, waiting: None, heard_at: now }
    }

    /// When the client last sent a frame of any kind.
    pub fn heard_at(&self) -> Instant {
        self.heard_at
    }

    pub fn note_heard(&mut self, now: Instant) {
        self.heard_at = now;
    }

    pub fn feed(&mut self, message: Message, cx: &mut Context) {
        cx.codec.feed(Side::Client, message);
        self.has_unread = true;
    }

    pub fn has_unread(&self) -> bool {
        self.has_unread
    }

    pub fn next(&mut self, cx: &mut Context) -> Result<Option<Piece>, Reason> {
        if let Some(piece) = self.waiting.take() {
            return Ok(Some(*piece));
        }
        let piece = cx.codec.next(Side::Client)?;
        self.has_unread &= piece.is_some();
        Ok(piece)
    }

    /// Makes a piece the next one again.
    pub fn put_back(&mut self, piece: Piece) {
        self.waiting = Some(Box::new(piece));
    }

    pub fn bytes(&self) -> usize {
        self.waiting.as_ref().map_or(0, |piece| piece.memory_bytes())
    }

    pub fn waiting(&self) -> Option<&Piece> {
        self.waiting.as_deref()
    }

    /// Forgets what a lost connection sent, which would otherwise pass for the next one's.
    pub fn discard(&mut self, cx: &mut Context) {
        while let Ok(Some(piece)) = self.next(cx) {
            let packets = piece.packets().iter().cloned();
            undelivered::report(Side::Server, packets, Outcome::NotExecuted, cx);
        }
        cx.codec.discard(Side::Client);
        self.has_unread = false;
    }

    /// Takes all that is unread as one message, for another session to read.
    pub fn take_all(&mut self, cx: &mut Context) -> Option<Message> {
        let mut messages = Vec::new();
        while let Ok(Some(piece)) = self.next(cx) {
            messages.push(match piece {
                Piece::One(packet) => packet.message,
                Piece::Batch { whole, .. } => whole,
            });
        }
        messages.extend(cx.codec.remainder(Side::Client));
        let bytes: Vec<u8> = messages.iter().flat_map(|message| &message.bytes).copied().collect();
        Some(messages.first()?.with_bytes(bytes))
    }
}
