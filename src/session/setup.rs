//! Makes a session, with the parts that its rules call for.

use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Instant};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::{
    Batches, Courier, Gate, Heartbeats, Hold, Login, LoginFilter, OriginTerms, Pending, Receipts,
    ReplyCache, RestartLog, Rules, Script, Session,
};
use crate::{
    message::{Digest, Opening, PerSide, Terms},
    policy::RetryBudget,
    rules::Players,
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

#[derive(Clone)]
pub struct Setup<'a> {
    pub rules: Arc<Rules>,
    pub shared: Arc<Shared>,
    pub opening: &'a Opening,
    /// The client's address, or for IPv6 that of its network.
    pub address: IpAddr,
    /// Whether the client comes over a link, which makes this an origin.
    pub linked: bool,
    /// The origin's, which make this an edge.
    pub terms: Option<Terms>,
    pub seed: u64,
}

impl Session {
    pub fn new(setup: Setup, now: Instant) -> Self {
        let Setup { rules, shared, opening, address, linked, terms, seed } = setup;
        let upgrade = match opening {
            Opening::WebSocket(upgrade) => Some(upgrade),
            Opening::Stream | Opening::Http => None,
        };
        let identity = rules.player.as_ref().zip(upgrade);
        let presented =
            identity.and_then(|(identity, u)| identity.presented(&u.target, &u.headers));
        let linked = PerSide { client: linked, server: terms.is_some() };
        let (holds, reconnects) = (rules.solo_hold && !linked.client, rules.reconnect);
        let login = Login::new(&rules, presented, now).map(Box::new);
        // A client is not read while its messages wait behind a login, which is as if it were away.
        let may_be_away = linked.client || linked.server || holds || reconnects || login.is_some();
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut session = Self {
            codec: rules.protocol.codec(opening, rules.limits.message),
            stream: upgrade.is_none(),
            heartbeats: may_be_away.then(|| Box::new(Heartbeats::new(now))),
            login,
            order: rules.protocol.matches_by_order().then(Box::default),
            sequencing: None,
            outbox: None,
            reports_payloads: false,
            receipts: rules
                .client_envelopes
                .clone()
                .map(|rule| Box::new(Receipts::new(rule, rng.random()))),
            courier: rules
                .server_envelopes
                .clone()
                .map(|rule| Box::new(Courier::new(rule, rng.random()))),
            script: (holds || reconnects).then(|| Box::new(Script::new(rules.limits.message))),
            hold: holds.then(|| Box::new(Hold::new(&rules, opening))),
            connection: 0,
            restart_log: reconnects.then(|| Box::new(RestartLog::new(rules.limits.buffer))),
            logged_in_at: None,
            redial: None,
            said_goodbye: false,
            rng,
            linked,
            login_filter: terms.as_ref().and_then(LoginFilter::new),
            origin: terms.map(|terms| Box::new(OriginTerms::new(terms))),
            player_id: None,
            player: None,
            address,
            path: Digest::of(upgrade.map(|upgrade| upgrade.target.path())),
            rules,
            shared,
            lanes: PerSide::default(),
            gate: Gate::default(),
            actions: VecDeque::new(),
            unread: false,
            parked: None,
            client_heard_at: now,
            pending: Pending::default(),
            batches: Batches::default(),
            cache: ReplyCache::default(),
            deliveries: None,
            last_outage: None,
            claims_held: 0,
            last_serial: 0,
            forgot_a_call: false,
            has_untracked_requests: false,
            next_review: None,
            over_rate: false,
            draining: false,
            closing: None,
            gave_up: false,
        };
        let player = presented.and_then(|presented| presented.player);
        session.note_login(player, now);
        if session.login.is_none() {
            session.identify(player, now);
        }
        session
    }
}
