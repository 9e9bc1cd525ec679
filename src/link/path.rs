//! One carrier's view of the network: what was acked, what was lost, and whether the peer answers
//! at all. `transmit` decides what to send from it.

mod copies;
mod flight;
mod loss;
mod pace;
mod queue;
mod receipts;
mod rtt;
mod transmit;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use copies::Copies;
use flight::{Flight, Packet, State};
use pace::Pace;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use receipts::Receipts;
use rtt::Rtt;

use super::{
    Carrier, Channels,
    channel::Arrival,
    envelope::{Ack, Header, LARGEST_PACKET, Piece, SMALLEST_PACKET, Urgency},
};
use crate::policy::earliest;

/// After this many timeouts with no ack between them, the path is out: only probes are sent.
const OUTAGE_TIMEOUTS: u32 = 3;
/// Each of those waits this much longer than the last.
const BACKOFF: f64 = 1.25;
/// TCP hides a loss behind a stall of at least its own timeout, which is no outage.
const TCP_STALL: Duration = Duration::from_millis(300);
/// TCP delivers what an outage held up, which looks like a long round trip and would hide the next.
const LONGEST_TCP_TIMEOUT: Duration = Duration::from_secs(1);
/// A path whose round trip is not yet known may just be slow.
const UNMEASURED_SILENCE: Duration = Duration::from_secs(3);
/// At the end of an outage, a peer answers well within this time of its host.
const STALL: Duration = Duration::from_secs(1);

/// What has been measured of a carrier, for metrics and logs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    pub carrier: Carrier,
    pub rtt: Duration,
    pub counts: Counts,
}

/// The packets sent on a carrier, and how many of them were lost, were copies and were resends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub packets: u64,
    pub lost: u64,
    pub copies: u64,
    pub resends: u64,
}

/// Timeouts in a row.
#[derive(Clone, Copy, Debug)]
struct Silence {
    since: Instant,
    timeouts: u32,
    last_timeout: Instant,
    host_answered_at: Option<Instant>,
}

#[derive(Debug)]
pub struct Path {
    carrier: Carrier,
    packet_size: usize,
    rtt: Rtt,
    receipts: Receipts,
    flight: Flight,
    pace: Pace,
    copies: Copies,
    /// The copies still to send, by time and by the packet that they follow.
    repeats: BTreeMap<(Instant, u64), transmit::Repeat>,
    next_number: u64,
    silence: Option<Silence>,
    /// Between 0 and 1, and drawn anew at each timeout, so that senders that collided part.
    dither: f64,
    answered_at: Instant,
    probed_at: Instant,
    wants_ping: bool,
    /// When the pacer or the probe timer next lets something go.
    resumes_at: Option<Instant>,
    counts: Counts,
    rng: SmallRng,
}

