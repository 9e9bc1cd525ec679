//! The client's messages that have been received and not yet admitted.

use std::time::Duration;

use web_time::Instant;

use super::{
    calls::{Calls, Incoming},
    context::Context,
    packets::is_request,
    undelivered,
};
use crate::{
    message::{Failure, Message, Outcome, Reason, Side},
    protocol::{GROWTH_BURST, Piece},
};

/// A few packed bytes can take megabytes of work to read. This paces that work to 10 MB a second.
const TIME_PER_UNPACKED_BYTE: Duration = Duration::from_nanos(100);

/// Whether the client's next message can be admitted now.
#[derive(PartialEq, Eq)]
pub(super) enum Readiness {
    Ready,
    Waiting,
}

#[derive(Debug)]
pub(super) struct ClientInput {
    /// The codec may hold messages. The client is not read again until it holds none.
    has_unread: bool,
    /// The next of them, if it had to wait for something.
    waiting: Option<Box<Piece>>,
    heard_at: Instant,
    /// When the codec began to count the growth of unpacked bodies.
    growth_since: Instant,
}

impl ClientInput {
    pub fn new(now: Instant) -> Self {
        Self { has_unread: false, waiting: None, heard_at: now, growth_since: now }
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

    /// Until when the next message has to wait for the unpacking of earlier ones.
    pub fn paused_until(&self, cx: &Context) -> Option<Instant> {
        let growth = u32::try_from(cx.codec.growth()).unwrap_or(u32::MAX);
        (cx.codec.growth() > GROWTH_BURST)
            .then(|| self.growth_since + TIME_PER_UNPACKED_BYTE * growth)
    }

    /// Ends a pause whose time is up, and says whether the next message may be admitted.
    pub fn pace(&mut self, cx: &mut Context) -> Readiness {
        match self.paused_until(cx) {
            Some(until) if cx.now < until => return Readiness::Waiting,
            Some(_) => {
                self.growth_since = cx.now;
                cx.codec.reset_growth();
            }
            None => {}
        }
        Readiness::Ready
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

    /// Answers the requests that were received and will now never be admitted.
    pub fn refuse_all(&mut self, calls: &mut Calls, cx: &mut Context) {
        while let Ok(Some(piece)) = self.next(cx) {
            let requests = piece.packets().iter().filter(|packet| is_request(packet));
            let is_batch = matches!(piece, Piece::Batch { .. });
            let batch = if is_batch { calls.open_batch(requests.clone().count()) } else { None };
            for packet in requests.cloned() {
                let route = cx.route_of(&packet);
                // Its record was never looked up, so an earlier copy may have run. If its fields
                // cannot be read, neither can its route be known.
                let may_be_copy = cx.rules.dedups(&route) || cx.check_fields(&packet).is_err();
                let outcome = if may_be_copy { Outcome::Unknown } else { Outcome::NotExecuted };
                let failure = Failure { cause: cx.closing.cause(), outcome };
                calls.refuse(Incoming { packet, route, batch, sequence_number: None }, failure, cx);
            }
            let packets = piece.packets().iter().cloned();
            undelivered::report(Side::Server, packets, Outcome::NotExecuted, cx);
        }
        calls.flush(cx);
    }

    /// Lets the backlog of a client that is back pass its rate limits.
    pub fn credit_outage(&self, cx: &mut Context) {
        // The outage began before it was noticed.
        let silence = (cx.now - self.heard_at).min(cx.rules.hold);
        cx.player.state().record_outage(silence, cx.now);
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
