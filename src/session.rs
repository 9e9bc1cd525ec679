//! The machine that stands between one client and its server, solo or at either end of a link.
//!
//! Its driver feeds it through the `handle_*` methods, reading a side only while
//! [`Session::wants_input`] allows, and then drains [`Session::poll_transmit`] and
//! [`Session::poll_action`].

mod answers;
mod batch;
mod cache;
mod closing;
mod dedup;
mod gate;
mod heartbeats;
mod intake;
mod lane;
mod pending;
mod player;
mod report;
mod retry;
mod rules;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{SeedableRng, rngs::SmallRng};

use self::{
    batch::Batches,
    cache::ReplyCache,
    closing::Closing,
    gate::Gate,
    heartbeats::Heartbeats,
    lane::{Input, Lane},
    pending::Pending,
};
pub use self::{
    pending::CallKey,
    player::{Player, PlayerSource, Players},
    report::{Awaited, Report, Verdict},
    rules::{Dedup, DedupBy, Limits, Matched, OverRate, RateLimit, Retry, Route, Rules},
};
use crate::{
    message::{Claim, Digest, Frame, Opening, PeerEvent, PerSide, Reason, Settlement, Side, Terms},
    policy::{RetryBudget, RouteTable},
    protocol::Codec,
};

/// What the sessions of one proxy have in common.
#[derive(Debug)]
pub struct Shared {
    /// Keeps this proxy's records apart from those of others in the same store.
    pub scope: Digest,
    pub retry_budget: Arc<RetryBudget>,
    pub players: Players,
}

impl Shared {
    pub fn new(scope: Digest) -> Self {
        Self { scope, retry_budget: Arc::default(), players: Players::default() }
    }
}

pub struct Setup<'a> {
    pub rules: Arc<Rules>,
    pub shared: Arc<Shared>,
    pub opening: &'a Opening,
    /// Whether the client comes over a link, which makes this an origin.
    pub linked: bool,
    /// The origin's, which make this an edge.
    pub terms: Option<Terms>,
    pub seed: u64,
}

/// What a session asks of its driver, besides moving frames.
#[derive(Debug)]
pub enum Action {
    /// Claim a record in the store, and pass the result to [`Session::handle_claim`].
    Claim(CallKey, Claim),
    /// The same, once the record is no longer running.
    Wait(CallKey, Claim),
    Settle(Claim, Settlement),
    /// A request was queued for another try.
    Resent,
    Report(Report),
}

pub struct Session {
    rules: Arc<Rules>,
    shared: Arc<Shared>,
    codec: Codec,
    rng: SmallRng,
    /// Whether the sides are byte streams and not WebSockets.
    stream: bool,
    linked: PerSide<bool>,
    origin_timeouts: Option<Box<RouteTable<Option<Duration>>>>,
    player_id: Option<Digest>,
    player: Option<Player>,
    /// The path that the client opened. One player's requests to two paths are no duplicates.
    path: Digest,

    lanes: PerSide<Lane>,
    gate: Gate,
    actions: VecDeque<Action>,
    /// The codec may hold messages from the client that are not admitted yet.
    unread: bool,
    client_heard_at: Instant,

    pending: Pending,
    batches: Batches,
    cache: ReplyCache,
    claims_held: usize,
    last_serial: u32,
    /// Once an id's reservation has been dropped, a reply to no known call may be a second answer.
    forgot_a_call: bool,
    overloaded_at: Option<Instant>,
    over_rate: bool,

    /// Only where a side can be away.
    heartbeats: Option<Box<Heartbeats>>,
    closing: Option<Box<Closing>>,
    gave_up: bool,
}

impl Session {
    pub fn new(setup: Setup, now: Instant) -> Self {
        let Setup { rules, shared, opening, linked, terms, seed } = setup;
        let upgrade = match opening {
            Opening::WebSocket(upgrade) => Some(upgrade),
            Opening::Stream | Opening::Http => None,
        };
        let source = rules.player.as_ref().zip(upgrade);
        let player_id = source.and_then(|(source, u)| source.identify(&u.target, &u.headers));
        let linked = PerSide { client: linked, server: terms.is_some() };
        let origin_timeouts = terms.map(|terms| {
            let routes = terms.routes.into_iter().map(|route| (route.pattern, route.timeout));
            Box::new(routes.chain([("*".to_owned(), terms.timeout)]).collect())
        });
        Self {
            codec: rules.protocol.codec(opening, rules.limits.message),
            rng: SmallRng::seed_from_u64(seed),
            stream: upgrade.is_none(),
            heartbeats: (linked.client || linked.server).then(|| Box::new(Heartbeats::new(now))),
            linked,
            origin_timeouts,
            player_id,
            player: player_id.map(|id| shared.players.get(id, now)),
            path: Digest::of(upgrade.map(|upgrade| upgrade.target.path())),
            rules,
            shared,
            lanes: PerSide::default(),
            gate: Gate::default(),
            actions: VecDeque::new(),
            unread: false,
            client_heard_at: now,
            pending: Pending::default(),
            batches: Batches::default(),
            cache: ReplyCache::default(),
            claims_held: 0,
            last_serial: 0,
            forgot_a_call: false,
            overloaded_at: None,
            over_rate: false,
            closing: None,
            gave_up: false,
        }
    }

