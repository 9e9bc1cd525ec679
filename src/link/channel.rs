//! One session on a link: an ordered, reliable stream of items each way, and how it ends.

mod inbox;
mod outbox;

use std::{net::SocketAddr, num::NonZeroU32};

use web_time::Instant;

pub use inbox::Arrival;
use inbox::Inbox;
use outbox::Outbox;

use super::{
    envelope::{FRAGMENT, Fragment},
    item::{Item, Kind},
};
use crate::{
    compression::{Agreement, Contexts},
    message::{Acceptance, Close, Frame, Message, Opening, PeerEvent, Reason, Side},
};

/// A byte stream is cut into items of this size, since its receiver gains nothing by waiting.
const STREAM_ITEM: usize = 16 * FRAGMENT;
/// The cap on an opening, a verdict or an item of a byte stream.
const OTHER_LIMIT: usize = 1024 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// On an origin, the opening has not all arrived.
    Awaited,
    Session,
    /// The session has let go. The channel lingers until the peer has all that was sent.
    Released,
}

#[derive(Debug)]
pub struct Channel {
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub owner: Owner,
    /// On an origin, where the edge says that its client is.
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    pub client: Option<SocketAddr>,
    /// It is past the cap on sessions, and exists only to be refused.
    pub is_surplus: bool,
    /// Its opening went by another way than the link, so both ends know of it from the start.
    pub was_opened_outside: bool,
    /// It stands in a queue of channels with something to send.
    pub is_queued: bool,
    /// Its session found no room, and waits to be woken.
    pub wants_room: bool,
    /// Its session has yet to hear of an outage that is already over.
    pub owes_away: bool,
    /// Once the link is lost, what its session sent that the peer never confirmed.
    pub unconfirmed: Option<Vec<Message>>,
    /// Set by the origin's verdict, if the session's messages are compressed.
    contexts: Option<Box<Contexts>>,
    /// What the peer has said of the next message to be read.
    next_frame_size: Option<NonZeroU32>,
    is_stream: bool,
    /// The peer has let go or the link is lost, so nothing more is sent.
    is_cut: bool,
    has_sent_close: bool,
    was_told_away: bool,
    failure: Option<Reason>,
}

impl Channel {
    pub fn new(now: Instant, owner: Owner) -> Self {
        Self {
            inbox: Inbox::default(),
            outbox: Outbox::new(now),
            owner,
            client: None,
            is_surplus: false,
            was_opened_outside: false,
            is_queued: false,
            wants_room: false,
            owes_away: false,
            unconfirmed: None,
            contexts: None,
            next_frame_size: None,
            is_stream: false,
            is_cut: false,
            has_sent_close: false,
            was_told_away: false,
            failure: None,
        }
    }

    pub fn send_frame(&mut self, now: Instant, frame: Frame) {
        match frame {
            Frame::Data(mut message) if !self.is_cut && !self.has_sent_close => {
                while self.is_stream && message.bytes.len() > STREAM_ITEM {
                    let part = message.bytes.split_to(STREAM_ITEM);
                    self.send_message(now, message.with_bytes(part));
                }
                self.send_message(now, message);
            }
            frame => {
                self.outbox.meter(now, frame.payload_len());
                self.send(Item::Frame(frame));
            }
        }
    }

    fn send_message(&mut self, now: Instant, mut message: Message) {
        let payload = self.contexts.as_mut().and_then(|it| it.deflater.deflate(&message));
        self.outbox.meter(now, payload.as_ref().unwrap_or(&message.bytes).len());
        if let Some(size) = message.largest_frame
            && !self.is_stream
        {
            self.send(Item::FrameSize(size));
        }
        let Some(payload) = payload else { return self.send(Item::Frame(Frame::Data(message))) };
        let (kind, payload) = Item::Deflated(message.format, payload).encode();
        message.deflated = None;
        self.outbox.push_compressed(kind, payload, message);
    }

    pub fn send(&mut self, item: Item) {
        if self.is_cut || self.has_sent_close && item != Item::End {
            if let (Some(unconfirmed), Item::Frame(Frame::Data(late))) =
                (&mut self.unconfirmed, item)
            {
                unconfirmed.push(late);
            }
            return;
        }
        self.note_opening(&item, Side::Server);
        let (kind, bytes) = item.encode();
        self.has_sent_close |= matches!(kind, Kind::Close | Kind::Refuse);
        self.outbox.push(kind, bytes);
    }

    pub fn receive(&mut self, sequence: u64, fragment: Fragment<&[u8]>, limit: usize) -> Arrival {
        if self.is_cut {
            return Arrival::Duplicate;
        }
        let arrival = self.inbox.insert(sequence, fragment, (self.data_limit(limit), OTHER_LIMIT));
        if self.inbox.has_end() {
            self.lose(Reason::Malformed);
        }
        arrival.unwrap_or_else(|reason| {
            self.fail(reason);
            Arrival::InOrder
        })
    }

    /// The next item. Once none will come, why not.
    pub fn read(&mut self) -> Option<Result<Item, Reason>> {
        let Some((kind, bytes)) = self.inbox.pop() else {
            return self.failure.map(Err);
        };
        let item = Item::decode(kind, bytes).inspect(|item| self.note_opening(item, Side::Client));
        Some(item.ok_or_else(|| self.reject(Reason::Malformed)))
    }

