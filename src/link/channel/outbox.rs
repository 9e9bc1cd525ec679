//! Cuts a channel's items into fragments, numbers them, and keeps them until they are acked.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use web_time::Instant;

use crate::{
    link::{
        envelope::{FRAGMENT, Fragment, WINDOW},
        give_back,
        item::Kind,
    },
    message::Message,
};

/// A channel that sends more than this at once, or more than `LIGHT_RATE` for long, carries bulk
/// data: it yields to the others, is paced, and gets no copies.
const LIGHT_BURST: usize = 12 * 1024;
/// In bytes a second: twice what 60 snapshots of a full packet each come to.
const LIGHT_RATE: f64 = 128.0 * 1024.0;
/// An item's share of a packet's headers, so that empty ones count too.
const OVERHEAD: usize = 8;

#[derive(Debug)]
struct Unacked {
    fragment: Fragment<Bytes>,
    /// The last packet that carried it. Only that one's loss calls for a resend.
    packet: u64,
    /// On the last fragment of a compressed message, that message.
    plain: Option<Box<Message>>,
}

#[derive(Debug)]
pub struct Outbox {
    unsent: VecDeque<(Kind, Bytes, Option<Box<Message>>)>,
    unsent_size: usize,
    /// The bytes of the messages that are kept beside their compressed items.
    plain_size: usize,
    /// The fragments from number `first` on. An acked one leaves a hole until those before it go.
    sent: VecDeque<Option<Unacked>>,
    first: u64,
    lost: BTreeSet<u64>,
    limit: u64,
    /// A leaky bucket of the bytes pushed.
    level: usize,
    level_at: Instant,
    is_bulk: bool,
}

impl Outbox {
    pub fn new(now: Instant) -> Self {
        Self {
            unsent: VecDeque::new(),
            unsent_size: 0,
            plain_size: 0,
            sent: VecDeque::new(),
            first: 0,
            lost: BTreeSet::new(),
            limit: WINDOW,
            level: 0,
            level_at: now,
            is_bulk: false,
        }
    }

    pub fn push(&mut self, kind: Kind, bytes: Bytes) {
        self.unsent_size += bytes.len() + OVERHEAD;
        self.unsent.push_back((kind, bytes, None));
    }

    /// Keeps `plain` until the item is acked, since [`Outbox::messages`] could not inflate it.
    pub fn push_compressed(&mut self, kind: Kind, bytes: Bytes, plain: Message) {
        self.unsent_size += bytes.len() + OVERHEAD;
        self.plain_size += plain.bytes.len();
        self.unsent.push_back((kind, bytes, Some(Box::new(plain))));
    }

    /// Takes note of `size` bytes that are about to be pushed, to tell bulk data from the rest.
    pub fn meter(&mut self, now: Instant, size: usize) {
        let leaked = now.saturating_duration_since(self.level_at).as_secs_f64() * LIGHT_RATE;
        self.level = (self.level.saturating_sub(leaked as usize) + size).min(2 * LIGHT_BURST);
        self.level_at = now;
        self.is_bulk = self.level > LIGHT_BURST || self.is_bulk && !self.unsent.is_empty();
    }

    /// The number and size of the fragment to send next: a lost one, or a new one within credit.
    /// A new one is cut to at most `cut` bytes.
    pub fn peek(&self, cut: usize) -> Option<(u64, usize)> {
        match self.lost.first() {
            Some(&sequence) => Some((sequence, self.get(sequence)?.bytes.len())),
            None => {
                let (_, bytes, _) = self.unsent.front().filter(|_| self.next() < self.bound())?;
                Some((self.next(), bytes.len().min(cut)))
            }
        }
    }

    /// Commits to sending the fragment that [`Outbox::peek`] named. Says whether it is a resend.
    pub fn take(&mut self, cut: usize) -> bool {
        if self.lost.pop_first().is_some() {
            return true;
        }
        if let Some((kind, rest, plain)) = self.unsent.front_mut() {
            let bytes = rest.split_to(rest.len().min(cut));
            let fragment = Fragment { kind: *kind, more: !rest.is_empty(), bytes };
            self.unsent_size -= fragment.bytes.len();
            let plain = if fragment.more { None } else { plain.take() };
            if !fragment.more {
                self.unsent.pop_front();
                self.unsent_size -= OVERHEAD;
                give_back(&mut self.unsent);
            }
            self.sent.push_back(Some(Unacked { fragment, packet: 0, plain }));
        }
        false
    }

