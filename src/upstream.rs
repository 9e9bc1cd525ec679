//! The way to the game server: sockets to its addresses, or on an edge, the link.

mod deflate;
mod health;
mod pool;
mod server;
mod servers;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Method, StatusCode};
use tokio::sync::watch;

pub(crate) use self::pool::{Lease, Pool};
use self::{deflate::DeflateSupport, servers::Servers};
use crate::{
    app::StartError,
    carrier::Edge,
    config::{self, State},
    limits::Memory,
    message::{Acceptance, Cause, Digest, Failure, Opening, Problem, Refusal, Upgrade},
    net::{
        Client, Peer, PeerStream,
        http::strip_hop_headers,
        raw_peer,
        websocket::{self, UpgradeError},
    },
    policy::RetryBudget,
    rules::http::HttpRules,
};

pub struct Upstream {
    plan: watch::Sender<Plan>,
    state: State,
    memory: Arc<Memory>,
    pub deflate: DeflateSupport,
}

/// The way under one version of the settings. What is open already keeps the way it came by.
#[derive(Clone)]
pub(crate) enum Plan {
    Direct(Arc<Servers>),
    Link(Edge),
}

impl Plan {
    fn new(
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
        state: &State,
        memory: &Arc<Memory>,
    ) -> Result<Self, StartError> {
        if settings.is_edge() {
            return Ok(Self::Link(Edge::start(settings, state)?));
        }
        Ok(Self::Direct(Servers::start(settings, budget, memory)?))
    }
}

impl Upstream {
    pub(crate) fn start(
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
        state: &State,
        memory: &Arc<Memory>,
    ) -> Result<Self, StartError> {
        let plan = Plan::new(settings, budget, state, memory)?;
        Ok(Self {
            plan: watch::Sender::new(plan),
            state: state.clone(),
            memory: memory.clone(),
            deflate: DeflateSupport::default(),
        })
    }

    pub(crate) fn prepare(
        &self,
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
    ) -> Result<Plan, StartError> {
        match self.plan() {
            Plan::Link(edge) if edge.upstream() == settings.upstream => {
                Ok(Plan::Link(edge.prepare(settings)?))
            }
            _ => Plan::new(settings, budget, &self.state, &self.memory),
        }
    }

    pub(crate) fn apply(&self, plan: Plan) {
        if let Plan::Link(edge) = &plan {
            edge.apply();
        }
        self.plan.send_replace(plan);
    }

    /// The device has a new network or has slept, so an edge checks its link without delay.
    pub fn network_changed(&self) {
        if let Plan::Link(edge) = self.plan() {
            edge.network_changed();
        }
    }

    pub fn has_several_servers(&self) -> bool {
        matches!(self.plan(), Plan::Direct(servers) if servers.are_several())
    }

    /// The server side of a new session. `player` is given where the opening does not name one.
    pub async fn open(
        &self,
        opening: &Opening,
        client: &Client,
        player: Option<Digest>,
    ) -> Result<(Acceptance, Box<dyn Peer>), Refusal> {
        let opened = match (self.plan(), opening) {
            (Plan::Link(edge), _) => edge.open(opening, client).await,
            (Plan::Direct(servers), Opening::WebSocket(upgrade)) if servers.speak_http() => {
                open_websocket(&servers, upgrade.clone(), client, player).await
            }
            (Plan::Direct(servers), Opening::Stream) if !servers.speak_http() => {
                let dialled = servers.dial(servers.affinity(player), client).await;
                Ok((Acceptance::default(), raw_peer(dialled.map_err(Problem::from)?.1)))
            }
            // An edge can ask for anything, and a raw tunnel to a web server would pass every rule.
            (Plan::Direct(_), _) => {
                let detail = "The edge's listener and the origin's upstream differ in kind.";
                Err(Problem::refused(StatusCode::BAD_REQUEST, "malformed", detail).into())
            }
        };
        opened.inspect(|(acceptance, _)| self.deflate.record(opening, acceptance))
    }

    /// A connection for one HTTP request. An edge keeps its connections in the client's `own` pool,
    /// so that a new client learns at once that the link is down.
    pub(crate) async fn lease(
        &self,
        player: Option<Digest>,
        client: &Client,
        headers: &HeaderMap,
        own: &Arc<Pool>,
    ) -> Result<Lease, Failure> {
        match self.plan() {
            Plan::Direct(servers) if servers.speak_http() => {
                servers.lease(servers.web_affinity(player, client, headers), client).await
            }
            Plan::Direct(_) => Err(Failure::not_executed(Cause::UpstreamUnavailable)),
            Plan::Link(edge) => {
                // While the link is down a new stream waits for it, where an old one may be lost.
                if edge.is_up()
                    && let Some(lease) = own.take()
                {
                    return Ok(lease);
                }
                let opened = Box::pin(edge.open(&Opening::Http, client)).await;
                let (_, peer) =
                    opened.map_err(|_| Failure::not_executed(Cause::UpstreamUnavailable))?;
                Lease::over(Box::new(PeerStream::new(peer)), &edge.upstream()[0], Some(own)).await
            }
        }
    }

    /// On an edge, what it last heard of its origin's HTTP routes.
    pub(crate) fn origin_http_rules(&self) -> Option<Arc<HttpRules>> {
        let Plan::Link(edge) = self.plan() else { return None };
        edge.http_rules()
    }

    /// Whether a new client would find a server.
    pub async fn is_ready(&self) -> bool {
        match self.plan() {
            Plan::Direct(servers) => health::any_is_well(&servers).await,
            Plan::Link(edge) => edge.is_up(),
        }
    }

    fn plan(&self) -> Plan {
        self.plan.borrow().clone()
    }
}

async fn open_websocket(
    servers: &Servers,
    mut upgrade: Upgrade,
    client: &Client,
    player: Option<Digest>,
) -> Result<(Acceptance, Box<dyn Peer>), Refusal> {
    let config::Proxy { rules, http, trusted, .. } = &*servers.settings;
    // Otherwise an edge could name `X-Forwarded-For` in `Connection`, and have it removed.
    strip_hop_headers(&mut upgrade.headers);
    let player =
        player.or_else(|| rules.player.as_ref()?.identify(&upgrade.target, &upgrade.headers));
    let affinity = servers.web_affinity(player, client, &upgrade.headers);
    let (server, stream) = servers.dial(affinity, client).await.map_err(Problem::from)?;
    client.introduce(&mut upgrade.headers, trusted);
    let host = server.endpoint.authority();
    let patience = http.timeout(&Method::GET, upgrade.target.path()).unwrap_or(Duration::MAX);
    let handshake = websocket::connect(stream, &host, upgrade, rules.limits.message);
    let cause = match tokio::time::timeout(patience, handshake).await {
        Ok(Ok(opened)) => return Ok(opened),
        Ok(Err(UpgradeError::Refused(refusal))) => return Err(*refusal),
        Ok(Err(error)) => {
            tracing::warn!("{server}: {error}");
            Cause::UpstreamUnavailable
        }
        Err(_) => Cause::Timeout,
    };
    Err(Problem::from(Failure::unknown(cause)).into())
}
