//! Cuts a channel's items into fragments, numbers them, and keeps them until they are acked.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use web_time::Instant;

use crate::{
    link::{
        envelope::{FRAGMENT, Fragment, WINDOW},
        item::Kind,
        shrink_if_drained,
    },
    message::{Format, Message},
};

/// A channel that sends more than this at once, or more than `LIGHT_RATE` for long, carries bulk
/// data: it yields to the others, is paced, and gets no copies.
const LIGHT_BURST: usize = 12 * 1024;
/// In bytes a second: twice what 60 snapshots of a full packet each come to.
const LIGHT_RATE: f64 = 128.0 * 1024.0;
/// An item's share of a packet's headers, so that empty ones count too.
const ITEM_HEADER: usize = 8;

/// An item, less the fragments that have been cut from it.
#[derive(Debug)]
struct Unsent {
    kind: Kind,
    rest: Bytes,
    /// The message that it is, if `rest` does not give that: it is compressed, or has been cut.
    whole: Option<Box<Message>>,
}

#[derive(Debug)]
struct Sent {
    fragment: Fragment<Bytes>,
    /// The last packet that carried it. Only that one's loss calls for a resend.
    packet: u64,
    is_acked: bool,
    /// On an item's last fragment, its [`Unsent::whole`].
    whole: Option<Box<Message>>,
}

#[derive(Debug)]
pub struct Outbox {
    unsent: VecDeque<Unsent>,
    unsent_size: usize,
    /// The bytes of the messages that are kept beside their compressed items.
    plain_size: usize,
    /// The fragments from number `first` on. An acked one stays until those before it go, since
    /// the peer cannot read it sooner.
    sent: VecDeque<Sent>,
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
        self.unsent_size += bytes.len() + ITEM_HEADER;
        self.unsent.push_back(Unsent { kind, rest: bytes, whole: None });
    }

    /// Keeps `plain` until the item is acked, since [`Outbox::messages`] could not inflate it.
    pub fn push_compressed(&mut self, kind: Kind, bytes: Bytes, plain: Message) {
        self.unsent_size += bytes.len() + ITEM_HEADER;
        self.plain_size += plain.bytes.len();
        self.unsent.push_back(Unsent { kind, rest: bytes, whole: Some(Box::new(plain)) });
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
                let item = self.unsent.front().filter(|_| self.next() < self.bound())?;
                Some((self.next(), item.rest.len().min(cut)))
            }
        }
    }

    /// Commits to sending the fragment that [`Outbox::peek`] named. Says whether it is a resend.
    pub fn take(&mut self, cut: usize) -> bool {
        if self.lost.pop_first().is_some() {
            return true;
        }
        if let Some(Unsent { kind, rest, whole }) = self.unsent.front_mut() {
            if rest.len() > cut && whole.is_none() {
                *whole = plain_message(*kind, rest).map(Box::new);
            }
            let bytes = rest.split_to(rest.len().min(cut));
            let fragment = Fragment { kind: *kind, more: !rest.is_empty(), bytes };
            self.unsent_size -= fragment.bytes.len();
            let whole = if fragment.more { None } else { whole.take() };
            if !fragment.more {
                self.unsent.pop_front();
                self.unsent_size -= ITEM_HEADER;
                shrink_if_drained(&mut self.unsent);
            }
            self.sent.push_back(Sent { fragment, packet: 0, is_acked: false, whole });
        }
        false
    }

    /// A fragment that has been sent and not acked.
    pub fn get(&self, sequence: u64) -> Option<Fragment<&[u8]>> {
        let sent = self.sent.get(self.index(sequence)?)?;
        (!sent.is_acked).then(|| sent.fragment.borrowed())
    }

    pub fn handle_sent(&mut self, sequence: u64, packet: u64) {
        if let Some(sent) = self.unacked(sequence) {
            sent.packet = packet;
        }
    }

    pub fn handle_acked(&mut self, sequence: u64) {
        if let Some(sent) = self.unacked(sequence) {
            sent.is_acked = true;
        }
        self.lost.remove(&sequence);
        while let Some(Sent { fragment, whole, .. }) = self.sent.pop_front_if(|it| it.is_acked) {
            self.first += 1;
            if let (Kind::DeflatedText | Kind::DeflatedBinary, Some(plain)) = (fragment.kind, whole)
            {
                self.plain_size -= plain.bytes.len();
            }
        }
        shrink_if_drained(&mut self.sent);
    }

    /// Says whether the fragment will be resent.
    pub fn handle_lost(&mut self, sequence: u64, packet: u64) -> bool {
        let is_last = self.unacked(sequence).is_some_and(|sent| sent.packet == packet);
        is_last && self.lost.insert(sequence)
    }

    pub fn handle_credit(&mut self, limit: u64) {
        self.limit = self.limit.max(limit);
    }

    pub fn resend_all(&mut self) {
        self.lost = (self.first..self.next()).filter(|&it| self.get(it).is_some()).collect();
    }

    /// The messages that the peer is not known to be able to read.
    pub fn messages(&self) -> Vec<Message> {
        let ends = self.sent.iter().filter(|sent| !sent.fragment.more);
        let sent = ends.map(|sent| (sent.fragment.kind, &sent.fragment.bytes, &sent.whole));
        let unsent = self.unsent.iter().map(|item| (item.kind, &item.rest, &item.whole));
        let message = |(kind, bytes, whole): (_, _, &Option<Box<Message>>)| {
            whole.as_deref().cloned().or_else(|| plain_message(kind, bytes))
        };
        sent.chain(unsent).filter_map(message).collect()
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
        self.unsent_size + self.unsent_size / FRAGMENT * 3 * ITEM_HEADER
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

    fn unacked(&mut self, sequence: u64) -> Option<&mut Sent> {
        self.sent.get_mut(self.index(sequence)?).filter(|sent| !sent.is_acked)
    }
}

/// The message that an item is, if it is an uncompressed one.
fn plain_message(kind: Kind, bytes: &Bytes) -> Option<Message> {
    match kind {
        Kind::Text => Some(Message::new(Format::Text, bytes.clone())),
        Kind::Binary => Some(Message::new(Format::Binary, bytes.clone())),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_unconfirmed_and_whole_until_the_peer_can_read_it() {
        let texts = ["first", "second", "hi", "last"];
        let mut outbox = Outbox::new(Instant::now());
        texts.into_iter().for_each(|text| outbox.push(Kind::Text, text.into()));
        // The fragments are "fir", "st", "sec", "ond", "hi" and "las".
        (0..6).for_each(|_| _ = outbox.take(3));
        [0, 1, 3, 4].into_iter().for_each(|sequence| outbox.handle_acked(sequence));
        assert_eq!(outbox.messages(), ["second", "hi", "last"].map(Message::text));
        outbox.handle_acked(2);
        assert_eq!(outbox.messages(), [Message::text("last")]);
    }
}
