//! All the channels of a link: first as their sessions see them, and then as a path does.

mod seen;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use http::StatusCode;
use seen::SeenChannelIds;
use web_time::Instant;

use super::{
    Features,
    channel::{Arrival, Channel, Owner},
    envelope::{ChannelId, FRAGMENT, Fragment, Piece, piece_size},
    item::Item,
};
#[cfg(feature = "server")]
use crate::message::Opening;
use crate::message::{Acceptance, Frame, Message, PeerEvent, Reason, Refusal};

/// Sessions past the cap that may be waiting to hear their refusal. Any more are not answered.
const MAX_SURPLUS: usize = 1024;
/// An origin holds this many messages of the largest size for one link...
const HELD_MESSAGES: usize = 16;
/// ...and at least this many bytes.
const MIN_HELD: usize = 64 * 1024 * 1024;

/// A fragment is not cut shorter than this to fill a packet.
const MIN_CUT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A game's ordinary messages, for which delay is what counts.
    Light,
    Bulk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceId {
    Fragment(ChannelId, u64),
    /// With the limit that it grants.
    Credit(ChannelId, u64),
}

/// A piece that is to be sent.
pub struct Outgoing {
    pub id: PieceId,
    pub size: usize,
    pub is_resend: bool,
    /// The fragments of its channel that would wait if it were lost.
    pub held_up: usize,
}

/// What one end takes from the other.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The size of a WebSocket message.
    pub message: usize,
    /// The sessions that an origin takes on one link.
    pub sessions: usize,
}

/// A session whose id is not known here counts as dead: always ready, and silent.
#[derive(Debug)]
pub struct Channels {
    all: BTreeMap<ChannelId, Box<Channel>>,
    pub limits: Limits,
    /// What the two ends agreed on for the present or last carrier.
    pub features: Features,
    /// Only an origin has this.
    seen: Option<SeenChannelIds>,
    /// On an origin, the channels whose opening is whole.
    pending_opens: BTreeSet<ChannelId>,
    /// The channels with something to send, by class.
    light: VecDeque<ChannelId>,
    bulk: VecDeque<ChannelId>,
    owed_credit: BTreeSet<ChannelId>,
    woken: BTreeSet<ChannelId>,
    /// The bytes in all inboxes.
    held: usize,
    unowned: usize,
    surplus: usize,
    /// The unsent bytes that a channel may have and still take a frame. Zero while nothing moves.
    allowance: usize,
    is_away: bool,
}

impl Channels {
    /// The session's next event. With `reading` false its frames are kept back, and earn no credit.
    pub fn poll_event(&mut self, id: ChannelId, reading: bool) -> Option<PeerEvent> {
        let (is_away, limit) = (self.is_away, self.limits.message);
        self.update(id, |channel| channel.poll_event(reading, is_away, limit))?
    }

    /// Says whether a frame would leave promptly. If not, the session is woken when one would.
    pub fn poll_room(&mut self, id: ChannelId) -> bool {
        self.all.get_mut(&id).is_none_or(|channel| {
            channel.wants_room = !channel.has_room(self.allowance);
            !channel.wants_room
        })
    }

    pub fn send(&mut self, now: Instant, id: ChannelId, frame: Frame) {
        self.update(id, |channel| channel.send_frame(now, frame));
    }

    /// False from a `Close` until the peer has it, or never will. The session is woken then.
    pub fn is_flushed(&self, id: ChannelId) -> bool {
        self.all.get(&id).is_none_or(|channel| !channel.is_closing())
    }

    pub fn has_unconfirmed(&self, id: ChannelId) -> bool {
        self.all.get(&id).is_some_and(|channel| match &channel.unconfirmed {
            Some(messages) => !messages.is_empty(),
            None => !channel.outbox.messages().is_empty(),
        })
    }

    /// The session's messages that the peer has not confirmed, or never will.
    pub fn take_unconfirmed(&mut self, id: ChannelId) -> Vec<Message> {
        let Some(channel) = self.all.get_mut(&id) else { return Vec::new() };
        channel.unconfirmed.take().unwrap_or_else(|| channel.outbox.messages())
    }

    /// The session is over. What it sent is still delivered, then `Close::Abrupt` if it sent none.
    pub fn release(&mut self, id: ChannelId) {
        self.update(id, Channel::release);
    }

