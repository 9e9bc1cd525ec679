//! Congestion control, after BBR: a window on the bytes in flight, and a pacer.
//!
//! A game seldom has enough to send to find out what the path can take. So while the backlog keeps
//! running out, packets leave at the rate of the bottleneck, under a generous window. Once it does
//! not, the link sends at the rate that the path has been seen to deliver, tries a higher one now
//! and then, and keeps little more than one round trip's worth in flight.
//!
//! Loss alone does not slow it, since a radio loses packets at any rate. Loss behind a queue does,
//! which leaves room for senders that go by loss.

use std::time::Duration;

use web_time::Instant;

use super::rtt::Rtt;
use crate::link::{
    channels::Class,
    envelope::{MIN_PACKET, OVERHEAD, Urgency},
};

const PACKET: f64 = (MIN_PACKET + OVERHEAD) as f64;
/// Lets a message of 16 KiB leave at once.
const FIRST_WINDOW: f64 = 18.0 * PACKET;
const MIN_WINDOW: f64 = 3.0 * PACKET;
const MAX_WINDOW: f64 = 4.0 * 1024.0 * 1024.0;
/// Small messages may go this far past the window and the pacer, so as not to wait for bulk data.
const LIGHT_HEADROOM: f64 = 1.5 * PACKET;
/// Allows for delayed acks and late timers.
const SLACK: Duration = Duration::from_millis(10);
/// The pacer pauses for at least this long, so that packets leave in batches, which is cheaper.
const PAUSE: Duration = Duration::from_millis(2);
/// On a short path the round trip is mostly the time that the hosts take to get round to a packet.
const MIN_SPAN: Duration = Duration::from_millis(20);
/// The pacing gain of each round: probe, drain what that queued, then cruise.
const CYCLE: [f64; 8] = [1.25, 0.9, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
const PROBE: usize = 0;
const DRAIN: usize = 1;
/// A probe that raises the rate by this factor is repeated at once.
const GROWTH: f64 = 1.05;
/// What a round with loss behind a queue leaves of the rate.
const YIELD: f64 = 0.8;
/// The bursts of several senders overflow a shallow queue together. So each lost packet slows the
/// next bursts, and each delivered one speeds them up again.
const BURST_CUT: f64 = 0.6;
const BURST_REGROWTH: f64 = 1.003;
const MIN_BURST_GAIN: f64 = 0.125;
/// The pacer's headroom shrinks with that gain, or it would let a short burst through whole. This
/// part of it is left for small messages and their copies.
const MIN_HEADROOM_PART: f64 = 0.2;

/// The state of delivery when a packet was sent. Its ack then gives a rate.
#[derive(Clone, Copy, Debug)]
pub struct Stamp {
    delivered: u64,
    delivered_at: Instant,
    /// When the packet delivered last had been sent.
    sent_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// The backlog has run out in this round or the last.
    Unsaturated,
    /// The rate doubles each round, until it has stayed near `best` for a few.
    Startup {
        best: f64,
        flat_rounds: u8,
    },
    Cycle(usize),
}

#[derive(Debug)]
pub struct Congestion {
    latest: Stamp,
    /// The highest delivery rate of each recent saturated round, in bytes a second, newest first.
    rates: [f64; 10],
    /// The rate of the bottleneck, as the peer has measured it.
    bottleneck: Option<f64>,
    /// The part of that rate at which an unsaturated link sends its bursts.
    burst_gain: f64,
    /// The mean rate at which the link has had to send, in bytes a second.
    load: f64,
    /// A round ends once a packet is acked that was sent after this many bytes had been delivered.
    round_ends: u64,
    acked_from: u64,
    has_run_out: bool,
    has_overflowed: bool,
    /// The path has been filled once, so the first window no longer stands in for its rate.
    is_measured: bool,
    phase: Phase,
    rate_before_probe: f64,
    /// The round trip when this link's own queue had last been drained. Other senders may keep it far
    /// above the floor, and a window that went by the floor would then leave them the whole path.
    drained_rtt: Duration,
    tokens: f64,
    refilled_at: Instant,
}

impl Congestion {
    pub fn new(now: Instant) -> Self {
        Self {
            latest: Stamp { delivered: 0, delivered_at: now, sent_at: now },
            rates: [0.0; 10],
            bottleneck: None,
            burst_gain: 1.0,
            load: 0.0,
            round_ends: 0,
            acked_from: 0,
            has_run_out: true,
            has_overflowed: false,
            is_measured: false,
            phase: Phase::Unsaturated,
            rate_before_probe: 0.0,
            drained_rtt: Duration::ZERO,
            tokens: FIRST_WINDOW,
            refilled_at: now,
        }
    }

    /// Forgets the delivery rate, after an outage that may have ended on another network.
    pub fn restart(&mut self, now: Instant) {
        let Self { latest, bottleneck, .. } = *self;
        *self = Self { latest, bottleneck, round_ends: latest.delivered, ..Self::new(now) };
    }

    pub fn set_bottleneck(&mut self, rate: f64) {
        self.bottleneck = Some(rate);
    }

    pub fn handle_sent(&mut self, now: Instant, size: usize, in_flight: usize) -> Stamp {
        if in_flight == 0 {
            (self.latest.delivered_at, self.latest.sent_at) = (now, now);
        }
        self.tokens = (self.tokens - size as f64).max(-2.0 * LIGHT_HEADROOM);
        self.latest
    }

    /// There is nothing left to send, after a mean `load` in bytes a second.
    pub fn handle_run_out(&mut self, load: f64) {
        self.load = load;
        self.has_run_out = true;
    }

    pub fn handle_delivered(&mut self, now: Instant, sent: Instant, size: usize, then: Stamp) {
        let delivered = self.latest.delivered + size as u64;
        self.latest = Stamp { delivered, delivered_at: now, sent_at: sent };
        // Acks can bunch up, but nothing is delivered faster than it was sent.
        let interval = (now - then.delivered_at).max(sent - then.sent_at).max(PAUSE);
        let rate = (delivered - then.delivered) as f64 / interval.as_secs_f64();
        self.rates[0] = self.rates[0].max(rate);
        self.burst_gain = (self.burst_gain * BURST_REGROWTH).min(1.0);
        self.acked_from = self.acked_from.max(then.delivered);
    }

    /// Ends the round, if the ack that has just been handled completes it.
    pub fn handle_ack(&mut self, rtt: &Rtt) {
        if self.acked_from < self.round_ends {
            return;
        }
        self.round_ends = self.latest.delivered;
        let has_overflowed = std::mem::take(&mut self.has_overflowed);
        if std::mem::take(&mut self.has_run_out) {
            // The rate of such a round says nothing of what the path can take, so none is forgotten.
            (self.phase, self.drained_rtt) = (Phase::Unsaturated, Duration::ZERO);
            return;
        }
        let rate = self.highest_rate();
        if self.phase == Phase::Cycle(DRAIN) {
            self.drained_rtt = rtt.latest();
        }
        self.phase = match self.phase {
            Phase::Unsaturated => Phase::Startup { best: rate, flat_rounds: 0 },
            Phase::Startup { .. } if has_overflowed => Phase::Cycle(DRAIN),
            Phase::Startup { best, .. } if rate > best * 1.25 => {
                Phase::Startup { best: rate, flat_rounds: 0 }
            }
            Phase::Startup { flat_rounds, .. } if flat_rounds >= 2 || rtt.queue.is_likely() => {
                Phase::Cycle(DRAIN)
            }
            Phase::Startup { best, flat_rounds } => {
                Phase::Startup { best, flat_rounds: flat_rounds + 1 }
            }
            Phase::Cycle(DRAIN) if !has_overflowed && rate > self.rate_before_probe * GROWTH => {
                Phase::Cycle(PROBE)
            }
            Phase::Cycle(step) => Phase::Cycle((step + 1) % CYCLE.len()),
        };
        if self.phase == Phase::Cycle(PROBE) {
            self.rate_before_probe = rate;
        }
        self.is_measured |= matches!(self.phase, Phase::Cycle(_));
        if has_overflowed {
            self.rates = self.rates.map(|each| each.min(rate * YIELD));
        }
        self.rates.rotate_right(1);
        self.rates[0] = 0.0;
    }

    pub fn handle_lost(&mut self, packets: i32, rtt: &Rtt) {
        self.burst_gain = (self.burst_gain * BURST_CUT.powi(packets)).max(MIN_BURST_GAIN);
        // This link's own window allows a short queue, and a random loss may fall behind that.
        self.has_overflowed |= rtt.queue.is_likely() && rtt.queue.is_deep();
    }

    /// When a packet of this class may go. `None` means after an ack.
    pub fn poll_send_time(
        &mut self,
        now: Instant,
        class: Class,
        in_flight: usize,
        rtt: &Rtt,
    ) -> Option<Instant> {
        let rate = self.pacing_rate(rtt);
        let is_blind = self.phase == Phase::Unsaturated && self.bottleneck.is_none();
        let burst = if is_blind { FIRST_WINDOW } else { rate * SLACK.as_secs_f64() / 2.0 };
        let earned = now.saturating_duration_since(self.refilled_at).as_secs_f64() * rate;
        self.tokens = (self.tokens + earned).min(burst);
        self.refilled_at = now;
        let headroom = if class == Class::Light { LIGHT_HEADROOM } else { 0.0 };
        let part = if self.is_saturated() { 1.0 } else { self.burst_gain.max(MIN_HEADROOM_PART) };
        let wait = match self.tokens + headroom * part {
            0.0.. => Duration::ZERO,
            debt => Duration::from_secs_f64(-debt / rate).max(PAUSE),
        };
        ((in_flight as f64) < self.window(class, rtt) + headroom).then_some(now + wait)
    }

    /// Whether the backlog has lasted for a round trip or more.
    pub fn is_saturated(&self) -> bool {
        self.phase != Phase::Unsaturated
    }

    /// The bytes that have been acked, with their overhead.
    pub fn delivered(&self) -> u64 {
        self.latest.delivered
    }

    /// The bytes that leave within a moment: enough to ask of a session ahead of time.
    pub fn allowance(&self, rtt: &Rtt) -> usize {
        let rate = self.pacing_rate(rtt).min(self.rate(rtt) * 2.5);
        (rate * SLACK.as_secs_f64()).clamp(3.0 * PACKET, 256.0 * PACKET) as usize
    }

    fn window(&self, class: Class, rtt: &Rtt) -> f64 {
        let (floor, jitter) = (rtt.queue.floor(), rtt.queue.jitter());
        // Where delay is very uneven, a window that went by the floor alone would starve itself.
        let roomy = |gain| {
            let span = floor.mul_f64(gain) + jitter * 3 + SLACK / 2;
            span.max(rtt.queue.base()).max(self.drained_rtt.mul_f64(gain))
        };
        let span = match (self.phase, class) {
            (Phase::Unsaturated, Class::Light) => roomy(2.0) + Urgency::Lazy.ack_delay(),
            (Phase::Unsaturated | Phase::Startup { .. }, _) | (_, Class::Light) => roomy(1.6),
            (Phase::Cycle(DRAIN), _) => floor.mul_f64(0.9) + jitter,
            (Phase::Cycle(_), _) => roomy(1.3),
        };
        let least = if self.is_measured { MIN_WINDOW } else { FIRST_WINDOW };
        (self.rate(rtt) * span.max(MIN_SPAN).as_secs_f64()).clamp(least, MAX_WINDOW)
    }

    fn pacing_rate(&self, rtt: &Rtt) -> f64 {
        match (self.phase, self.bottleneck) {
            (Phase::Cycle(step), _) => self.rate(rtt) * CYCLE[step],
            (Phase::Unsaturated, Some(bottleneck)) => {
                (bottleneck * self.burst_gain).max(self.load * 2.0)
            }
            _ => self.rate(rtt) * 2.5,
        }
    }

    fn rate(&self, rtt: &Rtt) -> f64 {
        let least = if self.is_measured {
            PACKET / (rtt.smoothed() + SLACK).as_secs_f64()
        } else {
            let first = FIRST_WINDOW / (rtt.queue.base() * 2 + SLACK).as_secs_f64();
            first.min(self.bottleneck.unwrap_or(f64::MAX))
        };
        self.highest_rate().max(least)
    }

    fn highest_rate(&self) -> f64 {
        self.rates.into_iter().fold(0.0, f64::max)
    }
}
