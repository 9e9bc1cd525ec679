//! One session on a link: an ordered, reliable stream of items each way, and how it ends.

mod inbox;
mod outbox;

use std::{net::SocketAddr, time::Instant};

pub use inbox::Arrival;
use inbox::Inbox;
use outbox::Outbox;

use super::{
    envelope::{FRAGMENT, Fragment},
    item::{Item, Kind},
};
use crate::message::{Close, Frame, Message, Opening, PeerEvent, Reason};

/// The credit, in fragments, that a reader who keeps up grants: 1 MB of full ones.
const WINDOW: u64 = 1024;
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
    pub client: Option<SocketAddr>,
    /// It is past the cap on sessions, and exists only to be refused.
    pub is_surplus: bool,
    /// It stands in a queue of channels with something to send.
    pub is_queued: bool,
    /// Its session found no room, and waits to be woken.
    pub wants_room: bool,
    /// Its session has yet to hear of an outage that is already over.
    pub owes_away: bool,
    /// Once the link is lost, what its session sent that the peer never confirmed.
    pub unconfirmed: Option<Vec<Message>>,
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
            is_queued: false,
            wants_room: false,
            owes_away: false,
            unconfirmed: None,
            is_stream: false,
            is_cut: false,
            has_sent_close: false,
            was_told_away: false,
            failure: None,
        }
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
        self.note_opening(&item);
        let (kind, mut bytes) = item.encode();
        self.has_sent_close |= matches!(kind, Kind::Close | Kind::Refuse);
        while self.is_stream && kind == Kind::Binary && bytes.len() > STREAM_ITEM {
            self.outbox.push(kind, bytes.split_to(STREAM_ITEM));
        }
        self.outbox.push(kind, bytes);
    }

    pub fn receive(&mut self, sequence: u64, fragment: Fragment<&[u8]>, limit: usize) -> Arrival {
        if self.is_cut {
            return Arrival::Duplicate;
        }
        let data_limit = if self.is_stream { limit.max(OTHER_LIMIT) } else { limit };
        let arrival = self.inbox.insert(sequence, fragment, (data_limit, OTHER_LIMIT));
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
        let item = Item::decode(kind, bytes).inspect(|item| self.note_opening(item));
        Some(item.ok_or_else(|| self.reject()))
    }

    pub fn poll_event(&mut self, reading: bool, is_away: bool) -> Option<PeerEvent> {
        let is_away =
            std::mem::take(&mut self.owes_away) && !self.was_told_away || is_away && !self.is_cut;
        if is_away != self.was_told_away && (!self.is_cut || self.inbox.has_close()) {
            self.was_told_away = is_away;
            return Some(if is_away { PeerEvent::Away } else { PeerEvent::Back });
        }
        if !reading {
            return self.failure.filter(|_| !self.inbox.has_close()).map(PeerEvent::Failed);
        }
        Some(match self.read()? {
            Ok(Item::Frame(frame)) => PeerEvent::Frame(frame),
            Ok(Item::End) => PeerEvent::Frame(Frame::Close(Close::Abrupt)),
            Ok(Item::Open(..) | Item::Accept(_) | Item::Refuse(_)) => {
                PeerEvent::Failed(self.reject())
            }
            Err(reason) => PeerEvent::Failed(reason),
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
            self.inbox.discard_all();
            self.send(Item::End);
        }
    }

    /// Whether a session still holds it, and may yet hear from the peer.
    pub fn is_live(&self) -> bool {
        self.owner == Owner::Session && !self.is_cut
    }

    pub fn is_unknown_to_peer(&self) -> bool {
        self.outbox.is_untouched() && self.inbox.is_untouched()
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
        self.inbox.held() + self.outbox.held()
    }

    /// The memory that it takes, unless a session counts that as its own.
    pub fn unowned_bytes(&self) -> usize {
        if self.owner == Owner::Session { 0 } else { size_of::<Self>() + self.buffered_bytes() }
    }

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
    fn reject(&mut self) -> Reason {
        self.inbox.discard_all();
        self.fail(Reason::Malformed);
        Reason::Malformed
    }

    fn note_opening(&mut self, item: &Item) {
        if let Item::Open(opening, _) = item {
            self.is_stream = !matches!(opening, Opening::WebSocket(_));
        }
    }
}
