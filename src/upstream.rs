//! Connects to the game server: directly to one of its addresses or, on an edge, over the link.

mod deflate;
mod direct;
mod health;
mod pool;
mod server;
mod servers;

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, Method, StatusCode};
use parking_lot::RwLock;

pub(crate) use self::pool::{Lease, Pool};
pub use self::server::Destination;
use self::{deflate::DeflateSupport, servers::Servers};
use crate::{
    carrier::Edge,
    config::{self, State},
    limits::Memory,
    link::LinkStatus,
    message::{Acceptance, Cause, Digest, Failure, Opening, Problem, Refusal, Upgrade},
    net::{
        Client, Peer, PeerStream,
        http::strip_hop_headers,
        raw_peer,
        tls::TlsError,
        websocket::{self, UpgradeError},
    },
    policy::RetryBudget,
    rules::http::HttpRules,
};

pub struct Upstream {
    kind: RwLock<UpstreamKind>,
    budget: Arc<RetryBudget>,
    state: State,
    memory: Arc<Memory>,
    pub deflate: DeflateSupport,
}

/// The server's side of a session.
pub struct ServerConnection {
    pub peer: Box<dyn Peer>,
    pub destination: Arc<Destination>,
}

/// The upstream under one version of the settings. A reload does not affect open connections.
#[derive(Clone)]
pub(crate) enum UpstreamKind {
    Direct(Arc<Servers>),
    Link(Edge),
}

impl UpstreamKind {
    fn start(
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
        state: &State,
        memory: &Arc<Memory>,
    ) -> Result<Self, TlsError> {
        if settings.is_edge() {
            return Ok(Self::Link(Edge::start(settings, state)?));
        }
        let servers = Arc::new(Servers::new(settings, budget, memory)?);
        health::watch(&servers);
        Ok(Self::Direct(servers))
    }
}

impl Upstream {
    pub(crate) fn start(
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
        state: &State,
        memory: &Arc<Memory>,
    ) -> Result<Self, TlsError> {
        Ok(Self {
            kind: RwLock::new(UpstreamKind::start(settings, budget, state, memory)?),
            budget: budget.clone(),
            state: state.clone(),
            memory: memory.clone(),
            deflate: DeflateSupport::default(),
        })
    }

    /// Does the part of a reload that can fail. An edge keeps its link if its origin is the same.
    pub(crate) fn prepare(&self, settings: &Arc<config::Proxy>) -> Result<UpstreamKind, TlsError> {
        match self.kind() {
            UpstreamKind::Link(edge) if edge.upstream() == settings.upstream => {
                Ok(UpstreamKind::Link(edge.prepare(settings)?))
            }
            _ => UpstreamKind::start(settings, &self.budget, &self.state, &self.memory),
        }
    }

    pub(crate) fn apply(&self, kind: UpstreamKind) {
        if let UpstreamKind::Link(edge) = &kind {
            edge.apply();
        }
        *self.kind.write() = kind;
    }

    /// The device has a new network or has slept, so an edge checks its link without delay.
    pub fn network_changed(&self) {
        if let UpstreamKind::Link(edge) = self.kind() {
            edge.network_changed();
        }
    }

    pub fn link_status(&self) -> LinkStatus {
        let UpstreamKind::Link(edge) = self.kind() else { return LinkStatus::Direct };
        edge.status()
    }

    pub fn has_several_servers(&self) -> bool {
        matches!(self.kind(), UpstreamKind::Direct(servers) if servers.are_several())
    }

    /// Opens the server side of a new session. `player` is given where the opening does not name one.
    pub async fn open(
        &self,
        opening: &Opening,
        client: &Client,
        player: Option<Digest>,
    ) -> Result<(Acceptance, ServerConnection), Refusal> {
        let opened = match (self.kind(), opening) {
            (UpstreamKind::Link(edge), _) => {
                direct::open(&edge, opening, client).await.map(|(yes, peer)| {
                    let destination =
                        Destination { endpoint: edge.upstream()[0].clone(), address: None };
                    (yes, ServerConnection { peer, destination: Arc::new(destination) })
                })
            }
            (UpstreamKind::Direct(servers), Opening::WebSocket(upgrade))
                if servers.speak_http() =>
            {
                open_websocket(&servers, upgrade.clone(), client, player).await
            }
            (UpstreamKind::Direct(servers), Opening::Stream) if !servers.speak_http() => {
                let dialled = servers.dial(servers.affinity(player), client).await;
                let (server, stream) = dialled.map_err(Problem::from)?;
                let (peer, destination) = (raw_peer(stream), server.destination.clone());
                Ok((Acceptance::default(), ServerConnection { peer, destination }))
            }
            // An edge can ask for anything, and a raw tunnel to a web server would pass every rule.
            (UpstreamKind::Direct(_), _) => {
                let detail = "The edge's listener and the origin's upstream differ in kind.";
                Err(Problem::refused(StatusCode::BAD_REQUEST, "malformed", detail).into())
            }
        };
        opened.inspect(|(acceptance, _)| self.deflate.record(opening, acceptance))
    }

