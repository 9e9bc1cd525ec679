//! Puts a channel's fragments back in order, drops duplicates, joins them and grants credit.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use crate::{
    compression::largest_payload,
    link::{
        envelope::{Fragment, WINDOW},
        item::Kind,
    },
    message::Reason,
};

/// What holding a fragment or an item costs beyond its bytes.
const ENTRY_MEMORY: usize = 64;

/// What a fragment was to its inbox. A later variant calls for a quicker ack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arrival {
    Duplicate,
    InOrder,
    /// The first sign that a fragment is missing.
    AfterGap,
}

#[derive(Debug)]
struct Whole {
    kind: Kind,
    bytes: Bytes,
    /// The number of the fragment after its last.
    end: u64,
}

/// The credit granted beyond the first window, and whether the peer has heard of it.
#[derive(Debug, Default)]
pub struct Credit {
    granted: u64,
    acked: u64,
    /// The last packet that carried it. Only that one's loss calls for a resend.
    packet: u64,
}

impl Credit {
    /// The limit that the peer has yet to hear of.
    pub fn unacked(&self) -> Option<u64> {
        (self.acked < self.granted).then_some(self.granted + WINDOW)
    }

    pub fn handle_sent(&mut self, packet: u64) {
        self.packet = packet;
    }

    pub fn handle_acked(&mut self, limit: u64) {
        self.acked = self.acked.max(limit - WINDOW);
    }

    pub fn was_last_in(&self, packet: u64) -> bool {
        self.unacked().is_some() && self.packet == packet
    }
}

#[derive(Debug, Default)]
pub struct Inbox {
    next: u64,
    early: BTreeMap<u64, Fragment<Box<[u8]>>>,
    partial: Vec<u8>,
    unread: VecDeque<Whole>,
    /// Credit runs from here. An item being joined counts as read once nothing waits before it, so
    /// credit always admits one whole item.
    read: u64,
    pub credit: Credit,
    held: usize,
    is_discarding: bool,
    has_close: bool,
    has_end: bool,
}

impl Inbox {
    /// `data_limit` caps a joined `Text` or `Binary` item, and `other_limit` any other.
    pub fn insert(
        &mut self,
        sequence: u64,
        fragment: Fragment<&[u8]>,
        (data_limit, other_limit): (usize, usize),
    ) -> Result<Arrival, Reason> {
        if sequence >= self.credit.granted + WINDOW {
            return Err(Reason::Malformed);
        }
        if sequence < self.next || self.early.contains_key(&sequence) {
            return Ok(Arrival::Duplicate);
        }
        if sequence > self.next {
            let follows_gap = !self.early.contains_key(&(sequence - 1));
            let bytes: Box<[u8]> = if self.is_discarding { &[] } else { fragment.bytes }.into();
            self.held += bytes.len() + ENTRY_MEMORY;
            let Fragment { kind, more, .. } = fragment;
            self.early.insert(sequence, Fragment { kind, more, bytes });
            return Ok(if follows_gap { Arrival::AfterGap } else { Arrival::InOrder });
        }
        let limit_of = |kind| match kind {
            Kind::Text | Kind::Binary => data_limit,
            Kind::DeflatedText | Kind::DeflatedBinary => largest_payload(data_limit),
            _ => other_limit,
        };
        let mut result = self.append(fragment, limit_of(fragment.kind));
        while let Some(early) = self.early.remove(&self.next) {
            self.held -= early.bytes.len() + ENTRY_MEMORY;
            result = result.and(self.append(early.borrowed(), limit_of(early.kind)));
        }
        result.map(|()| Arrival::InOrder)
    }

    fn append(&mut self, fragment: Fragment<&[u8]>, limit: usize) -> Result<(), Reason> {
        self.next += 1;
        self.has_end |= fragment.kind == Kind::End;
        let overflows = !self.is_discarding && self.partial.len() + fragment.bytes.len() > limit;
        if overflows {
            self.discard_the_rest();
        }
        if !self.is_discarding && fragment.kind != Kind::Unknown {
            self.partial.extend_from_slice(fragment.bytes);
            self.held += fragment.bytes.len();
            if !fragment.more {
                let bytes = std::mem::take(&mut self.partial).into();
                self.unread.push_back(Whole { kind: fragment.kind, bytes, end: self.next });
                self.held += ENTRY_MEMORY;
                self.has_close |= matches!(fragment.kind, Kind::Close | Kind::End);
            }
        }
        if self.unread.is_empty() {
            self.read = self.next;
        }
        if overflows { Err(Reason::MessageTooLarge) } else { Ok(()) }
    }

    pub fn pop(&mut self) -> Option<(Kind, Bytes)> {
        let Whole { kind, bytes, end } = self.unread.pop_front()?;
        self.held -= bytes.len() + ENTRY_MEMORY;
        self.read = if self.unread.is_empty() { self.next } else { end };
        crate::link::shrink_if_drained(&mut self.unread);
        Some((kind, bytes))
    }

    /// Keeps what is whole. Later fragments still earn credit, so that their sender can finish.
    pub fn discard_the_rest(&mut self) {
        self.is_discarding = true;
        self.held -= std::mem::take(&mut self.partial).len();
        for early in self.early.values_mut() {
            self.held -= std::mem::take(&mut early.bytes).len();
        }
    }

    pub fn discard_all(&mut self) {
        self.discard_the_rest();
        while self.pop().is_some() {}
        self.has_close = false;
    }

    /// Raises the limit, if there is enough to grant that it is worth telling the peer.
    pub fn grant(&mut self) -> bool {
        let is_worthwhile = self.read >= self.credit.granted + WINDOW / 8;
        if is_worthwhile {
            self.credit.granted = self.read;
        }
        is_worthwhile
    }

    /// The memory in use, in bytes.
    pub fn held(&self) -> usize {
        self.held
    }

    pub fn is_untouched(&self) -> bool {
        self.next == 0 && self.early.is_empty()
    }

    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Whether the reader has all that it will ever get, up to the session's last frame.
    pub fn has_close(&self) -> bool {
        self.has_close
    }

    pub fn has_end(&self) -> bool {
        self.has_end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_of_an_unknown_kind_is_skipped() {
        let mut inbox = Inbox::default();
        let unknown = Kind::from_code(29);
        let fragments = [(unknown, true, "n"), (unknown, false, "ew"), (Kind::Text, false, "hi")];
        for (sequence, (kind, more, text)) in (0..).zip(fragments) {
            let fragment = Fragment { kind, more, bytes: text.as_bytes() };
            assert_eq!(inbox.insert(sequence, fragment, (9, 9)), Ok(Arrival::InOrder));
        }
        assert_eq!([inbox.pop(), inbox.pop()], [Some((Kind::Text, "hi".into())), None]);
    }
}
