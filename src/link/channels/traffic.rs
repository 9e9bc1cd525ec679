//! The channels as a path sees them: which piece goes next, what became of it, and what came in.

use std::{collections::BTreeSet, time::Instant};

use super::{ChannelId, Channels};
use crate::{
    link::{
        channel::{Arrival, Channel, Owner},
        envelope::{FRAGMENT, Piece, piece_size},
    },
    message::Reason,
};

/// Sessions past the cap that may be waiting to hear their refusal. Any more are not answered.
const MOST_SURPLUS: usize = 1024;
/// How far an opening may be overtaken by later ones.
const REMEMBERED_OPENINGS: usize = 4096;
/// An origin holds this many messages of the largest size for one link...
const HELD_MESSAGES: usize = 16;
/// ...and at least this many bytes.
const LEAST_HELD: usize = 64 * 1024 * 1024;

/// Bulk data is cut to fill a packet to this many bytes short of the brim, which a whole fragment
/// reaches under any header. Packets of one size can be handed to the kernel together.
const SPARE: usize = 16;
const LEAST_CUT: usize = 32;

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
    pub crowd: usize,
}

/// Lets each of an edge's sessions in once, however often and however late its opening arrives.
#[derive(Debug, Default)]
pub struct Door {
    /// Every id below this one has been used.
    floor: u64,
    used: BTreeSet<u64>,
    /// The channels whose opening is whole.
    pub pending_opens: BTreeSet<ChannelId>,
}

impl Door {
    fn is_new(&mut self, ChannelId(id): ChannelId) -> bool {
        let is_new = id >= self.floor && self.used.insert(id);
        while let Some(&first) = self.used.first()
            && (first == self.floor || self.used.len() > REMEMBERED_OPENINGS)
        {
            self.used.pop_first();
            self.floor = first + 1;
        }
        is_new
    }
}

impl Channels {
    pub(in crate::link) fn handle_piece(&mut self, now: Instant, piece: Piece) -> Arrival {
        let (id, sequence, fragment) = match piece {
            Piece::Fragment { channel, sequence, fragment } => (channel, sequence, fragment),
            Piece::Credit { channel, limit } => {
                self.update(channel, |channel| channel.outbox.handle_credit(limit));
                return Arrival::Duplicate;
            }
        };
        if self.door.as_mut().is_some_and(|door| door.is_new(id)) {
            self.admit(now, id);
        }
        let limit = self.limits.message;
        let most_held = limit.saturating_mul(HELD_MESSAGES).max(LEAST_HELD);
        let is_full = self.door.is_some() && self.held > most_held;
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
        if !channel.is_surplus || self.surplus < MOST_SURPLUS {
            self.surplus += usize::from(channel.is_surplus);
            self.unowned += channel.unowned_bytes();
            self.all.insert(id, Box::new(channel));
        }
    }

    /// The next piece of a class, if it fits in `room` bytes. Channels take turns.
    pub(in crate::link) fn take(&mut self, class: Class, room: usize) -> Option<Outgoing> {
        while let (Class::Light, Some(&id)) = (class, self.owed_credit.first()) {
            let size = Some(piece_size(id, u64::MAX, 0)).filter(|&size| size <= room)?;
            self.owed_credit.pop_first();
            if let Some(limit) = self.get(id).and_then(|channel| channel.inbox.credit.unacked()) {
                let id = PieceId::Credit(id, limit);
                return Some(Outgoing { id, size, is_resend: false, crowd: 1 });
            }
        }
        loop {
            let queue = if class == Class::Light { &mut self.light } else { &mut self.bulk };
            let id = *queue.front()?;
            let next = self.all.get(&id).and_then(|channel| {
                let is_in_class = class == Class::Bulk || !channel.outbox.is_bulk();
                let header = piece_size(id, channel.outbox.upcoming(), FRAGMENT) - FRAGMENT;
                let rest = room.saturating_sub(header + SPARE).clamp(LEAST_CUT, FRAGMENT);
                let cut = if class == Class::Bulk { rest } else { FRAGMENT };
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
                let (is_resend, crowd) = (channel.outbox.take(length), channel.outbox.crowd());
                Some(Outgoing { id: PieceId::Fragment(id, sequence), size, is_resend, crowd })
            });
            if let Some(Some(outgoing)) = outgoing {
                return Some(outgoing);
            }
        }
    }

    /// A lost fragment to probe a silent path with.
    pub(in crate::link) fn first_lost(&self) -> Option<PieceId> {
        let lost = |&id| Some(PieceId::Fragment(id, self.get(id)?.outbox.oldest_lost()?));
        self.light.iter().find_map(lost)
    }

    /// `None` once the piece is no longer needed.
    pub(in crate::link) fn piece(&self, id: PieceId) -> Option<Piece<'_>> {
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

    pub(in crate::link) fn handle_sent(&mut self, piece: PieceId, packet: u64) {
        let (PieceId::Fragment(id, number) | PieceId::Credit(id, number)) = piece;
        let Some(channel) = self.all.get_mut(&id) else { return };
        match piece {
            PieceId::Fragment(..) => channel.outbox.handle_sent(number, packet),
            PieceId::Credit(..) => channel.inbox.credit.handle_sent(packet),
        }
    }

    pub(in crate::link) fn handle_acked(&mut self, piece: PieceId) {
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
    pub(in crate::link) fn handle_lost(&mut self, piece: PieceId, packet: u64) -> bool {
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
    pub(in crate::link) fn resend_all(&mut self) {
        self.update_all(|channel| channel.outbox.resend_all());
        self.owed_credit.extend(self.all.keys());
    }
}
