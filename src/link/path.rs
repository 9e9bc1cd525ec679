//! One carrier's view of the network. It takes the peer's envelopes, and decides what to send next:
//! small messages, then redundancy for them, then bulk data, or else a probe or a bare ack.

mod acks;
mod bottleneck;
mod budget;
mod congestion;
mod flight;
mod lag;
mod load;
mod loss;
mod parity;
mod queue;
mod recovery;
mod redundancy;
mod rtt;

use std::time::Duration;

use acks::AckTracker;
use bottleneck::BottleneckMeter;
use bytes::Bytes;
use congestion::Congestion;
use flight::{Packet, State};
use lag::Lag;
use parity::ParityDecoder;
use recovery::{Evidence, Haste, Recovery};
pub use redundancy::Spacing;
use redundancy::{Cause, Extra, Original, Redundancy};
use web_time::Instant;

use super::{
    Carrier, Channels, Features,
    channel::Arrival,
    channels::{Class, PieceId},
    envelope::{
        self, Ack, Body, FRAGMENT, Header, MAX_PACKET, MIN_PACKET, OVERHEAD, PADDING_HEADERS,
        PARITY_HEADERS, Parity, Piece, Urgency,
    },
    wire::width,
};
use crate::policy::earliest;

/// At the end of an outage, a peer answers well within this time of its host. One that took longer
/// had stalled, and has every link's backlog to take, so it is spared redundancy for a while.
const STALL: Duration = Duration::from_secs(1);
const REST_AFTER_STALL: Duration = Duration::from_secs(5);
/// After a longer outage, the network may be another one.
const LONG_OUTAGE: Duration = Duration::from_secs(1);
/// The longest that the end of an outage goes unnoticed, while a session waits for it and not.
const PROBE_GAP: Duration = Duration::from_millis(100);
const IDLE_PROBE_GAP: Duration = Duration::from_secs(5);
/// An origin that has stalled gets the probes of all its edges at once, so those to it grow rarer.
const STALLED_PROBE_GAP: Duration = Duration::from_millis(800);
/// Probes take no more than this part of the bottleneck, since a long queue looks like an outage.
const PROBE_PART: usize = 128;
/// The most that a narrow path adds to a timeout.
const MAX_SLACK: Duration = Duration::from_millis(60);
/// A probe carries a lost fragment up to this size, which then arrives a round trip sooner.
const PROBE_PAYLOAD: usize = 400;
/// A packet that is sent within this time of the last one follows it directly.
const PAIRED: Duration = Duration::from_micros(300);
/// The slowest bottleneck that a peer is believed to have measured, in bytes a second.
const SLOWEST_BOTTLENECK: u64 = 1000;

/// What has been measured of a carrier, for metrics and logs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Report {
    pub carrier: Carrier,
    pub rtt: Duration,
    pub counts: Counts,
}

/// The packets sent on a carrier, and how many of them were lost, were copies or parity, and were
/// resends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub packets: u64,
    pub lost: u64,
    pub copies: u64,
    pub resends: u64,
}

/// How well a carrier keeps up, in both directions together.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The bytes that it has delivered.
    pub bytes: u64,
    /// Either end has data that it cannot get through.
    pub is_behind: bool,
}

/// A packet before it has a header.
#[derive(Default)]
struct Draft {
    pieces: Vec<PieceId>,
    size: usize,
    urgency: Urgency,
    is_bulk: bool,
    is_in_group: bool,
    is_resend: bool,
    /// The fragments that would wait if it were lost.
    held_up: usize,
}

#[derive(Debug)]
pub struct Path {
    carrier: Carrier,
    packet_size: usize,
    acks: AckTracker,
    bottleneck: BottleneckMeter,
    decoder: ParityDecoder,
    recovery: Recovery,
    congestion: Congestion,
    redundancy: Redundancy,
    next_number: u64,
    sent_at: Instant,
    probed_at: Instant,
    wants_ping: bool,
    /// A timeout lets one packet past the window, whose ack tells what became of the others.
    may_exceed_window: bool,
    /// When the pacer, a redundant packet or the probe timer next lets something go.
    resumes_at: Option<Instant>,
    lag: Lag,
    is_peer_behind: bool,
    received: u64,
    counts: Counts,
}

