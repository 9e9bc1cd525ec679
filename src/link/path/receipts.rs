//! Remembers which of the peer's packets have arrived, and decides when to say so.

use std::time::{Duration, Instant};

use crate::link::{
    channel::Arrival,
    envelope::{Ack, Header, Urgency},
};

/// Long enough for a quick reply to carry the ack, and for the copies of one packet to share one.
const PROMPT: Duration = Duration::from_millis(10);
/// Long enough for the next message of a game that ticks ten times a second to carry the ack.
const LAZY: Duration = Duration::from_millis(120);
/// A stream of packets is acked after this many, to keep its sender's window turning.
const MOST_UNACKED: u32 = 6;

impl Urgency {
    /// The longest that the receiver keeps its ack back.
    pub fn ack_delay(self) -> Duration {
        match self {
            Urgency::Lazy => LAZY,
            Urgency::Prompt | Urgency::Unasked => PROMPT,
            Urgency::Immediate => Duration::ZERO,
        }
    }
}

#[derive(Debug, Default)]
pub struct Receipts {
    largest: Option<(u64, Instant)>,
    /// As in [`Ack::earlier`], with no end mark.
    earlier: u128,
    /// The peer is known to have heard about the packets below this one.
    floor: u64,
    smallest_unreported: Option<u64>,
    unacked: u32,
    due: Option<Instant>,
    last_spoke: Option<Instant>,
    /// This end sends so often that a lazy ack is likely to get a ride.
    is_talkative: bool,
}

impl Receipts {
    pub fn handle_packet(&mut self, now: Instant, header: &Header, arrival: Arrival) {
        self.record(now, header.number);
        let urgency = match (header.urgency, arrival) {
            (Urgency::Unasked, Arrival::Duplicate) => return,
            (_, Arrival::AfterGap) => Urgency::Immediate,
            (Urgency::Lazy, _) if !self.is_talkative => Urgency::Prompt,
            (urgency, _) => urgency,
        };
        self.unacked += 1;
        let due = if self.unacked >= MOST_UNACKED { now } else { now + urgency.ack_delay() };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    fn record(&mut self, now: Instant, number: u64) {
        self.smallest_unreported = Some(self.smallest_unreported.unwrap_or(number).min(number));
        let shifted = |bits: u128, by: u64| bits.unbounded_shl(by.try_into().unwrap_or(u32::MAX));
        match self.largest {
            Some((largest, _)) if number == largest => {}
            Some((largest, _)) if number < largest => {
                self.earlier |= shifted(1, largest - 1 - number);
            }
            Some((largest, _)) => {
                self.earlier = shifted(self.earlier << 1 | 1, number - 1 - largest);
                self.largest = Some((number, now));
            }
            None => self.largest = Some((number, now)),
        }
    }

    /// All that the peer may not have heard yet.
    pub fn ack(&self, now: Instant) -> Option<Ack> {
        let (largest, arrived) = self.largest?;
        let floor = self.floor.min(self.smallest_unreported.unwrap_or(u64::MAX));
        let end_mark = 1 << largest.checked_sub(floor)?.min(127);
        let earlier = self.earlier & (end_mark - 1) | end_mark;
        Some(Ack { largest, delay: now.saturating_duration_since(arrived), earlier })
    }

    pub fn handle_ack_sent(&mut self) {
        self.floor = self.floor.min(self.smallest_unreported.take().unwrap_or(u64::MAX));
        (self.unacked, self.due) = (0, None);
    }

    /// The peer got an ack that reached up to `largest`.
    pub fn handle_ack_arrived(&mut self, largest: u64) {
        self.floor = self.floor.max(largest + 1);
    }

    /// This end sent something of its own.
    pub fn handle_spoke(&mut self, now: Instant) {
        self.is_talkative = self.last_spoke.replace(now).is_some_and(|last| now < last + LAZY);
    }

    /// The number that follows the largest so far.
    pub fn next(&self) -> u64 {
        self.largest.map_or(0, |(largest, _)| largest + 1)
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}
