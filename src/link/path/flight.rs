//! The packets that have been sent and whose fate is not yet settled.

use std::{collections::VecDeque, time::Duration};

use web_time::Instant;

use super::congestion::Stamp;
use crate::link::{channels::PieceId, envelope::Urgency, shrink_if_drained};

/// Past this many, packets that are not in flight are forgotten early.
const MAX_KEPT: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Flying,
    /// Given up, or a bare ack. It is kept for a while, in case its ack comes after all.
    Dormant,
    /// It was lost, and the peer has rebuilt it from parity.
    Rebuilt,
    Acked,
}

#[derive(Debug)]
pub struct Packet {
    pub number: u64,
    pub sent: Instant,
    /// The number and the time of the last packet that could deliver its content: this one, or its
    /// group's parity.
    pub last_chance: (u64, Instant),
    /// With its overhead on the wire.
    pub size: usize,
    pub state: State,
    pub urgency: Urgency,
    pub pieces: Vec<PieceId>,
    /// The largest of the peer's packets that it acked.
    pub acked: Option<u64>,
    /// It was sent right behind the packet before it.
    pub is_paired: bool,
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
        } else if self.is_crowded() {
            return;
        }
        self.packets.push_back(packet);
        self.advance();
    }

    /// Gives each packet from `smallest` to `largest` the state that `fate` has for it, if any. Each
    /// one that was not known to be delivered is shown to `visit` first.
    pub fn acknowledge(
        &mut self,
        (smallest, largest): (u64, u64),
        fate: impl Fn(u64) -> Option<State>,
        mut visit: impl FnMut(&Packet),
    ) {
        let start = self.packets.partition_point(|packet| packet.number < smallest);
        let named = self.packets.range_mut(start..).take_while(|packet| packet.number <= largest);
        for packet in named.filter(|packet| matches!(packet.state, State::Flying | State::Dormant))
        {
            if let Some(state) = fate(packet.number) {
                visit(packet);
                self.bytes -= if packet.state == State::Flying { packet.size } else { 0 };
                packet.state = state;
                self.newest_acked = self.newest_acked.max(Some((packet.number, packet.sent)));
            }
        }
        self.advance();
    }

    /// Gives those of `numbers` that are in flight a later last chance, and says how many are.
    pub fn extend(&mut self, numbers: impl Iterator<Item = u64>, chance: (u64, Instant)) -> usize {
        let mut count = 0;
        for number in numbers {
            if let Ok(index) = self.packets.binary_search_by_key(&number, |packet| packet.number)
                && self.packets[index].state == State::Flying
            {
                self.packets[index].last_chance = chance;
                count += 1;
            }
        }
        count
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
        let is_crowded = self.is_crowded();
        let horizon = self.newest_acked.map(|(_, sent)| sent);
        let packet = self.packets.pop_front_if(|packet| match packet.state {
            State::Flying => false,
            State::Dormant => is_crowded || horizon > Some(packet.sent + grace),
            State::Rebuilt | State::Acked => true,
        })?;
        self.cursor -= 1;
        shrink_if_drained(&mut self.packets);
        Some(packet)
    }

    /// Whether it holds so many packets that only those which the window allows may be added.
    pub fn is_crowded(&self) -> bool {
        self.packets.len() > MAX_KEPT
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