impl Path {
    pub fn new(
        now: Instant,
        carrier: Carrier,
        spacing: Spacing,
        features: Features,
        seed: u64,
    ) -> Self {
        let is_lossy = carrier == Carrier::Udp;
        Self {
            carrier,
            packet_size: if is_lossy { MIN_PACKET } else { MAX_PACKET },
            acks: AckTracker::default(),
            bottleneck: BottleneckMeter::default(),
            decoder: ParityDecoder::default(),
            recovery: Recovery::new(now, carrier, seed),
            congestion: Congestion::new(now),
            redundancy: Redundancy::new(now, carrier, spacing, features),
            next_number: 0,
            sent_at: now,
            probed_at: now,
            wants_ping: true,
            may_exceed_window: false,
            resumes_at: None,
            lag: Lag::default(),
            is_peer_behind: false,
            received: 0,
            counts: Counts::default(),
        }
    }

    /// Says what the envelope brought.
    pub fn handle_envelope(
        &mut self,
        now: Instant,
        header: &Header,
        body: Body,
        channels: &mut Channels,
    ) -> Arrival {
        let size = body.0.len() + OVERHEAD;
        self.received += size as u64;
        self.is_peer_behind = header.is_behind;
        self.bottleneck.handle_packet(now, header.number, size, header.is_paired);
        if let Some(rate) = header.bottleneck {
            let rate = self.redundancy.handle_measured(rate.max(SLOWEST_BOTTLENECK) as f64);
            self.congestion.set_bottleneck(rate);
            // A browser's pacing hides the rate of the line.
            if self.redundancy.spacing() == Spacing::Kept {
                self.lag.handle_bottleneck(rate);
            }
        }
        if let Some(ack) = header.ack.filter(|ack| ack.largest < self.next_number) {
            self.handle_ack(now, &ack, channels);
        }
        self.redundancy.loss.handle_inbound(header.number.checked_sub(self.acks.next()));
        self.acks.record(now, header.number);

        self.decoder.expire(header.number);
        if header.is_in_group {
            self.decoder.handle_member(header.number, body.0);
        }
        let mut arrival = self.handle_body(now, body, channels);
        for (number, body) in self.decoder.rebuild() {
            if let Some(body) = Body::check(&body) {
                arrival = arrival.max(self.handle_body(now, body, channels));
                self.acks.record_rebuilt(number);
            }
        }
        self.acks.schedule(now, header, arrival);
        arrival
    }

    fn handle_body(&mut self, now: Instant, body: Body, channels: &mut Channels) -> Arrival {
        let arrivals = body.pieces().map(|piece| match piece {
            Piece::Fragment { channel, sequence, fragment } => {
                channels.handle_fragment(now, channel, sequence, fragment)
            }
            Piece::Credit { channel, limit } => {
                channels.handle_credit(channel, limit);
                Arrival::Duplicate
            }
            Piece::Parity(parity) => {
                self.decoder.handle_parity(parity);
                Arrival::Duplicate
            }
            Piece::Padding(_) => Arrival::Duplicate,
        });
        arrivals.max().unwrap_or(Arrival::Duplicate)
    }

