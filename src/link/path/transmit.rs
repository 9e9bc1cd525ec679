//! What a path sends next: a copy, a packet of light or bulk pieces, a probe, or a bare ack.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{
    Path,
    flight::{Packet, State},
};
use crate::link::{
    Carrier, Channels,
    channels::{Class, PieceId},
    envelope::{self, Header, Piece, SMALLEST_PACKET, Urgency},
    wire::width,
};

/// Just enough that the carrier does not put a copy in the same packet as the one before it.
const TWIN_GAP: Duration = Duration::from_micros(20);
const COPY_GAP: Duration = Duration::from_millis(3);
/// A packet and all its copies are most often lost to a fade, which the next ones should straddle.
const RESEND_GAP: Duration = Duration::from_millis(20);
/// Two such gaps reach most of the way to the next timeout on a usual path.
const FADE_GAP: Duration = Duration::from_millis(30);
/// The longest that the end of an outage goes unnoticed, while a session waits for it and not.
const PROBE_GAP: Duration = Duration::from_millis(100);
const IDLE_PROBE_GAP: Duration = Duration::from_secs(5);
/// An origin that has stalled gets the probes of all its edges at once, so those to it grow rarer.
const STALLED_PROBE_GAP: Duration = Duration::from_millis(800);
/// A probe carries a lost fragment up to this size, which then arrives a round trip sooner.
const PROBE_PAYLOAD: usize = 400;

/// The copies that a packet is still due.
#[derive(Debug)]
pub struct Repeat {
    pieces: Vec<PieceId>,
    size: usize,
    left: u8,
    gap: Duration,
}

/// A packet before it has a header.
struct Load {
    pieces: Vec<PieceId>,
    size: usize,
    urgency: Urgency,
    is_twin: bool,
}

impl Load {
    fn empty(urgency: Urgency) -> Self {
        Self { pieces: Vec::new(), size: 0, urgency, is_twin: false }
    }
}

impl Path {
    pub fn poll_transmit(&mut self, now: Instant, channels: &mut Channels) -> Option<Bytes> {
        self.resumes_at = None;
        let is_ack_due = self.receipts.due().is_some_and(|due| due <= now);
        let load = if self.outage_since().is_some() {
            self.repeats.clear();
            self.probe(now, is_ack_due, channels)
        } else {
            self.copy(now, channels)
                .or_else(|| self.fill(now, Class::Light, channels))
                .or_else(|| self.fill(now, Class::Bulk, channels))
                .or_else(|| self.wants_ping.then(|| Load::empty(Urgency::Immediate)))
        };
        let load = load.or_else(|| is_ack_due.then(|| Load::empty(Urgency::Unasked)))?;
        Some(self.seal(now, load, channels))
    }

    /// Hearing from the peer is the best moment for a probe, so an ack that is due becomes one.
    fn probe(&mut self, now: Instant, is_ack_due: bool, channels: &Channels) -> Option<Load> {
        if self.carrier == Carrier::Tcp {
            return None;
        }
        let busy_gap = (self.stalled_for(self.probed_at) * 2).clamp(PROBE_GAP, STALLED_PROBE_GAP);
        let gap = if channels.is_empty() { IDLE_PROBE_GAP } else { busy_gap };
        let due = self.probed_at + gap.mul_f64(1.0 - self.dither / 4.0);
        if now < due && !is_ack_due {
            self.resumes_at = Some(due);
            return None;
        }
        self.probed_at = now;
        let mut load = Load::empty(Urgency::Immediate);
        if let Some(id) = channels.first_lost()
            && let Some(Piece::Fragment { channel, sequence, fragment }) = channels.piece(id)
            && fragment.bytes.len() <= PROBE_PAYLOAD
        {
            load.pieces.push(id);
            load.size = envelope::piece_size(channel, sequence, fragment.bytes.len());
        }
        Some(load)
    }

    fn copy(&mut self, now: Instant, channels: &Channels) -> Option<Load> {
        loop {
            let entry = self.repeats.first_entry().filter(|entry| entry.key().0 <= now)?;
            let ((_, follows), mut repeat) = entry.remove_entry();
            repeat.pieces.retain(|&id| channels.piece(id).is_some());
            if repeat.pieces.is_empty()
                || repeat.size > self.room()
                || !self.may_send(now, Class::Light)
            {
                continue;
            }
            let load = Load {
                pieces: repeat.pieces.clone(),
                size: repeat.size,
                urgency: Urgency::Unasked,
                is_twin: repeat.gap == TWIN_GAP && follows + 1 == self.next_number,
            };
            self.schedule(now, Repeat { left: repeat.left - 1, ..repeat });
            self.counts.copies += 1;
            return Some(load);
        }
    }