impl Path {
    pub fn new(now: Instant, carrier: Carrier, seed: u64) -> Self {
        Self {
            carrier,
            packet_size: if carrier == Carrier::Udp { SMALLEST_PACKET } else { LARGEST_PACKET },
            rtt: Rtt::new(now),
            receipts: Receipts::default(),
            flight: Flight::default(),
            pace: Pace::new(now),
            copies: Copies::new(now),
            repeats: BTreeMap::new(),
            next_number: 0,
            silence: None,
            dither: 0.0,
            answered_at: now,
            probed_at: now,
            wants_ping: true,
            resumes_at: None,
            counts: Counts::default(),
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    /// Says what the envelope brought.
    pub fn handle_envelope<'a>(
        &mut self,
        now: Instant,
        header: &Header,
        pieces: impl Iterator<Item = Piece<'a>>,
        channels: &mut Channels,
    ) -> Arrival {
        if let Some(ack) = header.ack.filter(|ack| ack.largest < self.next_number) {
            self.handle_ack(now, &ack, channels);
        }
        let arrivals = pieces.map(|piece| channels.handle_piece(now, piece));
        let arrival = arrivals.max().unwrap_or(Arrival::Duplicate);
        self.copies.handle_inbound(header.number.checked_sub(self.receipts.next()));
        self.receipts.handle_packet(now, header, arrival);
        arrival
    }

    fn handle_ack(&mut self, now: Instant, ack: &Ack, channels: &mut Channels) {
        let (was_out, newest) = (self.outage_since().is_some(), self.flight.newest_acked());
        let was_stalled = self.stalled_for(now) > STALL;
        let is_cumulative = self.carrier == Carrier::Tcp;
        let range = (if is_cumulative { 0 } else { ack.smallest() }, ack.largest);
        let is_covered = |number| is_cumulative || ack.covers(number);
        self.flight.acknowledge(range, is_covered, |packet| {
            let age = now.saturating_duration_since(packet.sent);
            if packet.number == ack.largest && Some(packet.number) > newest {
                self.rtt.handle_sample(now, age.saturating_sub(ack.delay));
            } else if packet.state == State::Dormant && Some(packet.number) < newest {
                self.rtt.handle_late(age.saturating_sub(ack.delay));
            }
            if let Some(largest) = packet.acked {
                self.receipts.handle_ack_arrived(largest);
            }
            packet.pieces.iter().for_each(|&piece| channels.handle_acked(piece));
            self.pace.handle_acked(now, packet.sent, packet.size, packet.stamp, &self.rtt);
            (self.silence, self.answered_at) = (None, now);
        });
        if was_out && self.silence.is_none() {
            self.pace.restart(now);
            if was_stalled {
                self.copies.handle_stall(now);
            }
        }
        if self.rtt.queue.is_standing() {
            self.copies.handle_queue(now, self.rtt.smoothed());
        }
        self.handle_timeout(now, channels);
    }

    pub fn handle_timeout(&mut self, now: Instant, channels: &mut Channels) {
        while let Some(packet) = self.flight.oldest_flying()
            && self.deadline(packet) <= now
        {
            let (sent, is_overtaken) = (packet.sent, self.is_overtaken(packet));
            if self.carrier == Carrier::Tcp {
                self.count_timeout(now, sent);
            } else if self.give_up_oldest(channels) && !is_overtaken {
                // What was sent before the last timeout shares its fate, and is no news.
                if self.silence.is_none_or(|silence| sent >= silence.last_timeout) {
                    self.count_timeout(now, sent);
                }
            } else if is_overtaken {
                self.pace.handle_lost(&self.rtt);
            }
        }
        while let Some(packet) = self.flight.pop_settled(self.rtt.smoothed()) {
            self.counts.lost += u64::from(packet.state != State::Acked);
            self.copies.handle_fate(now, packet.state == State::Acked, packet.is_twin);
        }
    }

    /// Says whether anything in the packet has to be sent again.
    fn give_up_oldest(&mut self, channels: &mut Channels) -> bool {
        let newest_acked = self.flight.newest_acked();
        let Some(packet) = self.flight.give_up_oldest() else { return false };
        let is_unanswered_ping =
            packet.urgency == Urgency::Immediate && newest_acked < Some(packet.number);
        self.wants_ping |= is_unanswered_ping;
        let resent = packet.pieces.iter().filter(|&&id| channels.handle_lost(id, packet.number));
        resent.count() > 0 || is_unanswered_ping
    }

    fn count_timeout(&mut self, now: Instant, sent: Instant) {
        let since = sent.max(self.answered_at);
        let first = Silence { since, timeouts: 0, last_timeout: now, host_answered_at: None };
        let silence = self.silence.get_or_insert(first);
        (silence.timeouts, silence.last_timeout) = (silence.timeouts.saturating_add(1), now);
        self.dither = self.rng.random();
    }

    fn is_overtaken(&self, packet: &Packet) -> bool {
        Some(packet.number) < self.flight.newest_acked()
    }

    fn deadline(&self, packet: &Packet) -> Instant {
        if self.is_overtaken(packet) {
            return packet.sent + self.rtt.patience();
        }
        let repeats = self.silence.map_or(0, |silence| silence.timeouts.min(OUTAGE_TIMEOUTS) - 1);
        let stretch = BACKOFF.powi(repeats as i32) * (1.0 + self.dither / 10.0);
        let timeout = (self.rtt.patience() + packet.urgency.ack_delay()).mul_f64(stretch);
        match self.carrier {
            Carrier::Udp => packet.sent + timeout,
            Carrier::Tcp => {
                let last = self.silence.map_or(self.answered_at, |silence| silence.last_timeout);
                packet.sent.max(last) + timeout.min(LONGEST_TCP_TIMEOUT) + TCP_STALL
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        earliest([
            self.flight.oldest_flying().map(|packet| self.deadline(packet)),
            self.repeats.first_key_value().map(|(&(due, _), _)| due),
            self.receipts.due(),
            self.resumes_at,
        ])
    }

    pub fn set_packet_size(&mut self, size: usize) {
        self.packet_size = size.clamp(SMALLEST_PACKET, LARGEST_PACKET);
    }

    /// Asks the peer for a sign of life.
    pub fn ping(&mut self) {
        self.wants_ping = true;
    }

    /// The peer's host has answered by another way, so the network is not why the peer is silent.
    pub fn handle_host_answered(&mut self, now: Instant) {
        if let Some(silence) = &mut self.silence {
            silence.host_answered_at.get_or_insert(now);
        }
    }

    /// How long the peer has been silent though its host answers.
    fn stalled_for(&self, now: Instant) -> Duration {
        let since = self.silence.and_then(|silence| silence.host_answered_at);
        since.map_or(Duration::ZERO, |since| now.saturating_duration_since(since))
    }

    /// When the peer stopped answering, if it has missed too many timeouts since.
    pub fn outage_since(&self) -> Option<Instant> {
        let silence = self.silence.filter(|silence| silence.timeouts >= OUTAGE_TIMEOUTS)?;
        (self.rtt.is_measured() || silence.last_timeout >= silence.since + UNMEASURED_SILENCE)
            .then_some(silence.since)
    }

    /// The unsent bytes that a channel may have, and still see a new frame leave promptly.
    pub fn allowance(&self) -> usize {
        if self.outage_since().is_some() { 0 } else { self.pace.allowance(&self.rtt) }
    }

    pub fn report(&self) -> Report {
        Report { carrier: self.carrier, rtt: self.rtt.smoothed(), counts: self.counts }
    }
}