    /// A session that may have an event, room or a verdict that it did not have before.
    pub fn poll_woken(&mut self) -> Option<ChannelId> {
        self.woken.pop_first()
    }

    /// How many turns on the path the channels are waiting for.
    pub fn traffic(&self) -> usize {
        self.light.len() + self.bulk.len() + self.owed_credit.len()
    }

    /// The sessions that are open or lingering.
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// Whether no session is open or lingering.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The memory that a session's channel holds.
    pub fn buffered_bytes(&self, id: ChannelId) -> usize {
        self.get(id).map_or(0, Channel::buffered_bytes)
    }

    /// The memory of the channels that no session answers for: those not yet open, and lingering.
    pub fn unowned_bytes(&self) -> usize {
        self.unowned
    }

    pub(super) fn on_edge(limits: Limits) -> Self {
        Self {
            all: BTreeMap::new(),
            limits,
            features: Features::NONE,
            seen: None,
            pending_opens: BTreeSet::new(),
            light: VecDeque::new(),
            bulk: VecDeque::new(),
            owed_credit: BTreeSet::new(),
            woken: BTreeSet::new(),
            held: 0,
            unowned: 0,
            surplus: 0,
            allowance: 0,
            is_away: false,
        }
    }

    #[cfg(feature = "server")]
    pub(super) fn on_origin(limits: Limits) -> Self {
        Self { seen: Some(SeenChannelIds::default()), ..Self::on_edge(limits) }
    }

    /// Starts a session on an edge, or starts afresh one that has received nothing.
    pub(super) fn open(&mut self, now: Instant, id: ChannelId, opening: Item) {
        self.all.insert(id, Box::new(Channel::new(now, Owner::Session)));
        self.update(id, |channel| channel.send(opening));
    }

    /// Adds the channel of a session whose opening the peer has, or will get, by another way.
    pub(super) fn add_opened(&mut self, now: Instant, id: ChannelId) {
        if let Some(seen) = &mut self.seen {
            seen.insert(id.0);
        }
        let mut channel = Channel::new(now, Owner::Session);
        channel.was_opened_outside = true;
        self.all.insert(id, Box::new(channel));
    }

    pub(super) fn poll_verdict(&mut self, id: ChannelId) -> Option<Result<Acceptance, Refusal>> {
        Some(match self.update(id, Channel::read)?? {
            Ok(Item::Accept(acceptance)) => Ok(acceptance),
            Ok(Item::Refuse(refusal)) => Err(refusal),
            Ok(_) => Err(unavailable("the origin dropped the session")),
            Err(reason) => Err(unavailable(reason.label())),
        })
    }

    /// A session that the edge has opened. It is owed a verdict.
    #[cfg(feature = "server")]
    pub(super) fn poll_opening(&mut self) -> Option<(ChannelId, Opening)> {
        loop {
            let id = self.pending_opens.pop_first()?;
            let opening = self.update(id, |channel| {
                match channel.read() {
                    Some(Ok(Item::Open(..))) if channel.is_surplus => {
                        channel.send(Item::Refuse(unavailable("too many sessions on this link")));
                    }
                    Some(Ok(Item::Open(opening, client))) if !channel.is_cut() => {
                        (channel.owner, channel.client) = (Owner::Session, client);
                        return Some(opening);
                    }
                    _ => {}
                }
                channel.release();
                None
            });
            if let Some(Some(opening)) = opening {
                return Some((id, opening));
            }
        }
    }

    #[cfg(feature = "server")]
    pub(super) fn answer(&mut self, id: ChannelId, verdict: Result<Acceptance, Refusal>) {
        self.update(id, |channel| channel.send(verdict.map_or_else(Item::Refuse, Item::Accept)));
    }

    pub(super) fn get(&self, id: ChannelId) -> Option<&Channel> {
        self.all.get(&id).map(Box::as_ref)
    }

    pub(super) fn wake(&mut self, id: ChannelId) {
        self.woken.insert(id);
    }

    pub(super) fn is_away(&self) -> bool {
        self.is_away
    }

    pub(super) fn set_state(&mut self, allowance: usize, is_away: bool) {
        if is_away != self.is_away || self.allowance == 0 && allowance > 0 {
            self.woken.extend(self.all.keys());
        }
        (self.allowance, self.is_away) = (allowance, is_away);
    }

