//! The client's messages, in order, until the server's transport takes them. Whatever is still here
//! has not reached the server, so a request here can be withdrawn as `not_executed`.

use std::{collections::VecDeque, slice};

use web_time::Instant;

use super::{
    action::CallKey,
    packets::{ReceivedBatch, packet_len},
    part::HAS_RULES,
    queue::{ITEM_OVERHEAD, release_if_drained},
    rules::Matched,
};
use crate::{
    message::Frame,
    protocol::Packet,
    rules::{Player, Watched},
};

#[derive(Debug, Default)]
pub(super) struct SendQueue {
    /// Each item comes with the bytes that it counts for.
    items: VecDeque<(Item, usize)>,
    bytes: usize,
    /// When the message at the head gets its rate token.
    throttled_until: Option<Instant>,
}

#[derive(Debug)]
pub(super) enum Item {
    Frame(Frame),
    One(Box<Entry>),
    Batch(ReceivedBatch, Vec<Entry>),
}

#[derive(Debug)]
pub(super) struct Entry {
    pub packet: Packet,
    pub call: Option<CallKey>,
    /// Its id in the durable outbox.
    pub durable: Option<u64>,
    /// The route whose rate token it has yet to take.
    pub throttle: Option<Matched>,
    /// The watcher is told when the message is first written.
    pub watched: Option<(Watched, Matched)>,
}

impl Entry {
    pub fn new(packet: Packet, call: Option<CallKey>) -> Self {
        Self { packet, call, durable: None, throttle: None, watched: None }
    }
}

impl Item {
    pub fn entries(&self) -> &[Entry] {
        match self {
            Item::Frame(_) => &[],
            Item::One(entry) => slice::from_ref(entry),
            Item::Batch(_, entries) => entries,
        }
    }

    fn entries_mut(&mut self) -> &mut [Entry] {
        match self {
            Item::Frame(_) => &mut [],
            Item::One(entry) => slice::from_mut(entry),
            Item::Batch(_, entries) => entries,
        }
    }
}

impl SendQueue {
    pub fn push_frame(&mut self, frame: Frame) {
        let bytes = frame.payload_len() + ITEM_OVERHEAD;
        self.push(Item::Frame(frame), bytes);
    }

    pub fn push_entry(&mut self, entry: impl Into<Box<Entry>>) {
        let entry = entry.into();
        let bytes = packet_len(&entry.packet) + size_of::<Entry>();
        self.push(Item::One(entry), bytes);
    }

    pub fn push_batch(&mut self, batch: ReceivedBatch, entries: Vec<Entry>) {
        let bytes = batch.bytes() + entries.capacity() * size_of::<Entry>();
        self.push(Item::Batch(batch, entries), bytes);
    }

    /// Queues messages that had been sent before, and so are older than all that wait.
    pub fn push_front(&mut self, entries: Vec<Entry>) {
        let count = entries.len();
        for entry in entries {
            self.push_entry(entry);
        }
        self.items.rotate_right(count);
    }

    fn push(&mut self, item: Item, bytes: usize) {
        self.bytes += bytes;
        self.items.push_back((item, bytes));
    }

    pub fn front(&self) -> Option<&Item> {
        self.items.front().map(|(item, _)| item)
    }

    /// Takes the first item, unless it has to wait for a rate token. An entry that is no longer
    /// wanted will be skipped, and needs none.
    pub fn pop(
        &mut self,
        is_wanted: impl Fn(&Entry) -> bool,
        mut player: impl FnMut() -> Player,
        now: Instant,
    ) -> Option<Item> {
        for entry in self.items.front_mut()?.0.entries_mut() {
            if HAS_RULES
                && let Some(limit) = entry.throttle.as_ref().and_then(|route| route.rate)
                && is_wanted(entry)
                && let Err(wait) = player().take(limit, now)
            {
                self.throttled_until = Some(now + wait);
                return None;
            }
            entry.throttle = None;
        }
        self.throttled_until = None;
        let (item, bytes) = self.items.pop_front()?;
        self.bytes -= bytes;
        release_if_drained(&mut self.items);
        Some(item)
    }

    /// Empties the queue, and returns the messages that no call and no outbox accounts for.
    pub fn abandon(&mut self) -> impl Iterator<Item = Packet> + use<> {
        let entries = std::mem::take(self).items.into_iter().flat_map(|(item, _)| match item {
            Item::Frame(Frame::Data(rest)) => vec![Entry::new(Packet::unknown(rest), None)],
            Item::Frame(_) => Vec::new(),
            Item::One(entry) => vec![*entry],
            Item::Batch(_, entries) => entries,
        });
        let untracked = entries.filter(|entry| entry.call.is_none() && entry.durable.is_none());
        untracked.map(|entry| entry.packet)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.throttled_until
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.throttled_until.take_if(|until| *until <= now);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Message;

    #[test]
    fn a_batch_of_tiny_members_counts_for_its_entries() {
        let members = vec![Packet::unknown(Message::text("1")); 1000];
        let batch = ReceivedBatch::new(Message::text("[]"), &members);
        let mut queue = SendQueue::default();
        queue.push_batch(batch, members.into_iter().map(|it| Entry::new(it, None)).collect());
        assert!(queue.bytes() >= 1000 * (size_of::<Entry>() + size_of::<Message>()));
    }
}