    /// Returns a connection for one HTTP request. An edge keeps its connections in the client's `own` pool,
    /// so that a new client learns at once that the link is down.
    pub(crate) async fn lease(
        &self,
        player: Option<Digest>,
        client: &Client,
        headers: &HeaderMap,
        own: &Arc<Pool>,
    ) -> Result<Lease, Failure> {
        match self.kind() {
            UpstreamKind::Direct(servers) if servers.speak_http() => {
                own.note_request(headers);
                let private = own.is_authenticated().then_some(own);
                servers.lease(servers.web_affinity(player, client, headers), client, private).await
            }
            UpstreamKind::Direct(_) => Err(Failure::not_executed(Cause::UpstreamUnavailable)),
            UpstreamKind::Link(edge) => {
                // While the link is down a new stream waits for it, where an old one may be lost.
                if (edge.is_up() || edge.has_no_origin())
                    && let Some(lease) = own.take()
                {
                    return Ok(lease);
                }
                let Some(opened) = Box::pin(edge.open(&Opening::Http, client)).await else {
                    return Box::pin(direct::lease(&edge, own)).await;
                };
                let (_, peer) =
                    opened.map_err(|_| Failure::not_executed(Cause::UpstreamUnavailable))?;
                let follower = edge.clone();
                let stream = PeerStream::with_terms(peer, move |it| follower.set_http_terms(it));
                Lease::over_link(Box::new(stream), &edge.upstream()[0], own).await
            }
        }
    }

    /// On an edge, returns what it last heard of its origin's HTTP routes.
    pub(crate) fn origin_http_rules(&self) -> Option<Arc<HttpRules>> {
        let UpstreamKind::Link(edge) = self.kind() else { return None };
        edge.http_rules()
    }

    /// On an edge, finds out whether its origin takes Engine.IO's polling for a WebSocket.
    pub(crate) async fn origin_is_engine_io(&self, client: &Client) -> bool {
        let UpstreamKind::Link(edge) = self.kind() else { return false };
        if edge.http_rules().is_none() {
            // Only the terms in the answer are of use.
            edge.open(&Opening::Http, client).await;
        }
        !edge.has_no_origin() && edge.http_rules().is_some_and(|rules| rules.is_engine_io)
    }

    /// Whether a new client would find a server.
    pub async fn is_ready(&self) -> bool {
        match self.kind() {
            UpstreamKind::Direct(servers) => health::any_is_healthy(&servers).await,
            UpstreamKind::Link(edge) => edge.is_up(),
        }
    }

    fn kind(&self) -> UpstreamKind {
        self.kind.read().clone()
    }
}

async fn open_websocket(
    servers: &Servers,
    mut upgrade: Upgrade,
    client: &Client,
    player: Option<Digest>,
) -> Result<(Acceptance, ServerConnection), Refusal> {
    let config::Proxy { rules, http, trusted, .. } = &*servers.settings;
    // Otherwise an edge could name `X-Forwarded-For` in `Connection`, and have it removed.
    strip_hop_headers(&mut upgrade.headers);
    let player =
        player.or_else(|| rules.player.as_ref()?.identify(&upgrade.target, &upgrade.headers));
    let affinity = servers.web_affinity(player, client, &upgrade.headers);
    let (server, stream) = servers.dial(affinity, client).await.map_err(Problem::from)?;
    client.add_forwarded_headers(&mut upgrade.headers, trusted);
    let host = server.endpoint.authority();
    let timeout = http.timeout(&Method::GET, upgrade.target.path()).unwrap_or(Duration::MAX);
    let handshake = websocket::connect(stream, &host, upgrade, rules.limits.message);
    let cause = match tokio::time::timeout(timeout, handshake).await {
        Ok(Ok((yes, peer))) => {
            return Ok((yes, ServerConnection { peer, destination: server.destination.clone() }));
        }
        Ok(Err(UpgradeError::Refused(refusal))) => return Err(*refusal),
        Ok(Err(error)) => {
            tracing::warn!("{server}: {error}");
            Cause::UpstreamUnavailable
        }
        Err(_) => Cause::Timeout,
    };
    Err(Problem::from(Failure::unknown(cause)).into())
}