    pub fn handle_event(&mut self, from: Side, event: PeerEvent, now: Instant) {
        match event {
            PeerEvent::Frame(frame) => self.handle_frame(from, frame, now),
            PeerEvent::Away => {
                self.lanes[from].away.get_or_insert(now);
                self.answer_for(from);
            }
            PeerEvent::Back => {
                self.lanes[from].away = None;
                if from == Side::Client {
                    // The outage began before it was noticed.
                    let silence = (now - self.client_heard_at).min(self.rules.hold);
                    self.player.get_or_insert_default().record_outage(silence, now);
                }
            }
            PeerEvent::Failed(reason) => self.handle_failure(from, reason, now),
        }
        self.advance(now);
    }

    fn handle_frame(&mut self, from: Side, frame: Frame, now: Instant) {
        if from == Side::Client {
            self.client_heard_at = now;
        }
        match frame {
            Frame::Close(close) => self.handle_close(from, close, now),
            // What a client sends after the server's close can be neither run nor answered.
            _ if self.lanes[from].input != Input::Open => {}
            _ if self.lanes.server.input == Input::Ended => {}
            Frame::HalfClose => self.handle_half_close(from, now),
            Frame::Nudge => {}
            Frame::Ping(_) | Frame::Pong(_) => {
                if let Some(frame) = self.pass_ping(from, frame, now) {
                    self.forward(from, frame);
                }
            }
            Frame::Data(message) => {
                self.codec.feed(from, message);
                match from {
                    Side::Client => self.unread = true,
                    Side::Server => self.read_server(now),
                }
            }
        }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.wake_calls(now);
        self.cache.expire(now);
        self.gate.throttled_until.take_if(|until| *until <= now);
        self.advance(now);
        self.originate_heartbeats(now);
        if self.overloaded_at.is_some_and(|at| at <= now) {
            self.end(Reason::Overloaded, now);
        }
    }

    /// The next frame for a side. Call it only when the frame would leave at once: from here on, a
    /// request counts as having reached the server.
    pub fn poll_transmit(&mut self, to: Side, now: Instant) -> Option<Frame> {
        let frame = loop {
            match self.lanes[to].pop() {
                Some(frame) => break frame,
                None if to == Side::Server && self.open_gate(now) => {}
                None => return None,
            }
        };
        self.note_closing_progress(to, &frame, now);
        if self.unread {
            self.advance(now);
        }
        Some(frame)
    }

    /// Whether [`Session::poll_transmit`] is worth calling.
    pub fn has_output(&self, to: Side) -> bool {
        !self.lanes[to].is_empty() || (to == Side::Server && !self.gate.is_empty())
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        let action = self.actions.pop_front()?;
        lane::release_if_drained(&mut self.actions);
        Some(action)
    }

    /// When [`Session::handle_timeout`] is next needed.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let wakes = [
            self.pending.next_wake().map(|(wake, _)| wake),
            self.cache.next_expiry(),
            self.gate.throttled_until,
            self.overloaded_at,
            self.next_heartbeat(),
            self.next_closing_step(),
        ];
        wakes.into_iter().flatten().min()
    }

    /// Whether there is room for a side's next frame. Not reading is what slows a sender down.
    pub fn wants_input(&self, from: Side) -> bool {
        let paused = self.is_flooded(from) || (from == Side::Client && self.unread);
        self.is_listening(from) && !paused && self.queued(from.other()) < self.rules.limits.buffer
    }

    /// Whether anything more is expected from a side.
    pub fn is_listening(&self, to: Side) -> bool {
        self.lanes[to].input != Input::Ended
    }

    /// Whether a side's transport only has to be flushed and dropped.
    pub fn is_done(&self, side: Side) -> bool {
        self.gave_up || self.lanes[side].is_done()
    }

    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }

    /// Applies to messages from now on. A session cannot change its protocol in mid-stream, so rules
    /// for another leave it with the ones it has.
    pub fn set_rules(&mut self, rules: Arc<Rules>) {
        if rules.protocol == self.rules.protocol {
            self.rules = rules;
        }
    }

    /// The hash of the player's secret.
    pub fn player_id(&self) -> Option<Digest> {
        self.player_id
    }

    pub fn pending_requests(&self) -> usize {
        self.pending.callers()
    }

    pub fn buffered_bytes(&self) -> usize {
        let queued = self.queued(Side::Client) + self.queued(Side::Server);
        queued + self.cache.bytes() + self.pending.kept_bytes()
    }

    /// Since when a side has been out of reach.
    pub fn away_since(&self) -> Option<Instant> {
        self.lanes.client.away.or(self.lanes.server.away)
    }

    /// Does whatever an event has made possible.
    fn advance(&mut self, now: Instant) {
        self.admit_waiting(now);
        self.flush_batches();
        self.finish_closing(now);
    }

    fn forward(&mut self, from: Side, frame: Frame) {
        match from {
            Side::Client => self.gate.push_frame(frame),
            Side::Server => self.lanes.client.push(frame),
        }
    }

    fn queued(&self, to: Side) -> usize {
        self.lanes[to].bytes()
            + match to {
                Side::Client => self.batches.bytes(),
                Side::Server => self.gate.bytes(),
            }
    }

    /// Whether more is queued for a side than the other alone can cause, so that the rest must be
    /// the sidecar's answers to a side that does not read them.
    fn is_flooded(&self, side: Side) -> bool {
        let limits = &self.rules.limits;
        self.queued(side) >= limits.buffer.saturating_add(limits.message).saturating_mul(2)
    }

    /// Where this player's records are in the store. Without a player they stay in the session.
    fn store_scope(&self) -> Option<Digest> {
        Some(Digest::of([self.shared.scope, self.path, self.player_id?]))
    }
}
