//! What a session shows to an operator: its present state, its outcomes and its trace.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use crate::{
    message::{Digest, Frame, PeerEvent, Side},
    net::Client,
    session::{Awaited, Report, Session, Verdict},
    telemetry::journal::{Entry, Journal},
    upstream::Destination,
};

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub number: u64,
    pub address: SocketAddr,
    pub linked: bool,
    pub upstream: Option<Arc<Destination>>,
    pub player: Option<Digest>,
    pub age: Duration,
    pub held_for: Option<Duration>,
    pub buffered_bytes: usize,
    pub pending: usize,
    /// The oldest of the pending requests.
    pub awaited: Vec<Awaited>,
}

/// The facts about a session that its machine has no need of.
pub(super) struct Inspection {
    pub number: u64,
    pub client: Client,
    /// There is none while the session has no server, or only relays to another process.
    pub upstream: Option<Arc<Destination>>,
    opened: Instant,
}

impl Inspection {
    pub fn new(number: u64, client: &Client) -> Self {
        Self { number, client: *client, upstream: None, opened: Instant::now() }
    }

    pub fn snapshot(&self, session: &Session, requests: usize, now: Instant) -> Snapshot {
        Snapshot {
            number: self.number,
            address: self.client.address,
            linked: session.is_linked(),
            upstream: self.upstream.clone(),
            player: session.player_id(),
            age: now - self.opened,
            held_for: session.away_since().map(|since| now - since),
            buffered_bytes: session.buffered_bytes(),
            pending: session.pending_requests(),
            awaited: session.awaited(now).take(requests).collect(),
        }
    }

    /// The everyday request, which matches no route and gets its reply, is not worth an entry.
    pub fn record(&self, journal: &Journal, player: Option<Digest>, report: &Report) {
        let notable = report.route.position().is_some() || report.verdict != Verdict::Answered;
        journal.record(notable, journal.is_traced(Some(self.number), player), || Entry {
            session: Some(self.number),
            player,
            id: report.address.as_ref().map(|address| address.id().to_string()),
            route: report.route.label().to_owned(),
            state: report.verdict.label(),
            outcome: match report.verdict {
                Verdict::Failed(failure) => Some(failure.outcome),
                _ => None,
            },
            started: SystemTime::now() - report.elapsed,
            elapsed: report.elapsed,
            tries: report.tries,
        });
    }

    /// Logs what arrived, and never its content.
    pub fn trace(&self, journal: &Journal, player: Option<Digest>, from: Side, event: &PeerEvent) {
        if !journal.is_traced(Some(self.number), player) {
            return;
        }
        let (what, bytes) = match event {
            PeerEvent::Frame(Frame::Data(message)) => ("message", Some(message.bytes.len())),
            PeerEvent::Frame(Frame::Close(_) | Frame::HalfClose) => ("close", None),
            PeerEvent::Frame(_) => return,
            PeerEvent::Away => ("away", None),
            PeerEvent::Linked => ("linked", None),
            PeerEvent::Back => ("back", None),
            PeerEvent::Failed(reason) => (reason.label(), None),
        };
        tracing::info!(
            target: crate::telemetry::log::UNLIMITED,
            session = self.number,
            player = player.map(display),
            ?from,
            bytes,
            "trace: {what}"
        );
    }
}