    /// A fragment that has been sent and not acked.
    pub fn get(&self, sequence: u64) -> Option<Fragment<&[u8]>> {
        Some(self.sent.get(self.index(sequence)?)?.as_ref()?.fragment.borrowed())
    }

    pub fn handle_sent(&mut self, sequence: u64, packet: u64) {
        if let Some(Some(unacked)) = self.slot(sequence) {
            unacked.packet = packet;
        }
    }

    pub fn handle_acked(&mut self, sequence: u64) {
        let acked = self.slot(sequence).and_then(Option::take);
        if let Some(Unacked { plain: Some(plain), .. }) = acked {
            self.plain_size -= plain.bytes.len();
        }
        self.lost.remove(&sequence);
        while self.sent.pop_front_if(|slot| slot.is_none()).is_some() {
            self.first += 1;
        }
        give_back(&mut self.sent);
    }

    /// Says whether the fragment will be resent.
    pub fn handle_lost(&mut self, sequence: u64, packet: u64) -> bool {
        let is_last =
            matches!(self.slot(sequence), Some(Some(unacked)) if unacked.packet == packet);
        is_last && self.lost.insert(sequence)
    }

    pub fn handle_credit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    pub fn resend_all(&mut self) {
        let slots = (self.first..).zip(&self.sent);
        self.lost = slots.filter_map(|(sequence, slot)| slot.as_ref().map(|_| sequence)).collect();
    }

    /// What is unacked of each message.
    pub fn messages(&self) -> Vec<Message> {
        let sent = self.sent.iter().flatten().map(|Unacked { fragment, plain, .. }| {
            (fragment.kind, &fragment.bytes, fragment.more, plain)
        });
        let unsent = self.unsent.iter().map(|(kind, bytes, plain)| (*kind, bytes, false, plain));
        let (mut messages, mut whole) = (Vec::new(), Vec::new());
        for (kind, bytes, more, plain) in sent.chain(unsent) {
            messages.extend(plain.as_deref().cloned());
            whole.extend_from_slice(bytes);
            match kind {
                _ if more => {}
                Kind::Text => messages.push(Message::text(std::mem::take(&mut whole))),
                Kind::Binary => messages.push(Message::binary(std::mem::take(&mut whole))),
                _ => whole.clear(),
            }
        }
        messages
    }

    pub fn clear(&mut self) {
        *self = Self { first: self.next(), ..Self::new(self.level_at) };
    }

    /// Whether an item pushed now would have credit, and less than `allowance` bytes before it.
    pub fn has_room(&self, allowance: usize) -> bool {
        let waiting = self.unsent.len().max(self.unsent_size / FRAGMENT) as u64;
        self.unsent_size < allowance
            && self.plain_size < WINDOW as usize * FRAGMENT
            && self.next() + waiting < self.bound()
    }

    pub fn can_send(&self) -> bool {
        self.peek(FRAGMENT).is_some()
    }

    pub fn upcoming(&self) -> u64 {
        self.oldest_lost().unwrap_or(self.next())
    }

    pub fn oldest_lost(&self) -> Option<u64> {
        self.lost.first().copied()
    }

    /// The fragments that the loss of one would hold up, roughly.
    pub fn held_up(&self) -> usize {
        self.sent.len() + self.unsent_size / FRAGMENT
    }

    /// About how many bytes the pieces of the unsent items will take. Each packet that they fill
    /// splits a fragment, and may leave a little room unused.
    pub fn backlog(&self) -> usize {
        self.unsent_size + self.unsent_size / FRAGMENT * 3 * OVERHEAD
    }

    pub fn is_bulk(&self) -> bool {
        self.is_bulk
    }

    pub fn is_untouched(&self) -> bool {
        self.next() == 0
    }

    /// The memory in use, in bytes, taking each fragment in flight for a full one.
    pub fn held(&self) -> usize {
        self.unsent_size + self.plain_size + self.sent.len() * FRAGMENT
    }

    pub fn is_drained(&self) -> bool {
        self.unsent.is_empty() && self.sent.is_empty()
    }

    fn next(&self) -> u64 {
        self.first + self.sent.len() as u64
    }

    /// However much a peer grants, it cannot make this end keep more than a window unacked.
    fn bound(&self) -> u64 {
        self.limit.min(self.first + WINDOW)
    }

    fn index(&self, sequence: u64) -> Option<usize> {
        sequence.checked_sub(self.first)?.try_into().ok()
    }

    fn slot(&mut self, sequence: u64) -> Option<&mut Option<Unacked>> {
        self.sent.get_mut(self.index(sequence)?)
    }
}
