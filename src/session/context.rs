//! What every part of a session is handed: the rules, the codec, the time and the outputs.

use std::{collections::VecDeque, sync::Arc};

use rand::{SeedableRng, rngs::SmallRng};
use web_time::Instant;

use super::{
    action::{Action, MAX_PAYLOAD},
    closing::Closing,
    origin_terms::OriginTerms,
    part::HAS_RULES,
    player::CurrentPlayer,
    queue::release_if_drained,
    rules::{Matched, Rules},
    send_queue::SendQueue,
    setup::{Setup, Shared},
    side::SideState,
    watcher::SessionWatcher,
};
use crate::{
    message::{Digest, Frame, Message, Opening, PerSide, Reason, Side},
    protocol::{Codec, Condition, Packet},
    rules::{Route, Watched},
};

pub(super) struct Context {
    pub rules: Arc<Rules>,
    pub shared: Arc<Shared>,
    pub codec: Codec,
    pub rng: SmallRng,
    /// The time of the event that is being handled.
    pub now: Instant,
    /// Whether the sides are byte streams and not WebSockets.
    pub is_stream: bool,
    /// Whether a link lies between this session and each side.
    pub linked: PerSide<bool>,
    /// A session has these if another sidecar applies the rules.
    pub origin: Option<Box<OriginTerms>>,
    pub reports_payloads: bool,
    /// The path that the client opened. One player's requests to two paths are no duplicates.
    pub path: Digest,
    pub player: CurrentPlayer,
    /// The client has no secret to show, so it cannot have been a player on another connection.
    pub is_guest: bool,
    pub sides: PerSide<SideState>,
    pub send_queue: SendQueue,
    pub closing: Closing,
    pub watcher: Option<Box<dyn SessionWatcher>>,
    actions: VecDeque<Action>,
}

impl Context {
    pub fn new(setup: Setup, now: Instant) -> Self {
        let Setup { rules, shared, opening, address, linked, terms, seed } = setup;
        let origin = terms.map(|terms| Box::new(OriginTerms::new(terms, rules.clone())));
        let rules = origin.as_ref().map_or(rules, |origin| origin.rules(&shared.edge_rules));
        let path = match opening {
            Opening::WebSocket(upgrade) => Some(upgrade.target.path()),
            Opening::Stream | Opening::Http => None,
        };
        Self {
            codec: Codec::new(rules.protocol.clone(), opening, rules.limits.message),
            rules,
            shared,
            rng: SmallRng::seed_from_u64(seed),
            now,
            is_stream: path.is_none(),
            linked: PerSide { client: linked, server: origin.is_some() },
            origin,
            reports_payloads: false,
            path: if HAS_RULES { Digest::of(path) } else { Digest([0; _]) },
            player: CurrentPlayer::new(address),
            is_guest: true,
            sides: PerSide::default(),
            send_queue: SendQueue::default(),
            closing: Closing::default(),
            watcher: None,
            actions: VecDeque::new(),
        }
    }

    pub fn emit(&mut self, action: Action) {
        if let (Action::Unprotected(reason), Some(watcher)) = (&action, &mut self.watcher) {
            watcher.unprotected(*reason);
        }
        // A page has no store and keeps no reports.
        if HAS_RULES {
            self.actions.push_back(action);
        }
    }

    /// Shows a client's message to the watcher, which may want to hear what becomes of it.
    pub fn watch(&mut self, packet: &Packet, route: &Matched) -> Option<Watched> {
        self.watcher.as_mut()?.received(packet, route, self.player.id(), &self.codec, self.now)
    }

    /// Does the same for a message that passes with no route looked up.
    pub fn watch_unrouted(&mut self, packet: &Packet) -> Option<(Watched, Matched)> {
        if self.watcher.is_none() || packet.kind.is_heartbeat() {
            return None;
        }
        let route = Matched::fallback(&self.rules);
        Some((self.watch(packet, &route)?, route))
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        let action = self.actions.pop_front_if(|_| HAS_RULES)?;
        release_if_drained(&mut self.actions);
        Some(action)
    }

    /// Queues a frame for the other side, behind whatever came before it.
    pub fn forward(&mut self, from: Side, frame: Frame) {
        match from {
            Side::Client => self.send_queue.push_frame(frame),
            Side::Server => self.sides.client.push(frame),
        }
    }

    pub fn route_of(&self, packet: &Packet) -> Matched {
        Matched::find(&self.rules, packet.route(), |condition| {
            self.codec.matches(packet, condition)
        })
    }

    /// Fails if a client's message could show a rule one value and the server another.
    pub fn check_fields(&self, packet: &Packet) -> Result<(), Reason> {
        let Self { rules, codec, .. } = self;
        let has_route =
            |test: fn(&Route) -> bool| rules.routes.find(packet.route(), test).is_some();
        if !has_route(|route| route.when.is_some() || route.reads_fields()) {
            return Ok(());
        }
        let check_when = |route: &Route| {
            let mut paths = route.when.iter().flat_map(Condition::paths);
            paths.try_for_each(|path| codec.check_unambiguous(packet, path))
        };
        if let Some((_, evaded)) = rules.routes.find(packet.route(), |it| check_when(it).is_err()) {
            return check_when(evaded);
        }
        // Choosing the route may take another pass over the body.
        if !has_route(Route::reads_fields) {
            return Ok(());
        }
        let route = self.route_of(packet);
        if let (true, Some(identity)) = (route.login, &rules.player) {
            // A secret that is given twice does no harm, since it names no player.
            identity.login_fields().try_for_each(|path| codec.check_readable(packet, path))?;
        }
        let sequence = rules.sequence.iter().filter(|_| route.sequenced).map(|it| &it.field);
        route
            .guarded_fields()
            .chain(sequence)
            .try_for_each(|it| codec.check_unambiguous(packet, it))
    }

    /// Notes the balances that a message from the server gives to the resource guard.
    #[inline]
    pub fn observe_balances(&mut self, packet: &Packet) {
        if !HAS_RULES {
            return;
        }
        for (resource, paths) in &self.rules.resources {
            std::hint::cold_path();
            if let Some(value) = paths.iter().find_map(|path| self.codec.field(packet, path)) {
                self.player.state().balances().observe(resource, value);
            }
        }
    }

    /// Forgets the balances, since the session may have missed a change.
    pub fn forget_balances(&mut self) {
        if !self.rules.resources.is_empty() {
            self.player.state().balances().forget();
        }
    }

    /// The part of a message that the report of its failure would carry.
    pub fn excerpt(&self, message: &Message) -> Option<Box<[u8]>> {
        self.reports_payloads.then(|| message.bytes[..message.bytes.len().min(MAX_PAYLOAD)].into())
    }

    /// Whether the origin tells duplicates by their ids, so that this edge must not change any.
    pub fn keeps_ids(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.keeps_ids())
    }

    /// How many bytes may be queued for a side before the other is no longer read.
    pub fn buffer_limit(&self, to: Side) -> usize {
        // A server that is not read gets no answers to its heartbeats, and drops the player. So an
        // outage may queue more for the client than a slow reader may.
        if to == Side::Client && self.sides.client.has_outage_backlog() {
            self.rules.limits.outage_buffer()
        } else {
            self.rules.limits.buffer
        }
    }

    /// The other side alone cannot queue this much for a side. The rest must be the sidecar's own
    /// answers to a side that does not read them.
    pub fn flood_limit(&self, to: Side) -> usize {
        let limits = &self.rules.limits;
        (self.buffer_limit(to).saturating_add(limits.buffer))
            .saturating_add(limits.message.saturating_mul(2))
    }
}
