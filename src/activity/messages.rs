//! Watches the messages of one session, and matches the server's replies to them.
//!
//! It keeps its own table of ids, since the session's leaves out what no rule needs and, in observe
//! mode, what a rule would have stopped.

use std::{
    collections::hash_map::Entry,
    hash::{BuildHasher, Hasher},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use http::header::{AUTHORIZATION, COOKIE};
use smallvec::SmallVec;

use super::{
    connection::Connection,
    history::Labels,
    labels::Sources,
    names,
    proxy::Activity,
    request::{Arrival, Expects, Guard, Request, Sender},
    routes::Transport,
};
use crate::{
    limits::network,
    message::{CLIENT_TIMEOUT, Close, DOUBLE_TAP, Digest, Frame, Opening, PeerEvent, Unprotected},
    protocol::{Codec, Id, Kind, Packet},
    rules::{
        ConnectionEnd, Dedup, LATE_REPLY_WAIT, ReplyKind, RequestEvent, RequestWatcher, Watched,
    },
    session::{Matched, SessionWatcher},
};

/// A client's account id and its retries from an earlier connection come among this many messages.
const FIRST_MESSAGES: u64 = 32;
/// A request whose reply need not come is forgotten once this many others have followed it.
const OPEN_ENDED_KEPT: u64 = 32;
/// Where replies carry no id, a request keeps its position in their order for this long.
const ORDERED_WAIT: Duration = Duration::from_secs(60);
/// Where no rule reads a request, a longer reply is not searched for the mark of an error.
const MAX_ERROR_LEN: usize = 8 * 1024;

pub(super) struct Messages {
    activity: Arc<Activity>,
    connection: Arc<Connection>,
    has_connection_ended: bool,
    address: IpAddr,
    /// Stands for the client while there is no player.
    own_key: u64,
    caller: u64,
    labels: Labels,
    /// Whether `account` may be in a message.
    seeks_account: bool,
    unprotected: Option<Unprotected>,
    received: u64,
    /// Equal ids are answered first in, first out.
    awaited: HashMap<Id, SmallVec<[SentRequest; 1]>>,
    awaited_count: usize,
    longest_id: usize,
    /// When there are this many, those that will never be answered are dropped.
    next_sweep: usize,
}

struct SentRequest {
    watched: Watched,
    route: Matched,
    sent: Instant,
    /// How many messages had been received when it was sent.
    number: u64,
}

impl Messages {
    pub fn new(activity: Arc<Activity>, opening: &Opening, address: IpAddr) -> Self {
        let settings = activity.settings.get();
        let head = match opening {
            Opening::WebSocket(upgrade) => Some((&upgrade.target, &upgrade.headers)),
            Opening::Stream | Opening::Http => None,
        };
        let sources = Sources { head, field: &|_| None };
        let caller = head.map(|(target, headers)| {
            // Socket.IO clients change these two with each connection.
            let is_stable = |pair: &&str| !pair.starts_with("t=") && !pair.starts_with("sid=");
            let query: Vec<_> = target.query().unwrap_or("").split('&').filter(is_stable).collect();
            (target.path(), query, headers.get(AUTHORIZATION), headers.get(COOKIE))
        });
        Self {
            connection: Arc::default(),
            has_connection_ended: false,
            address,
            own_key: rand::random(),
            caller: activity.hash((network(address), caller)),
            labels: Labels { player: sources.bearer(), account: sources.account(&settings) },
            seeks_account: !settings.account.is_empty(),
            unprotected: None,
            received: 0,
            awaited: HashMap::default(),
            awaited_count: 0,
            longest_id: 0,
            next_sweep: 0,
            activity,
        }
    }

    fn read_account(&mut self, packet: &Packet, codec: &Codec) {
        let sources = Sources { head: None, field: &|path| codec.field(packet, path) };
        self.labels.account =
            sources.account(&self.activity.settings.get()).or(self.labels.account);
    }

    /// Sorting a message's keys is too costly for the path that no rule touches.
    fn content(&self, packet: &Packet, route: &Matched, codec: &Codec) -> u64 {
        if is_guarded(route) || route.rules().observe {
            let ignored = route.dedup.as_ref().map(Dedup::ignored_with_key).unwrap_or_default();
            return codec.canonical_content(packet, &ignored.fields).short();
        }
        let mut hasher = self.activity.hasher.build_hasher();
        codec.hash_content(packet, &mut hasher);
        hasher.finish()
    }

    fn sweep(&mut self, limit: usize, now: Instant) {
        let (received, is_full) = (self.received, self.awaited_count >= limit);
        let is_kept = |it: &mut SentRequest| {
            let is_open_ended = it.route.position().is_none()
                && it.route.rules().protocol.has_open_ended_requests();
            let max_after = if is_open_ended { OPEN_ENDED_KEPT } else { limit as u64 / 2 };
            now < it.sent + LATE_REPLY_WAIT
                && (received - it.number < max_after || !(is_open_ended || is_full))
        };
        self.awaited.retain(|_, awaited| {
            awaited.retain(is_kept);
            !awaited.is_empty()
        });
        self.awaited_count = self.awaited.values().map(SmallVec::len).sum();
        self.next_sweep = (2 * self.awaited_count).max(2 * OPEN_ENDED_KEPT as usize).min(limit);
        self.awaited.shrink_to(self.next_sweep);
    }

    fn end_connection(&mut self, end: ConnectionEnd, now: Instant) {
        if !std::mem::replace(&mut self.has_connection_ended, true) {
            self.connection.end(end, now);
            self.activity.doubles.lock().leave_behind(self.own_key, self.caller, now);
        }
    }
}

impl SessionWatcher for Messages {
    fn client_event(&mut self, event: &PeerEvent, now: Instant) {
        match event {
            PeerEvent::Failed(_) | PeerEvent::Frame(Frame::Close(Close::Abrupt)) => {
                self.end_connection(ConnectionEnd::Failed, now);
            }
            PeerEvent::Frame(Frame::Close(_) | Frame::HalfClose) => {
                self.end_connection(ConnectionEnd::Orderly, now);
            }
            PeerEvent::Frame(_) => {
                // The client of a held session has come back.
                if std::mem::take(&mut self.has_connection_ended) {
                    self.connection = Arc::default();
                }
                // A frame may have crossed the newest replies on its way.
                if let Some(time) = now.checked_sub(DOUBLE_TAP) {
                    self.connection.confirm_until(time);
                }
            }
            PeerEvent::Away => self.connection.set_away(true),
            PeerEvent::Back => self.connection.set_away(false),
            PeerEvent::Linked => {}
        }
    }

    fn unprotected(&mut self, reason: Unprotected) {
        if matches!(reason, Unprotected::NoPlayer | Unprotected::KeyMissing) {
            self.unprotected = Some(reason);
        }
    }

    fn received(
        &mut self,
        packet: &Packet,
        route: &Matched,
        player: Option<Digest>,
        codec: &Codec,
        now: Instant,
    ) -> Option<Watched> {
        self.received += 1;
        let (is_early, is_guarded) = (self.received <= FIRST_MESSAGES, is_guarded(route));
        let is_login = route.login || packet.kind == Kind::Handshake;
        if self.seeks_account
            && (is_login || (is_early || is_guarded) && self.labels.account.is_none())
        {
            self.read_account(packet, codec);
        }
        let unprotected = self.unprotected.take();
        let expects = match packet.kind {
            Kind::Request if packet.id.is_none() => Expects::Nothing,
            Kind::Request if codec.is_open_ended(packet) && !is_guarded => Expects::MaybeReply,
            Kind::Request => Expects::Reply,
            Kind::Notification => Expects::Nothing,
            _ => return None,
        };
        let player = player.map(Digest::short);
        let arrival = Arrival {
            transport: Transport::Message,
            name: &names::of_message(packet.route()),
            route,
            expects,
            sender: Sender {
                address: self.address,
                client: player.unwrap_or(self.own_key),
                caller: (player.is_none() && is_early).then_some(self.caller),
                is_anonymous: false,
            },
            is_harmless: false,
            content: Some(self.content(packet, route, codec)),
            guard: is_guarded.then(|| Guard {
                label: route.label(),
                labels: Labels { player: player.or(self.labels.player), ..self.labels },
                id: packet.id.as_ref().map(Id::to_string),
            }),
            connection: &self.connection,
        };
        let request = Request::new(&self.activity, arrival, now);
        if let Some(reason) = unprotected {
            request.note(RequestEvent::Unprotected(reason), now);
        }
        // In observe mode every message runs, whatever the session makes of it.
        if route.rules().observe {
            self.sent(request, packet, route.clone(), now);
            return None;
        }
        Some(request)
    }

    fn sent(&mut self, watched: Watched, packet: &Packet, route: Matched, now: Instant) {
        watched.note(RequestEvent::Sent, now);
        let Some(id) = packet.id.clone() else { return };
        let rules = route.rules();
        if self.awaited_count >= self.next_sweep {
            self.sweep(2 * rules.limits.pending, now);
        }
        self.longest_id = self.longest_id.max(id.heap_bytes());
        let number = self.received;
        let awaited = self.awaited.entry(id).or_default();
        self.awaited_count -= awaited.len();
        // A request that the server has ignored must not take the replies of all that follow it.
        if !awaited.is_empty() {
            let wait =
                if rules.protocol.matches_by_order() { ORDERED_WAIT } else { CLIENT_TIMEOUT };
            awaited.retain(|it| now < it.sent + wait);
        }
        awaited.push(SentRequest { watched, route, sent: now, number });
        self.awaited_count += awaited.len();
    }

    fn replied(&mut self, reply: &Packet, codec: &Codec, now: Instant) {
        let Some(Entry::Occupied(mut entry)) = reply.id.clone().map(|id| self.awaited.entry(id))
        else {
            return;
        };
        let SentRequest { watched, route, .. } = entry.get_mut().remove(0);
        if entry.get().is_empty() {
            entry.remove();
        }
        self.awaited_count -= 1;
        if route.login && self.seeks_account {
            self.read_account(reply, codec);
        }
        let is_read = reply.message.bytes.len() <= MAX_ERROR_LEN
            || is_guarded(&route)
            || route.rules().observe;
        let is_released = route.release.as_ref().is_some_and(|it| codec.matches(reply, it));
        let kind = if is_released {
            ReplyKind::Declined
        } else if !is_read || !codec.is_declined(reply) {
            ReplyKind::Success
        } else if codec.is_inconclusive(reply) {
            ReplyKind::Inconclusive
        } else {
            ReplyKind::Declined
        };
        watched.note(RequestEvent::Replied(kind, None), now);
    }

    fn memory_bytes(&self) -> usize {
        self.awaited.capacity() * size_of::<(Id, SmallVec<[SentRequest; 1]>)>()
            + self.awaited_count * (Request::BYTES + self.longest_id)
            + self.connection.memory_bytes()
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.end_connection(ConnectionEnd::Orderly, Instant::now());
    }
}

/// Whether a rule keeps the route's messages from running twice, or from being lost.
fn is_guarded(route: &Matched) -> bool {
    let is_enveloped = route.position().is_some() && route.rules().client_envelopes.is_some();
    route.dedup.is_some()
        || route.sequenced
        || !route.spends.is_empty()
        || route.durable.is_some()
        || is_enveloped
}