    fn handle_ack(&mut self, now: Instant, ack: &Ack, channels: &mut Channels) {
        let (outage, stall) = (self.outage_since(), self.recovery.stalled_for(now));
        let newest = self.recovery.flight.newest_acked();
        if self.redundancy.budget.is_spending(now) {
            self.recovery.rtt.queue.hold_base();
        }
        self.recovery.handle_ack(now, ack, |packet| {
            if let Some(largest) = packet.acked {
                self.acks.handle_ack_arrived(largest);
            }
            packet.pieces.iter().for_each(|&piece| channels.handle_acked(piece));
            self.congestion.handle_delivered(now, packet.sent, packet.size, packet.stamp);
            self.lag.handle_delivered(packet.size);
        });
        if self.recovery.flight.newest_acked() > newest {
            self.congestion.handle_ack(&self.recovery.rtt);
            self.redundancy.budget.handle_round_trip(now, &self.recovery.rtt.queue);
        }
        if !self.recovery.is_silent() && outage.is_some_and(|since| now > since + LONG_OUTAGE) {
            self.congestion.restart(now);
            self.lag = Lag::default();
            if stall > STALL {
                self.redundancy.budget.suspend(now + REST_AFTER_STALL);
            }
        }
        self.handle_timeout(now, channels);
    }

    pub fn handle_timeout(&mut self, now: Instant, channels: &mut Channels) {
        let mut overtaken = 0;
        let budget = &self.redundancy.budget;
        self.recovery.haste = if budget.is_roomy() && !budget.is_withheld(now) {
            Haste::Eager
        } else {
            // Another player's message, of about the size of this one's, may be ahead in the queue.
            Haste::Cautious { slack: budget.burst_time().min(MAX_SLACK) }
        };
        self.recovery.handle_timeout(now, |packet, evidence| {
            let is_ping = packet.urgency == Urgency::Immediate && evidence == Evidence::Timeout;
            let pieces = packet.pieces.iter();
            let resent = pieces.filter(|&&id| channels.handle_lost(id, packet.number)).count();
            self.wants_ping |= is_ping;
            self.may_exceed_window |= resent > 0 && evidence == Evidence::Timeout;
            if resent > 0 {
                self.lag.handle_lost(now, packet.size);
            }
            overtaken += i32::from(evidence == Evidence::Overtaken);
            resent > 0 || is_ping
        });
        if overtaken > 0 {
            self.congestion.handle_lost(overtaken, &self.recovery.rtt);
        }
        while let Some(packet) = self.recovery.flight.pop_settled(self.recovery.rtt.smoothed()) {
            let has_arrived = packet.state == State::Acked;
            self.counts.lost += u64::from(!has_arrived);
            self.redundancy.handle_fate(now, has_arrived, packet.is_paired);
        }
    }

    pub fn poll_transmit(&mut self, now: Instant, channels: &mut Channels) -> Option<Bytes> {
        self.resumes_at = None;
        self.watch_backlog(now, channels);
        let is_ack_due = self.acks.due().is_some_and(|due| due <= now);
        let packet = if self.outage_since().is_some() {
            self.redundancy.discard_all();
            self.send_probe(now, is_ack_due, channels)
        } else {
            self.send_light(now, channels)
                .or_else(|| self.send_redundancy(now, channels))
                .or_else(|| self.send_bulk(now, channels))
        };
        if packet.is_some() {
            return packet;
        }
        let wants_ping = self.wants_ping && self.outage_since().is_none();
        let urgency = if wants_ping { Urgency::Immediate } else { Urgency::Unasked };
        let draft = Draft { urgency, ..Draft::default() };
        if !wants_ping && !is_ack_due {
            return None;
        }
        self.redundancy.handle_essential(now, OVERHEAD);
        Some(self.seal(now, draft, None, channels).0)
    }

    fn watch_backlog(&mut self, now: Instant, channels: &Channels) {
        let waiting = [Class::Bulk, Class::Light].into_iter().find(|&it| channels.has_waiting(it));
        if waiting.is_none() {
            self.congestion.handle_run_out(self.redundancy.budget.load());
            self.redundancy.close_group(now);
        }
        self.lag.update(
            now,
            waiting,
            self.recovery.rtt.queue.floor(),
            self.redundancy.loss.recent(),
        );
    }