    fn fill(&mut self, now: Instant, class: Class, channels: &mut Channels) -> Option<Load> {
        if channels.traffic() == 0 {
            if class == Class::Bulk {
                self.pace.handle_starved(self.flight.bytes());
            }
            return None;
        }
        if !self.may_send(now, class) {
            return None;
        }
        let is_lazy = class == Class::Light && self.silence.is_none() && self.copies.is_clean();
        let mut load = Load::empty(if is_lazy { Urgency::Lazy } else { Urgency::Prompt });
        let (room, mut has_resend, mut crowd) = (self.room(), false, 0);
        while let Some(piece) = channels.take(class, room - load.size) {
            load.pieces.push(piece.id);
            load.size += piece.size;
            has_resend |= piece.is_resend;
            crowd = crowd.max(piece.crowd);
        }
        if load.pieces.is_empty() {
            return None;
        }
        self.receipts.handle_spoke(now);
        if has_resend {
            load.urgency = Urgency::Prompt;
            self.counts.resends += 1;
        }
        if class == Class::Light && self.carrier == Carrier::Udp {
            self.plan_copies(now, &load, crowd, has_resend);
        }
        Some(load)
    }

    fn plan_copies(&mut self, now: Instant, load: &Load, crowd: usize, is_resend: bool) {
        // Resends are rare enough to have a copy even on a full path, and too often for a lost ack
        // to have more. But silence on a path with room is a fade, which may not be over yet.
        let is_fading = self.silence.is_some() && self.copies.is_unrestrained();
        let left = if is_resend { 1 + u8::from(is_fading) } else { self.copies.take(now, crowd) };
        if left > 0 {
            let gap = match is_resend {
                true if is_fading => FADE_GAP,
                true => RESEND_GAP,
                false if self.copies.wants_train() => TWIN_GAP,
                false => COPY_GAP,
            };
            let pieces = load.pieces.clone();
            self.schedule(now, Repeat { pieces, size: load.size, left, gap });
        }
    }

    /// Sets the time of the copy that follows the packet about to be sealed.
    fn schedule(&mut self, now: Instant, repeat: Repeat) {
        if repeat.left > 0 {
            self.repeats.insert((now + repeat.gap, self.next_number), repeat);
        }
    }

    fn may_send(&mut self, now: Instant, class: Class) -> bool {
        // A timeout may be a mere delay, so bulk data goes one packet at a time until an ack.
        if class == Class::Bulk
            && self.silence.is_some()
            && self.flight.bytes() >= SMALLEST_PACKET / 2
        {
            return false;
        }
        let at = self.pace.next_send(now, class, self.flight.bytes(), &self.rtt);
        self.resumes_at = at.filter(|&at| at > now);
        at == Some(now)
    }

    /// The bytes of the next packet that are left for pieces and an ack.
    fn room(&self) -> usize {
        // A copy carries the same pieces under a number that may be a byte longer.
        self.packet_size - 2 - width(self.next_number)
    }

    fn seal(&mut self, now: Instant, load: Load, channels: &mut Channels) -> Bytes {
        let Load { pieces, size, urgency, is_twin } = load;
        // A full packet repeats no ack, which keeps a run of them to one size.
        let wants_ack = self.receipts.due().is_some() || size < self.room() * 7 / 8;
        let ack =
            self.receipts.ack(now).filter(|ack| wants_ack && size + ack.size() <= self.room());
        if ack.is_some() {
            self.receipts.handle_ack_sent();
        }
        let number = self.next_number;
        let capacity = 1 + width(number) + ack.map_or(0, |ack| ack.size()) + size;
        let contents = pieces.iter().filter_map(|&id| channels.piece(id));
        let header = Header { number, urgency, ack, is_away: channels.is_away() };
        let bytes = envelope::encode(&header, contents, capacity);
        pieces.iter().for_each(|&id| channels.handle_sent(id, number));

        self.next_number += 1;
        self.counts.packets += 1;
        self.wants_ping &= urgency == Urgency::Unasked;
        let is_bare_ack = urgency == Urgency::Unasked && pieces.is_empty();
        let stamp = self.pace.handle_sent(now, bytes.len(), self.flight.bytes());
        self.flight.push(Packet {
            number,
            sent: now,
            size: bytes.len(),
            state: if is_bare_ack { State::Dormant } else { State::Flying },
            urgency,
            pieces,
            acked: ack.map(|ack| ack.largest),
            is_twin,
            stamp,
        });
        bytes
    }
}
