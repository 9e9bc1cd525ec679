//! The origin's end of a link.

use std::net::SocketAddr;

use bytes::Bytes;
use web_time::Instant;

use super::{
    Carrier, ChannelId, Channels, End, Features, Hello, Limits, Report,
    core::{LinkCore, Role},
    envelope,
    greeting::Welcome,
};
use crate::{
    message::{Acceptance, Digest, Opening, Reason, Refusal},
    policy::earliest,
};

#[derive(Debug)]
pub struct OriginLink {
    core: LinkCore,
    welcome: Welcome,
    attempt: Option<u64>,
    owes_welcome: bool,
    /// Until an envelope comes, the edge may never have had the welcome.
    has_heard_edge: bool,
    is_over: bool,
}

impl OriginLink {
    pub(super) fn new(now: Instant, welcome: Welcome, limits: Limits, seed: u64) -> Self {
        let core =
            LinkCore::new(now, Role::Origin, Channels::on_origin(limits), welcome.hold, seed);
        Self {
            core,
            welcome,
            attempt: None,
            owes_welcome: false,
            has_heard_edge: false,
            is_over: false,
        }
    }

    /// A carrier greeted this link. If this says so, it replaces the present one; else drop it.
    pub fn handle_hello(&mut self, now: Instant, hello: &Hello, carrier: Carrier) -> bool {
        let wins = !self.is_over && Some(hello.attempt) > self.attempt;
        if wins {
            (self.attempt, self.owes_welcome) = (Some(hello.attempt), true);
            self.welcome.features = hello.features.intersection(Features::ALL);
            self.core.attach(now, carrier, self.welcome.features);
        }
        wins
    }

    /// Adds the session that a browser's first carrier has opened. It is owed an answer like any other.
    pub fn add_first_session(&mut self, now: Instant) -> ChannelId {
        self.core.channels.add_opened(now, ChannelId(0));
        ChannelId(0)
    }

    /// A new session. It is owed an [`OriginLink::answer`], and must be released whatever that is.
    pub fn poll_opening(&mut self) -> Option<(ChannelId, Opening)> {
        self.core.channels.poll_opening()
    }

    /// Where the edge says that a session's client is. Anyone can say anything.
    pub fn claimed_client(&self, id: ChannelId) -> Option<SocketAddr> {
        self.core.channels.get(id)?.client
    }

    pub fn answer(&mut self, id: ChannelId, verdict: Result<Acceptance, Refusal>) {
        self.core.channels.answer(id, verdict);
    }

    /// Ends the link and fails its sessions.
    pub fn end(&mut self, now: Instant, reason: Reason) {
        if !std::mem::replace(&mut self.is_over, true) {
            self.core.channels.cut_all(reason);
            self.handle_hangup(now);
        }
    }

    /// Once it is, drop its carrier and take it out of the directory.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Stands for the link in the directory and in logs, and gives no right to it.
    pub fn name(&self) -> Digest {
        self.welcome.secret.digest()
    }
}

impl End for OriginLink {
    fn channels(&mut self) -> &mut Channels {
        &mut self.core.channels
    }

    fn handle_packet(&mut self, now: Instant, packet: &[u8]) {
        if envelope::is_envelope(packet) {
            self.has_heard_edge = true;
            self.core.handle_envelope(now, packet);
        } else {
            // The edge repeats its hello until it is answered.
            self.owes_welcome = !self.is_over;
        }
    }

    fn handle_hangup(&mut self, now: Instant) {
        self.owes_welcome = false;
        self.core.detach(now);
    }

    fn handle_timeout(&mut self, now: Instant) {
        self.core.handle_timeout(now);
        // With neither a session nor a carrier, there is nothing to hold.
        let channels = &self.core.channels;
        let has_session = self.has_heard_edge && !channels.is_empty();
        let is_void = !has_session && channels.is_away() && self.report().is_none();
        if is_void || self.core.expires_at().is_some_and(|at| at <= now) {
            self.end(now, Reason::HoldExpired);
        }
    }

    fn set_packet_size(&mut self, size: usize) {
        self.core.set_packet_size(size);
    }

    fn poll_transmit(&mut self, now: Instant) -> Option<Bytes> {
        if std::mem::take(&mut self.owes_welcome) {
            return Some(self.welcome.encode());
        }
        self.core.poll_transmit(now)
    }

    fn poll_timeout(&self) -> Option<Instant> {
        earliest([self.core.poll_timeout(), self.core.expires_at()]).filter(|_| !self.is_over)
    }

    fn report(&self) -> Option<Report> {
        self.core.report()
    }
}