    /// Hearing from the peer is the best moment for a probe, so an ack that is due becomes one.
    fn send_probe(
        &mut self,
        now: Instant,
        is_ack_due: bool,
        channels: &mut Channels,
    ) -> Option<Bytes> {
        if self.carrier == Carrier::Tcp {
            return None;
        }
        let stall = self.recovery.stalled_for(self.probed_at);
        let affordable = self.redundancy.budget.transmission_time(OVERHEAD * PROBE_PART);
        let busy_gap = (stall * 2).max(affordable).clamp(PROBE_GAP, STALLED_PROBE_GAP);
        let gap = if channels.is_empty() { IDLE_PROBE_GAP } else { busy_gap };
        let due = self.probed_at + gap.mul_f64(1.0 - self.recovery.dither() / 4.0);
        // A peer that keeps sending and never acks must not make the probes pile up.
        if now < due && (!is_ack_due || self.recovery.flight.is_crowded()) {
            self.resumes_at = Some(due);
            return None;
        }
        self.probed_at = now;
        let mut draft = Draft { urgency: Urgency::Immediate, ..Draft::default() };
        if self.redundancy.budget.is_tiny()
            && let Some(id) = channels.first_lost()
            && let Some(Piece::Fragment { channel, sequence, fragment }) = channels.piece(id)
            && fragment.bytes.len() <= PROBE_PAYLOAD
        {
            draft.pieces.push(id);
            draft.size = envelope::piece_size(channel, sequence, fragment.bytes.len());
        }
        Some(self.seal(now, draft, None, channels).0)
    }

    fn send_light(&mut self, now: Instant, channels: &mut Channels) -> Option<Bytes> {
        if !channels.has_waiting(Class::Light) || !self.poll_clearance(now, Class::Light) {
            return None;
        }
        let body_size = self.redundancy.open_group(now, channels.light_backlog(), self.packet_size);
        let mut draft = self.take(Class::Light, body_size.unwrap_or(self.room()), channels)?;
        draft.is_in_group = body_size.is_some() && draft.size + PARITY_HEADERS <= self.packet_size;
        draft.urgency = if draft.is_resend { Urgency::Prompt } else { self.choose_urgency(now) };
        let cause = match (draft.is_resend, self.recovery.is_silent()) {
            (false, _) => Cause::New,
            (true, false) => Cause::Lost,
            (true, true) => Cause::TimedOut,
        };
        let (number, pieces) = (self.next_number, draft.pieces.clone());
        let (held_up, is_in_group) = (draft.held_up, draft.is_in_group);
        let (packet, body) = self.seal_essential(now, draft, channels);
        let original = Original { number, pieces: &pieces, body, held_up, cause };
        if is_in_group {
            self.redundancy.handle_member(now, original);
        } else {
            self.redundancy.handle_single(now, original);
        }
        Some(packet)
    }

    /// A prompt ack finds a loss sooner, but may cost the peer a packet.
    fn choose_urgency(&mut self, now: Instant) -> Urgency {
        let is_pressed = self.recovery.is_silent() || self.congestion.is_saturated();
        let Some(wait) = self.acks.lazy_wait(now).filter(|_| !is_pressed) else {
            return Urgency::Prompt;
        };
        if self.redundancy.loss.is_negligible() {
            return Urgency::Lazy;
        }
        // Copies leave few random losses to be found, but a burst takes the copies too.
        let is_worthwhile = wait > self.recovery.rtt.smoothed() || self.redundancy.loss.is_bursty();
        if self.acks.is_peer_answering()
            || is_worthwhile && self.redundancy.budget.buy_ack(now, OVERHEAD)
        {
            Urgency::Prompt
        } else {
            Urgency::Lazy
        }
    }

    fn send_bulk(&mut self, now: Instant, channels: &mut Channels) -> Option<Bytes> {
        // A timeout may be a mere delay, so bulk data goes one packet at a time until an ack.
        let is_held = self.recovery.is_silent() && !self.may_exceed_window;
        if is_held || !channels.has_waiting(Class::Bulk) || !self.poll_clearance(now, Class::Bulk) {
            return None;
        }
        // Datagrams of one size can be handed to the kernel together. Over TCP, a packet holds up
        // small messages for as long as it takes to send.
        let size = match self.carrier {
            Carrier::Udp => FRAGMENT + 6,
            Carrier::Tcp => self.room().min(self.allowance() / 2),
        };
        let draft = Draft { urgency: Urgency::Prompt, ..self.take(Class::Bulk, size, channels)? };
        Some(self.seal_essential(now, draft, channels).0)
    }

