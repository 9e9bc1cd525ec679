//! Remembers which of the peer's packets have arrived, and decides when to say so.

use std::time::Duration;

use web_time::Instant;

use crate::link::{
    channel::Arrival,
    envelope::{Ack, Header, Urgency},
};

const PROMPT: Duration = Urgency::Prompt.ack_delay();
const LAZY: Duration = Urgency::Lazy.ack_delay();
/// Between an ack and its repeat.
const REPEAT: Duration = Duration::from_millis(3);
/// A stream of packets is acked after this many, to keep its sender's window turning.
const MAX_UNACKED: u32 = 6;

/// How often one end sends something of its own, on which an ack can ride.
#[derive(Debug, Default)]
struct Cadence {
    last: Option<Instant>,
    gap: Option<Duration>,
}

impl Cadence {
    fn record(&mut self, now: Instant) {
        // The packets of one burst say nothing of when the next will come.
        if let Some(last) = self.last.replace(now)
            && now >= last + PROMPT
        {
            self.gap = Some(now - last);
        }
    }

    /// The time from one burst to the next, if that is short enough for a lazy ack to get a ride.
    fn interval(&self, now: Instant) -> Option<Duration> {
        Some(self.gap?.max(now - self.last?)).filter(|&interval| interval < LAZY)
    }
}

#[derive(Debug, Default)]
pub struct AckTracker {
    largest: Option<(u64, Instant)>,
    /// As in [`Ack::earlier`], with no end mark.
    earlier: u128,
    /// As in [`Ack::rebuilt`].
    rebuilt: u128,
    /// The peer is known to have heard about the packets below this one.
    floor: u64,
    smallest_unreported: Option<u64>,
    unacked: u32,
    due: Option<Instant>,
    /// The next ack is sent twice, since its loss would have a whole group resent.
    is_repeated: bool,
    own_cadence: Cadence,
    peer_cadence: Cadence,
    is_peer_answering: bool,
}

impl AckTracker {
    /// Sets the time of the ack for a packet that has been recorded.
    pub fn schedule(&mut self, now: Instant, header: &Header, arrival: Arrival) {
        if arrival != Arrival::Duplicate {
            self.peer_cadence.record(now);
            self.is_peer_answering = header.ack.is_some_and(|ack| ack.delay < PROMPT);
        }
        let urgency = match (header.urgency, arrival) {
            (Urgency::Unasked, Arrival::Duplicate) => return,
            // Parity is likely to fill a gap in a group.
            (_, Arrival::AfterGap) if !header.is_in_group => Urgency::Immediate,
            (Urgency::Lazy, _) if self.own_cadence.interval(now).is_none() => Urgency::Prompt,
            (urgency, _) => urgency,
        };
        self.is_repeated |= header.is_in_group;
        self.unacked += 1;
        let due = if self.unacked >= MAX_UNACKED { now } else { now + urgency.ack_delay() };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
    }

    pub fn record(&mut self, now: Instant, number: u64) {
        self.smallest_unreported = Some(self.smallest_unreported.unwrap_or(number).min(number));
        match self.largest {
            Some((largest, _)) if number == largest => {}
            Some((largest, _)) if number < largest => {
                self.earlier |= shifted(1, largest - 1 - number);
            }
            Some((largest, _)) => {
                self.earlier = shifted(self.earlier << 1 | 1, number - 1 - largest);
                self.rebuilt = shifted(self.rebuilt, number - largest);
                self.largest = Some((number, now));
            }
            None => self.largest = Some((number, now)),
        }
    }

    /// A packet that did not arrive has been rebuilt from parity.
    pub fn record_rebuilt(&mut self, number: u64) {
        if let Some(distance) = self.next().checked_sub(number + 2) {
            self.smallest_unreported = Some(self.smallest_unreported.unwrap_or(number).min(number));
            self.rebuilt |= shifted(1, distance);
        }
    }

    /// All that the peer may not have heard yet.
    pub fn ack(&self, now: Instant) -> Option<Ack> {
        let (largest, arrived) = self.largest?;
        let floor = self.floor.min(self.smallest_unreported.unwrap_or(u64::MAX));
        let end_mark = 1 << largest.checked_sub(floor)?.min(127);
        let earlier = self.earlier & (end_mark - 1) | end_mark;
        let rebuilt = self.rebuilt & (end_mark - 1);
        Some(Ack { largest, delay: now.saturating_duration_since(arrived), earlier, rebuilt })
    }

    pub fn handle_ack_sent(&mut self, now: Instant) {
        self.floor = self.floor.min(self.smallest_unreported.take().unwrap_or(u64::MAX));
        self.unacked = 0;
        self.due = std::mem::take(&mut self.is_repeated).then_some(now + REPEAT);
    }

    /// The peer got an ack that reached up to `largest`.
    pub fn handle_ack_arrived(&mut self, largest: u64) {
        self.floor = self.floor.max(largest + 1);
    }

    /// This end sent something of its own.
    pub fn handle_spoke(&mut self, now: Instant) {
        self.own_cadence.record(now);
    }

    /// The longest that a lazy ack would wait for the peer's next message. `None` if the peer sends
    /// too seldom, and so acks promptly whatever it is asked.
    pub fn lazy_wait(&self, now: Instant) -> Option<Duration> {
        self.peer_cadence.interval(now)
    }

    /// Whether the peer's last message came in direct answer to a packet.
    pub fn is_peer_answering(&self) -> bool {
        self.is_peer_answering
    }

    /// The number that follows the largest so far.
    pub fn next(&self) -> u64 {
        self.largest.map_or(0, |(largest, _)| largest + 1)
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}

fn shifted(bits: u128, by: u64) -> u128 {
    bits.unbounded_shl(by.try_into().unwrap_or(u32::MAX))
}