    pub fn poll_event(&mut self, reading: bool, is_away: bool, limit: usize) -> Option<PeerEvent> {
        let is_away =
            std::mem::take(&mut self.owes_away) && !self.was_told_away || is_away && !self.is_cut;
        if is_away != self.was_told_away && (!self.is_cut || self.inbox.has_close()) {
            self.was_told_away = is_away;
            return Some(if is_away { PeerEvent::Away } else { PeerEvent::Back });
        }
        if !reading {
            return self.failure.filter(|_| !self.inbox.has_close()).map(PeerEvent::Failed);
        }
        Some(self.read_frame(limit)?.map_or_else(PeerEvent::Failed, PeerEvent::Frame))
    }

    /// Messages are inflated only here, so that those which wait take no more than they did to send.
    fn read_frame(&mut self, limit: usize) -> Option<Result<Frame, Reason>> {
        let limit = self.data_limit(limit);
        let message = loop {
            match (self.read()?, &mut self.contexts) {
                (Ok(Item::FrameSize(size)), _) => self.next_frame_size = Some(size),
                (Ok(Item::Frame(Frame::Data(message))), _) => break Ok(message),
                (Ok(Item::Deflated(format, payload)), Some(contexts)) => {
                    break contexts.inflater.inflate(format, payload, limit);
                }
                (Ok(Item::Frame(frame)), _) => return Some(Ok(frame)),
                (Ok(Item::End), _) => return Some(Ok(Frame::Close(Close::Abrupt))),
                (Ok(_), _) => break Err(Reason::Malformed),
                (Err(reason), _) => return Some(Err(reason)),
            }
        };
        let largest_frame = self.next_frame_size.take();
        Some(match message {
            Ok(message) => Ok(Frame::Data(Message { largest_frame, ..message })),
            Err(reason) => Err(self.reject(reason)),
        })
    }

    /// Ends the session for the peer's fault, and tells the peer why.
    pub fn fail(&mut self, reason: Reason) {
        self.failure = Some(reason);
        self.inbox.discard_the_rest();
        self.send(Item::Frame(Frame::Close(reason.into())));
    }

    /// Nothing more will pass either way. `reason` is told unless the last frame has arrived.
    pub fn cut(&mut self, reason: Reason) {
        self.is_cut = true;
        self.failure.get_or_insert(reason);
        self.inbox.discard_the_rest();
        self.outbox.clear();
    }

    /// As [`Channel::cut`], and keeps what the peer will now never confirm.
    pub fn lose(&mut self, reason: Reason) {
        if !self.is_cut {
            self.unconfirmed = Some(self.outbox.messages());
        }
        self.cut(reason);
    }

    pub fn release(&mut self) {
        if self.owner == Owner::Session && self.is_unknown_to_peer() {
            self.cut(Reason::SessionLost);
        }
        if self.owner != Owner::Released {
            self.owner = Owner::Released;
            self.contexts = None;
            self.inbox.discard_all();
            self.send(Item::End);
        }
    }

    /// Whether a session still holds it, and may yet hear from the peer.
    pub fn is_live(&self) -> bool {
        self.owner == Owner::Session && !self.is_cut
    }

    pub fn is_unknown_to_peer(&self) -> bool {
        !self.was_opened_outside && self.outbox.is_untouched() && self.inbox.is_untouched()
    }

    pub fn has_room(&self, allowance: usize) -> bool {
        self.is_cut || self.has_sent_close || self.outbox.has_room(allowance)
    }

    /// Whether the session has closed, and the peer has yet to confirm all that it sent.
    pub fn is_closing(&self) -> bool {
        self.has_sent_close && !self.outbox.is_drained()
    }

    /// The things that its session may be waiting for, one bit each.
    pub fn news(&self) -> u8 {
        u8::from(self.inbox.has_unread())
            | u8::from(self.failure.is_some()) << 1
            | u8::from(self.has_sent_close && !self.is_closing()) << 2
    }

    pub fn buffered_bytes(&self) -> usize {
        let contexts = self.contexts.as_ref().map_or(0, |contexts| contexts.memory());
        self.inbox.held() + self.outbox.held() + contexts
    }

    /// The memory that it takes, unless a session counts that as its own.
    pub fn unowned_bytes(&self) -> usize {
        if self.owner == Owner::Session { 0 } else { size_of::<Self>() + self.buffered_bytes() }
    }

    #[cfg(feature = "server")]
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    pub fn is_released(&self) -> bool {
        self.owner == Owner::Released
    }

    pub fn is_finished(&self) -> bool {
        self.is_released() && self.outbox.is_drained()
    }

    /// What follows a malformed item is not delivered, since that would leave a gap.
    fn reject(&mut self, reason: Reason) -> Reason {
        self.inbox.discard_all();
        self.fail(reason);
        reason
    }

    fn data_limit(&self, message_limit: usize) -> usize {
        if self.is_stream { message_limit.max(OTHER_LIMIT) } else { message_limit }
    }

    /// Learns from an opening or its verdict how messages travel. The end that sends the verdict
    /// plays the server's `side`, and the end that reads it the client's.
    fn note_opening(&mut self, item: &Item, side: Side) {
        match item {
            Item::Open(opening, _) => self.is_stream = !matches!(opening, Opening::WebSocket(_)),
            Item::Accept(acceptance) if self.owner == Owner::Session => {
                self.contexts = contexts_for(acceptance, side);
            }
            _ => {}
        }
    }
}

/// A game that negotiates compression has chosen what to compress and how, and the link follows it.
fn contexts_for(acceptance: &Acceptance, side: Side) -> Option<Box<Contexts>> {
    match Agreement::read(&acceptance.headers) {
        Ok(Some(agreement)) => Some(Contexts::agreed(agreement, side)),
        _ if acceptance.terms.as_ref()?.compress => Some(Contexts::for_all_messages()),
        _ => None,
    }
}