    fn send_redundancy(&mut self, now: Instant, channels: &mut Channels) -> Option<Bytes> {
        if self.redundancy.budget.is_withheld(now)
            || self.congestion.is_saturated() && channels.has_waiting(Class::Light)
        {
            self.redundancy.discard_all();
        }
        // By this time a resend would be nearly as quick.
        let stale = now.checked_sub(self.recovery.rtt.smoothed().max(PROBE_GAP / 5));
        self.redundancy.discard_before(stale.unwrap_or(now));
        loop {
            let due = self.redundancy.due()?;
            if due > now {
                self.resumes_at = earliest([self.resumes_at, Some(due)]);
                return None;
            }
            if !self.poll_clearance(now, Class::Light) {
                return None;
            }
            let packet = match self.redundancy.pop(now)? {
                Extra::Copy { mut pieces, size } => {
                    pieces.retain(|&id| channels.piece(id).is_some());
                    if pieces.is_empty() || size > self.room() {
                        continue;
                    }
                    self.seal(now, Draft { pieces, size, ..Draft::default() }, None, channels)
                }
                Extra::Empty => {
                    let draft = Draft { urgency: Urgency::Prompt, ..Draft::default() };
                    return Some(self.seal(now, draft, None, channels).0);
                }
                Extra::Full => {
                    let padding = Piece::Padding(self.room() - PADDING_HEADERS);
                    let size = self.room();
                    let draft = Draft { urgency: Urgency::Prompt, size, ..Draft::default() };
                    return Some(self.seal(now, draft, Some(padding), channels).0);
                }
                Extra::Parity { group, index, symbol } => {
                    let parity = Parity {
                        first: group.first,
                        members: group.members,
                        index,
                        symbol: &symbol,
                    };
                    let (size, chance) = (parity.size(), (self.next_number, now));
                    if size > self.room()
                        || self.recovery.flight.extend(group.numbers(), chance) == 0
                    {
                        continue;
                    }
                    let draft = Draft { size, ..Draft::default() };
                    self.seal(now, draft, Some(Piece::Parity(parity)), channels)
                }
            };
            self.counts.copies += 1;
            return Some(packet.0);
        }
    }

    /// Fills a packet's body to about `size` bytes.
    fn take(&self, class: Class, size: usize, channels: &mut Channels) -> Option<Draft> {
        let mut draft = Draft { is_bulk: class == Class::Bulk, ..Draft::default() };
        loop {
            // A lost fragment cannot be cut again, so it may have the whole of an empty packet.
            let rest = size.saturating_sub(draft.size);
            let most = if draft.pieces.is_empty() { self.room() } else { rest };
            let Some(piece) = channels.take(class, rest, most) else { break };
            draft.pieces.push(piece.id);
            draft.size += piece.size;
            draft.is_resend |= piece.is_resend;
            draft.held_up = draft.held_up.max(piece.held_up);
        }
        (!draft.pieces.is_empty()).then_some(draft)
    }

    /// Says whether congestion control lets a packet go now. If it will later, sets the timer.
    fn poll_clearance(&mut self, now: Instant, class: Class) -> bool {
        let in_flight = if self.may_exceed_window { 0 } else { self.recovery.flight.bytes() };
        let at = self.congestion.poll_send_time(now, class, in_flight, &self.recovery.rtt);
        self.resumes_at = earliest([self.resumes_at, at.filter(|&at| at > now)]);
        at == Some(now)
    }

    /// The bytes of the next packet that are left for pieces and an ack.
    fn room(&self) -> usize {
        // A copy carries the same pieces under a number that may be a byte longer.
        self.packet_size - 2 - width(self.next_number)
    }