    pub(super) fn tell_past_absence(&mut self) {
        self.all.values_mut().for_each(|channel| channel.owes_away = true);
        self.woken.extend(self.all.keys());
    }

    /// The link is lost, and every session with it.
    pub(super) fn cut_all(&mut self, reason: Reason) {
        self.update_all(|channel| channel.lose(reason));
        self.woken.extend(self.all.keys());
    }

    fn update_all(&mut self, change: impl Fn(&mut Channel)) {
        for id in Vec::from_iter(self.all.keys().copied()) {
            self.update(id, &change);
        }
    }

    /// Every change to a channel goes through here, which keeps the queues and counts in step.
    fn update<T>(&mut self, id: ChannelId, change: impl FnOnce(&mut Channel) -> T) -> Option<T> {
        let channel = self.all.get_mut(&id)?;
        let (held, unowned, old_news) =
            (channel.inbox.held(), channel.unowned_bytes(), channel.news());
        let result = change(channel);
        self.held = self.held - held + channel.inbox.held();
        self.unowned = self.unowned - unowned + channel.unowned_bytes();

        if channel.is_finished() {
            self.held -= channel.inbox.held();
            self.unowned -= channel.unowned_bytes();
            self.surplus -= usize::from(channel.is_surplus);
            self.all.remove(&id);
            return Some(result);
        }
        if channel.inbox.grant() {
            self.owed_credit.insert(id);
        }
        if !channel.is_queued && channel.outbox.can_send() {
            channel.is_queued = true;
            if channel.outbox.is_bulk() { &mut self.bulk } else { &mut self.light }.push_back(id);
        }
        let has_room = channel.wants_room && channel.has_room(self.allowance);
        channel.wants_room &= !has_room;
        if channel.owner == Owner::Awaited {
            self.pending_opens.extend((channel.news() != 0).then_some(id));
        } else if has_room || channel.news() & !old_news != 0 {
            self.woken.insert(id);
        }
        Some(result)
    }
}

/// The path's side: what came in, which piece goes next, and what became of it.
impl Channels {
    pub(super) fn handle_credit(&mut self, id: ChannelId, limit: u64) {
        self.update(id, |channel| channel.outbox.handle_credit(limit));
    }

    pub(super) fn handle_fragment(
        &mut self,
        now: Instant,
        id: ChannelId,
        sequence: u64,
        fragment: Fragment<&[u8]>,
    ) -> Arrival {
        if self.seen.as_mut().is_some_and(|seen| seen.insert(id.0)) {
            self.admit(now, id);
        }
        let limit = self.limits.message;
        let most_held = limit.saturating_mul(HELD_MESSAGES).max(MIN_HELD);
        let is_full = self.seen.is_some() && self.held > most_held;
        let arrival = self.update(id, |channel| {
            // A session that holds nothing is not to blame, and its messages pass.
            if is_full && channel.inbox.held() > 0 {
                channel.inbox.discard_all();
                channel.fail(Reason::Overloaded);
            }
            channel.receive(sequence, fragment, limit)
        });
        arrival.unwrap_or(Arrival::Duplicate)
    }

    fn admit(&mut self, now: Instant, id: ChannelId) {
        let mut channel = Channel::new(now, Owner::Awaited);
        channel.is_surplus = self.all.len() - self.surplus >= self.limits.sessions;
        if !channel.is_surplus || self.surplus < MAX_SURPLUS {
            self.surplus += usize::from(channel.is_surplus);
            self.unowned += channel.unowned_bytes();
            self.all.insert(id, Box::new(channel));
        }
    }

    /// Whether any channel is waiting for a turn in this class.
    pub(super) fn has_waiting(&self, class: Class) -> bool {
        match class {
            Class::Light => !self.light.is_empty() || !self.owed_credit.is_empty(),
            Class::Bulk => !self.bulk.is_empty(),
        }
    }

    /// About how many bytes of pieces the first few channels with small messages have yet to send.
    pub(super) fn light_backlog(&self) -> usize {
        let waiting = self.light.iter().take(32).filter_map(|&id| self.get(id));
        waiting.map(|channel| channel.outbox.backlog()).sum()
    }

