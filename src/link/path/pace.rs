//! Congestion control, after BBR: send at the rate that the path has been seen to deliver, try a
//! higher one now and then, and keep little more than one round trip's worth in flight.
//!
//! Loss alone does not slow it, since a radio loses packets at any rate. Loss behind a
//! queue does, which leaves room for senders that go by loss.

use std::time::{Duration, Instant};

use super::rtt::Rtt;
use crate::link::{channels::Class, envelope::SMALLEST_PACKET};

const PACKET: f64 = SMALLEST_PACKET as f64;
/// Lets a message of 16 KiB leave at once.
const FIRST_WINDOW: f64 = 16.0 * PACKET;
const LEAST_WINDOW: f64 = 4.0 * PACKET;
const LARGEST_WINDOW: f64 = 4.0 * 1024.0 * 1024.0;
/// Light packets may go this far past the window, so that they do not wait for bulk data.
const LIGHT_HEADROOM: f64 = 12.0 * PACKET;
/// Allows for delayed acks and late timers.
const SLACK: Duration = Duration::from_millis(10);
/// The pacer pauses for at least this long, so that packets leave in batches, which is cheaper.
const PAUSE: Duration = Duration::from_millis(2);
/// On a short path the round trip is mostly the time that the hosts take to get round to a packet.
const LEAST_SPAN: Duration = Duration::from_millis(20);
/// The pacing gain of each round: probe, drain what that queued, then cruise.
const CYCLE: [f64; 8] = [1.25, 0.9, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
const DRAIN: usize = 1;
/// What a round with loss behind a queue leaves of the rate.
const YIELD: f64 = 0.8;

/// The state of delivery when a packet was sent. Its ack then gives a rate.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    delivered: u64,
    delivered_at: Instant,
    /// When the packet delivered last had been sent.
    sent_at: Instant,
    /// The sender had run out of data, so the rate says nothing of what the path can take.
    is_starved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// Doubling each round, until the rate has stayed near `best` for a few.
    Startup {
        best: f64,
        flat_rounds: u8,
    },
    Cycle(usize),
}

