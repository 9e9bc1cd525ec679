//! A queue of frames that can thin out pushes, as their routes' `held` allows, while the client is
//! away or behind.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::message::Frame;

/// What a queued item costs besides its payload, so that empty ones count against a limit too.
pub(super) const ITEM_OVERHEAD: usize = 64;
/// A drained queue with more capacity than this gives its memory back.
pub(super) const IDLE_CAPACITY: usize = 32;

/// What becomes of a push while its queue is thinning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retention {
    Keep,
    /// A later push with the same key replaces it.
    Latest(u64),
    Drop,
}

/// How a message, which is one frame and its attachments, is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// It only makes sense on the present connection, as a reply does.
    Ordinary,
    /// It overtakes all other classes, as a heartbeat does behind a backlog.
    Urgent,
    Push(Retention),
}

#[derive(Debug, Default)]
pub(super) struct FrameQueue {
    entries: VecDeque<Entry>,
    bytes: usize,
    last_serial: u64,
    /// While thinning, the serial of the queued push for each key.
    latest: Option<Box<HashMap<u64, u64>>>,
}

#[derive(Debug)]
struct Entry {
    frame: Frame,
    /// An attachment of the entry in front of it has no class.
    class: Option<Class>,
    /// It never falls along the queue, so a binary search finds a push.
    serial: u64,
}

impl FrameQueue {
    pub fn push(&mut self, class: Class, message: impl IntoIterator<Item = Frame>) {
        self.last_serial += 1;
        let (mut position, mut serial) = (None, self.last_serial);
        match (class, &mut self.latest) {
            (Class::Push(Retention::Drop), Some(_)) => return,
            (Class::Push(Retention::Latest(key)), Some(latest)) => {
                if let Some(stale) = latest.insert(key, serial) {
                    self.remove(stale);
                }
            }
            (Class::Urgent, _) => {
                // The attachments of a message that has begun to leave must follow it directly.
                let stays = |entry: &&Entry| matches!(entry.class, None | Some(Class::Urgent));
                let ahead = self.entries.iter().take_while(stays).count();
                position = Some(ahead);
                serial = ahead.checked_sub(1).map_or(0, |last| self.entries[last].serial);
            }
            _ => {}
        }
        let mut class = Some(class);
        for (offset, frame) in message.into_iter().enumerate() {
            self.bytes += frame.payload_len() + ITEM_OVERHEAD;
            let entry = Entry { frame, class: class.take(), serial };
            match position {
                Some(position) => self.entries.insert(position + offset, entry),
                None => self.entries.push_back(entry),
            }
        }
    }

    /// Thinning stops once the queue is drained.
    pub fn pop(&mut self) -> Option<Frame> {
        let Entry { frame, class, .. } = self.entries.pop_front()?;
        self.bytes -= frame.payload_len() + ITEM_OVERHEAD;
        if let (Some(Class::Push(Retention::Latest(key))), Some(latest)) = (class, &mut self.latest)
        {
            latest.remove(&key);
        }
        if self.entries.is_empty() {
            self.stop_thinning();
            release_if_drained(&mut self.entries);
        }
        Some(frame)
    }

    /// Applies each push's retention, to what is queued and to what comes.
    pub fn start_thinning(&mut self) {
        if self.latest.is_some() {
            return;
        }
        let mut latest = HashMap::default();
        for entry in &self.entries {
            if let Some(Class::Push(Retention::Latest(key))) = entry.class {
                latest.insert(key, entry.serial);
            }
        }
        let mut is_kept = true;
        self.entries.retain(|entry| {
            is_kept = match entry.class {
                None => is_kept,
                Some(Class::Push(Retention::Drop)) => false,
                Some(Class::Push(Retention::Latest(key))) => latest[&key] == entry.serial,
                Some(_) => true,
            };
            if !is_kept {
                self.bytes -= entry.frame.payload_len() + ITEM_OVERHEAD;
            }
            is_kept
        });
        self.latest = Some(Box::new(latest));
    }

    pub fn stop_thinning(&mut self) {
        self.latest = None;
    }

    /// The messages of which no frame has left yet.
    pub fn into_messages(self) -> Vec<(Class, Vec<Frame>)> {
        let mut messages = Vec::<(Class, Vec<Frame>)>::new();
        for Entry { frame, class, .. } in self.entries {
            match (class, messages.last_mut()) {
                (Some(class), _) => messages.push((class, vec![frame])),
                (None, Some((_, frames))) => frames.push(frame),
                (None, None) => {}
            }
        }
        messages
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.entries.iter().map(|entry| &entry.frame)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[cold]
    fn remove(&mut self, serial: u64) {
        let start = self.entries.partition_point(|entry| entry.serial < serial);
        let end = self.entries.partition_point(|entry| entry.serial <= serial);
        for entry in self.entries.drain(start..end) {
            self.bytes -= entry.frame.payload_len() + ITEM_OVERHEAD;
        }
    }
}

pub(super) fn release_if_drained<T>(queue: &mut VecDeque<T>) {
    if queue.is_empty() && queue.capacity() > IDLE_CAPACITY {
        *queue = VecDeque::new();
    }
}

#[cfg(test)]
mod tests {
    use super::{Retention::*, *};
    use crate::message::Message;

    /// Makes one frame for each letter.
    fn frames(letters: &str) -> Vec<Frame> {
        letters.chars().map(|letter| Frame::Data(Message::text(letter.to_string()))).collect()
    }

    #[track_caller]
    fn assert_drains_to(queue: &mut FrameQueue, letters: &str) {
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), frames(letters));
        assert_eq!(queue.bytes(), 0);
    }

    fn fill(queue: &mut FrameQueue) {
        for (retention, letters) in
            [(Latest(1), "aA"), (Latest(2), "b"), (Drop, "cC"), (Keep, "d"), (Latest(1), "eE")]
        {
            queue.push(Class::Push(retention), frames(letters));
        }
    }

    #[test]
    fn thinning_applies_to_queued_and_later_pushes_until_the_queue_is_drained() {
        let mut queue = FrameQueue::default();
        fill(&mut queue);
        queue.start_thinning();
        fill(&mut queue);
        assert_drains_to(&mut queue, "dbdeE");
        fill(&mut queue);
        assert_drains_to(&mut queue, "aAbcCdeE");
    }

    #[test]
    fn a_message_that_has_begun_to_leave_stays_whole() {
        let mut queue = FrameQueue::default();
        queue.push(Class::Push(Latest(1)), frames("aA"));
        queue.push(Class::Push(Latest(2)), frames("b"));
        queue.start_thinning();
        queue.pop();
        queue.push(Class::Urgent, frames("x"));
        queue.push(Class::Urgent, frames("y"));
        queue.push(Class::Push(Latest(1)), frames("c"));
        queue.push(Class::Push(Latest(2)), frames("d"));
        assert_drains_to(&mut queue, "Axycd");
    }
}