    /// The next piece of a class, if it fits in `room` bytes. A new fragment is cut to make a piece
    /// of `fill` bytes at most. Channels take turns.
    pub(super) fn take(&mut self, class: Class, fill: usize, room: usize) -> Option<Outgoing> {
        while let (Class::Light, Some(&id)) = (class, self.owed_credit.first()) {
            let size = Some(piece_size(id, u64::MAX, 0)).filter(|&size| size <= room)?;
            self.owed_credit.pop_first();
            if let Some(limit) = self.get(id).and_then(|channel| channel.inbox.credit.unacked()) {
                let id = PieceId::Credit(id, limit);
                return Some(Outgoing { id, size, is_resend: false, held_up: 1 });
            }
        }
        loop {
            let queue = if class == Class::Light { &mut self.light } else { &mut self.bulk };
            let id = *queue.front()?;
            let next = self.all.get(&id).and_then(|channel| {
                let is_in_class = class == Class::Bulk || !channel.outbox.is_bulk();
                let header = piece_size(id, channel.outbox.upcoming(), FRAGMENT) - FRAGMENT;
                let cut = fill.saturating_sub(header).clamp(MIN_CUT, FRAGMENT);
                let (sequence, length) = channel.outbox.peek(cut).filter(|_| is_in_class)?;
                Some((sequence, length, piece_size(id, sequence, length)))
            });
            if next.is_some_and(|(.., size)| size > room) {
                return None;
            }
            queue.pop_front();
            let outgoing = self.update(id, |channel| {
                channel.is_queued = false;
                let (sequence, length, size) = next?;
                let (is_resend, held_up) = (channel.outbox.take(length), channel.outbox.held_up());
                Some(Outgoing { id: PieceId::Fragment(id, sequence), size, is_resend, held_up })
            });
            if let Some(Some(outgoing)) = outgoing {
                return Some(outgoing);
            }
        }
    }

    /// A lost fragment to probe a silent path with.
    pub(super) fn first_lost(&self) -> Option<PieceId> {
        let lost = |&id| Some(PieceId::Fragment(id, self.get(id)?.outbox.oldest_lost()?));
        self.light.iter().find_map(lost)
    }

    /// `None` once the piece is no longer needed.
    pub(super) fn piece(&self, id: PieceId) -> Option<Piece<'_>> {
        Some(match id {
            PieceId::Fragment(channel, sequence) => {
                let fragment = self.get(channel)?.outbox.get(sequence)?;
                Piece::Fragment { channel, sequence, fragment }
            }
            PieceId::Credit(channel, limit) => {
                self.get(channel)?.inbox.credit.unacked().filter(|&newest| newest == limit)?;
                Piece::Credit { channel, limit }
            }
        })
    }

    pub(super) fn handle_sent(&mut self, piece: PieceId, packet: u64) {
        let (PieceId::Fragment(id, number) | PieceId::Credit(id, number)) = piece;
        let Some(channel) = self.all.get_mut(&id) else { return };
        match piece {
            PieceId::Fragment(..) => channel.outbox.handle_sent(number, packet),
            PieceId::Credit(..) => channel.inbox.credit.handle_sent(packet),
        }
    }

    pub(super) fn handle_acked(&mut self, piece: PieceId) {
        match piece {
            PieceId::Fragment(id, sequence) => {
                self.update(id, |channel| channel.outbox.handle_acked(sequence))
            }
            PieceId::Credit(id, limit) => {
                self.update(id, |channel| channel.inbox.credit.handle_acked(limit))
            }
        };
    }

    /// Says whether the piece will be resent.
    pub(super) fn handle_lost(&mut self, piece: PieceId, packet: u64) -> bool {
        match piece {
            PieceId::Fragment(id, sequence) => {
                self.update(id, |channel| channel.outbox.handle_lost(sequence, packet))
                    == Some(true)
            }
            PieceId::Credit(id, _) => {
                self.get(id).is_some_and(|channel| channel.inbox.credit.was_last_in(packet))
                    && self.owed_credit.insert(id)
            }
        }
    }

    /// Nothing is known of what an earlier carrier delivered.
    pub(super) fn resend_all(&mut self) {
        self.update_all(|channel| channel.outbox.resend_all());
        self.owed_credit.extend(self.all.keys());
    }
}

/// The answer to a client whose session the link could not open.
pub(super) fn unavailable(why: &str) -> Refusal {
    Refusal {
        status: StatusCode::SERVICE_UNAVAILABLE,
        headers: http::HeaderMap::new(),
        body: format!("tideover: {why}\n").into(),
    }
}
