//! Decides which packets are lost, and whether the peer answers at all.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use web_time::Instant;

use super::{
    flight::{Flight, Packet, State},
    rtt::Rtt,
};
use crate::link::{Carrier, envelope::Ack};

/// After this many timeouts with no ack between them, the path is out: only probes are sent.
const OUTAGE_TIMEOUTS: u32 = 3;
/// Each of those waits this much longer than the last.
const EAGER_BACKOFF: f64 = 1.25;
const CAUTIOUS_BACKOFF: f64 = 1.7;
/// TCP hides a loss behind a stall of at least its own timeout, which is no outage.
const TCP_STALL: Duration = Duration::from_millis(300);
/// TCP delivers what an outage held up, which looks like a long round trip and would hide the next.
const MAX_TCP_TIMEOUT: Duration = Duration::from_secs(1);
/// A path whose round trip is not yet known may just be slow.
const UNMEASURED_SILENCE: Duration = Duration::from_secs(3);

/// Timeouts in a row.
#[derive(Clone, Copy, Debug)]
struct Silence {
    since: Instant,
    timeouts: u32,
    last_timeout: Instant,
    host_answered_at: Option<Instant>,
}

/// How a packet was found to be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// A later packet was acked.
    Overtaken,
    /// Nothing was acked in time, which a queue can cause as well.
    Timeout,
}

/// How readily a timeout leads to a resend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Haste {
    /// The path has so much room that a needless resend does no harm.
    Eager,
    /// A timeout is longer by `slack` and backs off steeply. It resends one packet, and the rest wait
    /// for the ack of that one.
    Cautious { slack: Duration },
}

#[derive(Debug)]
pub struct Recovery {
    pub rtt: Rtt,
    pub flight: Flight,
    pub haste: Haste,
    carrier: Carrier,
    silence: Option<Silence>,
    /// Between 0 and 1, and drawn anew at each timeout, so that senders that collided part.
    dither: f64,
    /// When the last ack came that covered a new packet, and the last of any kind.
    answered_at: Instant,
    heard_at: Instant,
    rng: SmallRng,
}

impl Recovery {
    pub fn new(now: Instant, carrier: Carrier, seed: u64) -> Self {
        Self {
            rtt: Rtt::new(now),
            flight: Flight::default(),
            haste: Haste::Cautious { slack: Duration::ZERO },
            carrier,
            silence: None,
            dither: 0.0,
            answered_at: now,
            heard_at: now,
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    /// Shows `delivered` each packet whose content the peer is now known to have.
    pub fn handle_ack(&mut self, now: Instant, ack: &Ack, mut delivered: impl FnMut(&Packet)) {
        let newest = self.flight.newest_acked();
        self.heard_at = now;
        let is_cumulative = self.carrier == Carrier::Tcp;
        let range = (if is_cumulative { 0 } else { ack.smallest() }, ack.largest);
        let fate = |number| {
            if is_cumulative || ack.covers(number) {
                Some(State::Acked)
            } else {
                ack.has_rebuilt(number).then_some(State::Rebuilt)
            }
        };
        self.flight.acknowledge(range, fate, |packet| {
            let age = now.saturating_duration_since(packet.sent).saturating_sub(ack.delay);
            if packet.number == ack.largest && Some(packet.number) > newest {
                self.rtt.handle_sample(now, age);
            } else if packet.state == State::Dormant && Some(packet.number) < newest {
                self.rtt.handle_late(age);
            }
            delivered(packet);
            (self.silence, self.answered_at) = (None, now);
        });
    }

    /// Gives up the packets that are overdue. `requeue` says whether anything in one is sent again.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        mut requeue: impl FnMut(&Packet, Evidence) -> bool,
    ) {
        while let Some(packet) = self.flight.oldest_flying()
            && self.deadline(packet) <= now
        {
            let (sent, evidence) = (packet.sent, self.evidence(packet));

            if self.carrier == Carrier::Tcp {
                self.count_timeout(now, sent);
            } else if let Some(packet) = self.flight.give_up_oldest()
                && requeue(packet, evidence)
                && evidence == Evidence::Timeout
            {
                // What was sent before the last timeout shares its fate, and is no news.
                let is_news = self.silence.is_none_or(|silence| sent >= silence.last_timeout);
                if is_news || self.haste != Haste::Eager {
                    self.count_timeout(now, sent);
                }
            }
        }
    }

    fn count_timeout(&mut self, now: Instant, sent: Instant) {
        let since = sent.max(self.answered_at);
        let first = Silence { since, timeouts: 0, last_timeout: now, host_answered_at: None };
        let silence = self.silence.get_or_insert(first);
        (silence.timeouts, silence.last_timeout) = (silence.timeouts.saturating_add(1), now);
        self.dither = self.rng.random();
    }

    fn evidence(&self, packet: &Packet) -> Evidence {
        let is_overtaken = Some(packet.last_chance.0) < self.flight.newest_acked();
        if is_overtaken { Evidence::Overtaken } else { Evidence::Timeout }
    }

    fn deadline(&self, packet: &Packet) -> Instant {
        let sent = packet.last_chance.1;
        if self.evidence(packet) == Evidence::Overtaken {
            return sent + self.rtt.reordering_timeout();
        }
        let repeats = self.silence.map_or(0, |silence| silence.timeouts.min(OUTAGE_TIMEOUTS) - 1);
        let (backoff, slack) = match (self.haste, self.carrier) {
            (Haste::Cautious { slack }, Carrier::Udp) => (CAUTIOUS_BACKOFF, slack),
            _ => (EAGER_BACKOFF, Duration::ZERO),
        };
        let stretch = backoff.powi(repeats as i32) * (1.0 + self.dither / 10.0);
        // An ack that could have covered the packet has come without it, so no later one is awaited.
        let is_omitted = self.heard_at >= sent + self.rtt.timeout() && self.silence.is_none();
        let wait = if is_omitted { Duration::ZERO } else { packet.urgency.ack_delay() };
        let timeout = (self.rtt.timeout() + wait + slack).mul_f64(stretch);
        let last_timeout = self.silence.map(|silence| silence.last_timeout);
        match self.carrier {
            Carrier::Udp if self.haste == Haste::Eager => sent + timeout,
            Carrier::Udp => sent.max(last_timeout.unwrap_or(sent)) + timeout,
            Carrier::Tcp => {
                let last = last_timeout.unwrap_or(self.answered_at);
                sent.max(last) + timeout.min(MAX_TCP_TIMEOUT) + TCP_STALL
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.flight.oldest_flying().map(|packet| self.deadline(packet))
    }

    /// The peer's host has answered by another way, so the network is not why the peer is silent.
    pub fn handle_host_answered(&mut self, now: Instant) {
        if let Some(silence) = &mut self.silence {
            silence.host_answered_at.get_or_insert(now);
        }
    }

    /// How long the peer has been silent though its host answers.
    pub fn stalled_for(&self, now: Instant) -> Duration {
        let since = self.silence.and_then(|silence| silence.host_answered_at);
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// Whether a packet has timed out since the last ack.
    pub fn is_silent(&self) -> bool {
        self.silence.is_some()
    }

    /// When the peer stopped answering, if it has missed too many timeouts since.
    pub fn outage_since(&self) -> Option<Instant> {
        let silence = self.silence.filter(|silence| silence.timeouts >= OUTAGE_TIMEOUTS)?;
        (self.rtt.is_measured() || silence.last_timeout >= silence.since + UNMEASURED_SILENCE)
            .then_some(silence.since)
    }

    pub fn dither(&self) -> f64 {
        self.dither
    }
}