    fn seal_essential(
        &mut self,
        now: Instant,
        draft: Draft,
        channels: &mut Channels,
    ) -> (Bytes, Bytes) {
        self.may_exceed_window = false;
        self.counts.resends += u64::from(draft.is_resend);
        self.acks.handle_spoke(now);
        self.redundancy.handle_essential(now, draft.size + OVERHEAD);
        self.seal(now, draft, None, channels)
    }

    /// Gives the packet, and the part of it that is its body.
    fn seal(
        &mut self,
        now: Instant,
        draft: Draft,
        extra: Option<Piece>,
        channels: &mut Channels,
    ) -> (Bytes, Bytes) {
        let Draft { pieces, size, urgency, is_in_group, is_bulk, .. } = draft;
        let number = self.next_number;
        let stays_apart =
            self.redundancy.spacing() == Spacing::Kept || matches!(extra, Some(Piece::Padding(_)));
        let is_paired = self.carrier == Carrier::Udp && stays_apart && now < self.sent_at + PAIRED;
        let mut header = Header {
            number,
            urgency,
            ack: self.acks.ack(now),
            bottleneck: self.bottleneck.report(),
            is_away: channels.is_away(),
            is_behind: self.lag.is_behind(),
            is_paired,
            is_in_group,
        };
        // Bulk data repeats no ack, which keeps a run of its packets to one size.
        let is_worthwhile = self.acks.due().is_some() || !is_bulk;
        if !is_worthwhile || header.size() + size > self.packet_size {
            (header.ack, header.bottleneck) = (None, None);
        }
        if header.ack.is_some() {
            self.acks.handle_ack_sent(now);
            self.bottleneck.handle_reported();
        }
        let contents = pieces.iter().filter_map(|&id| channels.piece(id));
        let (bytes, body) = envelope::encode(&header, contents.chain(extra), size);
        pieces.iter().for_each(|&id| channels.handle_sent(id, number));

        (self.next_number, self.sent_at) = (number + 1, now);
        self.counts.packets += 1;
        self.wants_ping &= urgency == Urgency::Unasked;
        let is_bare_ack = urgency == Urgency::Unasked && body.is_empty();
        let size = body.len() + OVERHEAD;
        let stamp = self.congestion.handle_sent(now, size, self.recovery.flight.bytes());
        self.recovery.flight.push(Packet {
            number,
            sent: now,
            last_chance: (number, now),
            size,
            state: if is_bare_ack { State::Dormant } else { State::Flying },
            urgency,
            pieces,
            acked: header.ack.map(|ack| ack.largest),
            is_paired,
            stamp,
        });
        (bytes, body)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        earliest([self.recovery.poll_timeout(), self.acks.due(), self.resumes_at])
    }

    pub fn set_packet_size(&mut self, size: usize) {
        self.packet_size = size.clamp(MIN_PACKET, MAX_PACKET);
    }

    /// Asks the peer for a sign of life.
    pub fn ping(&mut self) {
        self.wants_ping = true;
    }

    /// The peer's host has answered by another way, so the network is not why the peer is silent.
    pub fn handle_host_answered(&mut self, now: Instant) {
        self.recovery.handle_host_answered(now);
    }

    /// When the peer stopped answering, if it has missed too many timeouts since.
    pub fn outage_since(&self) -> Option<Instant> {
        self.recovery.outage_since()
    }

    /// The unsent bytes that a channel may have, and still see a new frame leave promptly.
    pub fn allowance(&self) -> usize {
        if self.outage_since().is_some() {
            0
        } else {
            self.congestion.allowance(&self.recovery.rtt)
        }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            bytes: self.received + self.congestion.delivered(),
            is_behind: self.lag.is_behind() || self.is_peer_behind,
        }
    }

    pub fn report(&self) -> Report {
        Report { carrier: self.carrier, rtt: self.recovery.rtt.smoothed(), counts: self.counts }
    }
}
