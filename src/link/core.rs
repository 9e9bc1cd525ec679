//! What both ends of a link do alike: keep the channels on one path after another, check that a
//! quiet peer is still there, and tell how long it has been away.

use std::time::Duration;

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use web_time::Instant;

use super::{
    Carrier, Channels, Features, Report,
    channel::Arrival,
    envelope,
    path::{Path, Progress, Spacing},
};
use crate::policy::earliest;

/// A shorter outage, or a change of carrier, is not worth telling the sessions of.
const AWAY_AFTER: Duration = Duration::from_millis(750);
/// Well within the 30 s after which a NAT may forget a UDP flow.
const MAX_KEEPALIVE: Duration = Duration::from_secs(15);
const MIN_KEEPALIVE: Duration = Duration::from_millis(500);
/// When a steady stream of this many packets stops for `LULL`, the edge checks at once: only a
/// packet from the edge can tell the origin of its new address.
const STREAK: u32 = 8;
const LULL: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Edge,
    Origin,
}

/// Whether the sessions know of the outage that is going on.
#[derive(Clone, Copy, Debug)]
enum Absence {
    None,
    Untold,
    Told,
}

#[derive(Debug)]
pub struct LinkCore {
    pub channels: Channels,
    pub hold: Duration,
    pub spacing: Spacing,
    role: Role,
    path: Option<Path>,
    /// When the peer stopped answering, or the carrier was lost.
    down_since: Option<Instant>,
    absence: Absence,
    quiet_since: Instant,
    streak: u32,
    rng: SmallRng,
}

impl LinkCore {
    pub fn new(now: Instant, role: Role, channels: Channels, hold: Duration, seed: u64) -> Self {
        Self {
            channels,
            hold,
            spacing: Spacing::Kept,
            role,
            path: None,
            down_since: Some(now),
            absence: Absence::None,
            quiet_since: now,
            streak: 0,
            rng: SmallRng::seed_from_u64(seed),
        }
    }

    pub fn attach(&mut self, now: Instant, carrier: Carrier, features: Features) {
        self.channels.features = features;
        self.path = Some(Path::new(now, carrier, self.spacing, features, self.rng.random()));
        self.channels.resend_all();
        if self.role == Role::Origin {
            self.note_absence(now >= self.quiet_since + AWAY_AFTER);
        }
        self.quiet_since = now;
        self.refresh(now);
    }

    pub fn detach(&mut self, now: Instant) {
        self.path = None;
        self.down_since.get_or_insert(now);
        self.refresh(now);
    }

    /// A malformed packet is dropped, like a lost one.
    pub fn handle_envelope(&mut self, now: Instant, packet: &[u8]) {
        let Some(path) = &mut self.path else { return };
        let Some((header, body)) = envelope::decode(packet) else { return };
        let arrival = path.handle_envelope(now, &header, body, &mut self.channels);
        self.note_absence(header.is_away);
        if now >= self.quiet_since + LULL {
            self.streak = 0;
        }
        self.streak = self.streak.saturating_add(u32::from(arrival != Arrival::Duplicate));
        self.quiet_since = now;
        self.refresh(now);
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.keepalive_at().is_some_and(|at| at <= now) {
            self.ping(now);
        }
        if let Some(path) = &mut self.path {
            path.handle_timeout(now, &mut self.channels);
        }
        self.refresh(now);
    }

    pub fn ping(&mut self, now: Instant) {
        (self.quiet_since, self.streak) = (now, 0);
        self.path.iter_mut().for_each(Path::ping);
    }

    pub fn handle_host_answered(&mut self, now: Instant) {
        self.path.iter_mut().for_each(|path| path.handle_host_answered(now));
    }

    pub fn set_packet_size(&mut self, size: usize) {
        if let Some(path) = &mut self.path {
            path.set_packet_size(size);
        }
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<Bytes> {
        self.path.as_mut()?.poll_transmit(now, &mut self.channels)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let away_at = self.stalled_since().map(|since| since + AWAY_AFTER);
        earliest([
            self.path.as_ref().and_then(Path::poll_timeout),
            self.keepalive_at(),
            away_at.filter(|_| !self.channels.is_away()),
        ])
    }

    /// When the peer will have been away for longer than `hold`.
    pub fn expires_at(&self) -> Option<Instant> {
        self.stalled_since()?.checked_add(self.hold.max(AWAY_AFTER))
    }

    /// When the peer stopped answering, if nothing can be sent to it now.
    pub fn stalled_since(&self) -> Option<Instant> {
        self.down_since
    }

    pub fn progress(&self) -> Option<Progress> {
        self.path.as_ref().map(Path::progress)
    }

    pub fn report(&self) -> Option<Report> {
        self.path.as_ref().map(Path::report)
    }

    /// An end with nothing to send does not notice an outage. Its sessions still hear of it, just
    /// before the backlog, which would otherwise look like a flood.
    fn note_absence(&mut self, is_peer_away: bool) {
        match (self.absence, is_peer_away) {
            (Absence::None, true) => self.absence = Absence::Untold,
            (Absence::Untold, false) => self.channels.tell_past_absence(),
            _ => {}
        }
        if !is_peer_away {
            self.absence = Absence::None;
        }
    }

    fn keepalive_at(&self) -> Option<Instant> {
        self.path.as_ref()?;
        let keepalive = (self.hold / 4).clamp(MIN_KEEPALIVE, MAX_KEEPALIVE);
        Some(match self.role {
            Role::Edge if self.streak >= STREAK => self.quiet_since + keepalive.min(LULL),
            Role::Edge => self.quiet_since + keepalive,
            // The origin asks only when the edge has missed its turn.
            Role::Origin => self.quiet_since + keepalive + keepalive / 4,
        })
    }

    fn refresh(&mut self, now: Instant) {
        if let Some(path) = &self.path {
            self.down_since = path.outage_since();
        }
        let is_away = self.stalled_since().is_some_and(|since| now >= since + AWAY_AFTER);
        if is_away {
            self.absence = Absence::Told;
        }
        self.channels.set_state(self.path.as_ref().map_or(0, Path::allowance), is_away);
    }
}