#[derive(Debug)]
pub struct Pace {
    latest: Stamp,
    starved_until: u64,
    /// The highest delivery rate of each recent round, in bytes a second, the newest first.
    rates: [f64; 10],
    round_ends: u64,
    has_overflowed: bool,
    phase: Phase,
    tokens: f64,
    refilled_at: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self {
            latest: Stamp { delivered: 0, delivered_at: now, sent_at: now, is_starved: true },
            starved_until: 0,
            rates: [0.0; 10],
            round_ends: 0,
            has_overflowed: false,
            phase: Phase::Startup { best: 0.0, flat_rounds: 0 },
            tokens: FIRST_WINDOW,
            refilled_at: now,
        }
    }

    /// Forgets the rate, after an outage that may have ended on another network.
    pub fn restart(&mut self, now: Instant) {
        *self = Self { latest: self.latest, round_ends: self.latest.delivered, ..Self::new(now) };
    }

    pub fn handle_sent(&mut self, now: Instant, size: usize, in_flight: usize) -> Stamp {
        if in_flight == 0 {
            (self.latest.delivered_at, self.latest.sent_at) = (now, now);
        }
        self.tokens = (self.tokens - size as f64).max(-LIGHT_HEADROOM);
        self.latest
    }

    /// There was room to send, and nothing to put in it.
    pub fn handle_starved(&mut self, in_flight: usize) {
        self.latest.is_starved = true;
        self.starved_until = self.latest.delivered + in_flight as u64;
    }

    pub fn handle_acked(
        &mut self,
        now: Instant,
        sent: Instant,
        size: usize,
        then: Stamp,
        rtt: &Rtt,
    ) {
        let delivered = self.latest.delivered + size as u64;
        let is_starved = self.latest.is_starved && delivered <= self.starved_until;
        self.latest = Stamp { delivered, delivered_at: now, sent_at: sent, is_starved };
        // Acks can bunch up, but nothing is delivered faster than it was sent.
        let interval = (now - then.delivered_at).max(sent - then.sent_at).max(PAUSE);
        let rate = (delivered - then.delivered) as f64 / interval.as_secs_f64();
        self.rates[0] = self.rates[0].max(rate);
        if then.delivered >= self.round_ends {
            self.round_ends = delivered;
            if !then.is_starved {
                self.end_round(rtt);
            }
        }
    }

    pub fn handle_lost(&mut self, rtt: &Rtt) {
        self.has_overflowed |= rtt.queue.is_likely() && !self.latest.is_starved;
    }

    fn end_round(&mut self, rtt: &Rtt) {
        let rate = self.highest_rate();
        self.phase = match self.phase {
            Phase::Startup { .. } if self.has_overflowed => Phase::Cycle(DRAIN),
            Phase::Startup { best, .. } if rate > best * 1.25 => {
                Phase::Startup { best: rate, flat_rounds: 0 }
            }
            Phase::Startup { flat_rounds, .. } if flat_rounds >= 2 || rtt.queue.is_likely() => {
                Phase::Cycle(DRAIN)
            }
            Phase::Startup { best, flat_rounds } => {
                Phase::Startup { best, flat_rounds: flat_rounds + 1 }
            }
            Phase::Cycle(step) => Phase::Cycle((step + 1) % CYCLE.len()),
        };
        if std::mem::take(&mut self.has_overflowed) {
            self.rates = self.rates.map(|each| each.min(rate * YIELD));
        }
        self.rates.rotate_right(1);
        self.rates[0] = 0.0;
    }

    /// When a packet of this class may go. `None` means after an ack.
    pub fn next_send(
        &mut self,
        now: Instant,
        class: Class,
        in_flight: usize,
        rtt: &Rtt,
    ) -> Option<Instant> {
        let rate = self.pacing_rate(rtt);
        let least_burst = if self.latest.is_starved { FIRST_WINDOW } else { 2.0 * PACKET };
        let earned = now.saturating_duration_since(self.refilled_at).as_secs_f64() * rate;
        self.tokens = (self.tokens + earned).min(least_burst.max(rate * SLACK.as_secs_f64()));
        self.refilled_at = now;
        let (headroom, wait) = match class {
            Class::Light => (LIGHT_HEADROOM, Duration::ZERO),
            Class::Bulk if self.tokens >= 0.0 => (0.0, Duration::ZERO),
            Class::Bulk => (0.0, Duration::from_secs_f64(-self.tokens / rate).max(PAUSE)),
        };
        ((in_flight as f64) < self.window(rtt) + headroom).then_some(now + wait)
    }

    /// The bytes that leave within a moment: enough to ask of a session ahead of time.
    pub fn allowance(&self, rtt: &Rtt) -> usize {
        (self.pacing_rate(rtt) * SLACK.as_secs_f64()).clamp(3.0 * PACKET, 256.0 * PACKET) as usize
    }

    fn window(&self, rtt: &Rtt) -> f64 {
        let (floor, jitter) = (rtt.queue.floor(), rtt.queue.jitter());
        // Where delay is very uneven, a window that went by the floor alone would starve itself.
        let roomy = |gain| (floor.mul_f64(gain) + jitter * 3 + SLACK / 2).max(rtt.queue.base());
        let span = match self.phase {
            Phase::Startup { .. } => roomy(1.6),
            Phase::Cycle(DRAIN) => floor.mul_f64(0.9) + jitter,
            Phase::Cycle(_) => roomy(1.3),
        };
        let span = span.max(LEAST_SPAN);
        (self.rate(rtt) * span.as_secs_f64()).clamp(LEAST_WINDOW, LARGEST_WINDOW)
    }

    fn pacing_rate(&self, rtt: &Rtt) -> f64 {
        self.rate(rtt)
            * match self.phase {
                Phase::Startup { .. } => 2.5,
                Phase::Cycle(step) => CYCLE[step],
            }
    }

    fn rate(&self, rtt: &Rtt) -> f64 {
        let least = match self.phase {
            Phase::Startup { .. } => FIRST_WINDOW / (rtt.queue.base() * 2 + SLACK).as_secs_f64(),
            Phase::Cycle(_) => PACKET / (rtt.smoothed() + SLACK).as_secs_f64(),
        };
        self.highest_rate().max(least)
    }

    fn highest_rate(&self) -> f64 {
        self.rates.into_iter().fold(0.0, f64::max)
    }
}
