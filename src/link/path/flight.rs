//! The packets that have been sent and whose fate is not yet settled.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::pace::Stamp;
use crate::link::{channels::PieceId, envelope::Urgency, give_back};

/// Past this many, packets that are not in flight are forgotten early.
const MOST_KEPT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Flying,
    /// Given up, or a bare ack. It is kept for a while, in case its ack comes after all.
    Dormant,
    Acked,
}

#[derive(Debug)]
pub struct Packet {
    pub number: u64,
    pub sent: Instant,
    pub size: usize,
    pub state: State,
    pub urgency: Urgency,
    pub pieces: Vec<PieceId>,
    /// The largest of the peer's packets that it acked.
    pub acked: Option<u64>,
    /// It is a copy, sent right behind the packet before it.
    pub is_twin: bool,
    pub stamp: Stamp,
}

#[derive(Debug, Default)]
pub struct Flight {
    packets: VecDeque<Packet>,
    /// No packet before this position is flying.
    cursor: usize,
    bytes: usize,
    /// The newest packet acked, and when it was sent.
    newest_acked: Option<(u64, Instant)>,
}

impl Flight {
    pub fn push(&mut self, packet: Packet) {
        if packet.state == State::Flying {
            self.bytes += packet.size;
        } else if self.packets.len() > MOST_KEPT {
            return;
        }
        self.packets.push_back(packet);
        self.advance();
    }

    /// Marks the packets from `smallest` to `largest` that `is_covered`, and shows each one that
    /// is newly acked to `visit` first.
    pub fn acknowledge(
        &mut self,
        (smallest, largest): (u64, u64),
        is_covered: impl Fn(u64) -> bool,
        mut visit: impl FnMut(&Packet),
    ) {
        let start = self.packets.partition_point(|packet| packet.number < smallest);
        let named = self.packets.range_mut(start..).take_while(|packet| packet.number <= largest);
        for packet in named.filter(|packet| packet.state != State::Acked) {
            if is_covered(packet.number) {
                visit(packet);
                self.bytes -= if packet.state == State::Flying { packet.size } else { 0 };
                packet.state = State::Acked;
                self.newest_acked = self.newest_acked.max(Some((packet.number, packet.sent)));
            }
        }
        self.advance();
    }

    pub fn oldest_flying(&self) -> Option<&Packet> {
        self.packets.get(self.cursor)
    }

    pub fn give_up_oldest(&mut self) -> Option<&Packet> {
        let position = self.cursor;
        let packet = self.packets.get_mut(position)?;
        packet.state = State::Dormant;
        self.bytes -= packet.size;
        self.advance();
        self.packets.get(position)
    }

    /// The oldest packet, once it is acked or one sent `grace` after it is.
    pub fn pop_settled(&mut self, grace: Duration) -> Option<Packet> {
        let is_crowded = self.packets.len() > MOST_KEPT;
        let horizon = self.newest_acked.map(|(_, sent)| sent);
        let packet = self.packets.pop_front_if(|packet| match packet.state {
            State::Flying => false,
            State::Dormant => is_crowded || horizon > Some(packet.sent + grace),
            State::Acked => true,
        })?;
        self.cursor -= 1;
        give_back(&mut self.packets);
        Some(packet)
    }

    pub fn newest_acked(&self) -> Option<u64> {
        self.newest_acked.map(|(number, _)| number)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn advance(&mut self) {
        while self.packets.get(self.cursor).is_some_and(|packet| packet.state != State::Flying) {
            self.cursor += 1;
        }
    }
}
