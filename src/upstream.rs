//! Connects to the game server: directly to one of its addresses or, on an edge, over the link.

#![cfg_attr(
    not(feature = "server"),
    expect(
        irrefutable_let_patterns,
        unused_variables,
        reason = "inside a game, every upstream is a link"
    )
)]

mod deflate;
mod destination;
mod direct;
#[cfg(feature = "server")]
mod health;
mod pool;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod servers;
#[cfg(feature = "server")]
mod to_server;

use std::sync::{Arc, OnceLock};

use http::HeaderMap;
use parking_lot::RwLock;

use self::deflate::DeflateSupport;
pub use self::destination::{Destination, ServerConnection};
pub(crate) use self::pool::{Lease, Pool};
use crate::{
    carrier::Edge,
    config::{self, State},
    limits::Memory,
    link::LinkStatus,
    message::{Acceptance, Cause, Digest, Failure, Opening, Refusal},
    net::{Client, Peer, PeerStream, tls::TlsError},
    policy::RetryBudget,
    rules::http::HttpRules,
};

/// Wraps the server side of each new session, in order to see its messages.
pub type Tap = Box<dyn Fn(&Opening, Box<dyn Peer>) -> Box<dyn Peer> + Send + Sync>;

pub struct Upstream {
    kind: RwLock<UpstreamKind>,
    #[cfg(feature = "server")]
    budget: Arc<RetryBudget>,
    #[cfg(feature = "server")]
    state: State,
    #[cfg(feature = "server")]
    memory: Arc<Memory>,
    tap: OnceLock<Tap>,
    pub deflate: DeflateSupport,
}

/// The upstream under one version of the settings. A reload does not affect open connections.
#[derive(Clone)]
pub(crate) enum UpstreamKind {
    #[cfg(feature = "server")]
    Direct(Arc<servers::Servers>),
    Link(Edge),
}

impl UpstreamKind {
    fn start(
        settings: &Arc<config::Proxy>,
        budget: &Arc<RetryBudget>,
        state: &State,
        memory: &Arc<Memory>,
    ) -> Result<Self, TlsError> {
        #[cfg(feature = "server")]
        if !settings.is_edge() {
            let servers = Arc::new(servers::Servers::new(settings, budget, memory)?);
            health::watch(&servers);
            return Ok(Self::Direct(servers));
        }
        Ok(Self::Link(Edge::start(settings, state)?))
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
            #[cfg(feature = "server")]
            budget: budget.clone(),
            #[cfg(feature = "server")]
            state: state.clone(),
            #[cfg(feature = "server")]
            memory: memory.clone(),
            tap: OnceLock::new(),
            deflate: DeflateSupport::default(),
        })
    }

    /// Does the part of a reload that can fail. An edge keeps its link if its origin is the same.
    #[cfg(feature = "server")]
    pub(crate) fn prepare(&self, settings: &Arc<config::Proxy>) -> Result<UpstreamKind, TlsError> {
        match self.kind() {
            UpstreamKind::Link(edge) if edge.upstream() == settings.upstream => {
                Ok(UpstreamKind::Link(edge.prepare(settings)?))
            }
            _ => UpstreamKind::start(settings, &self.budget, &self.state, &self.memory),
        }
    }

    #[cfg(feature = "server")]
    pub(crate) fn apply(&self, kind: UpstreamKind) {
        if let UpstreamKind::Link(edge) = &kind {
            edge.apply();
        }
        *self.kind.write() = kind;
    }

    /// Only the first tap counts.
    pub fn set_tap(&self, tap: Tap) {
        self.tap.get_or_init(|| tap);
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

    #[cfg(feature = "server")]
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
        let opened = match self.kind() {
            #[cfg(feature = "server")]
            UpstreamKind::Direct(servers) => {
                to_server::open(&servers, opening, client, player).await
            }
            UpstreamKind::Link(edge) => {
                direct::open(&edge, opening, client).await.map(|(yes, peer)| {
                    let destination =
                        Destination { endpoint: edge.upstream()[0].clone(), address: None };
                    (yes, ServerConnection { peer, destination: Arc::new(destination) })
                })
            }
        };
        let (acceptance, mut server) = opened?;
        self.deflate.record(opening, &acceptance);
        if let Some(tap) = self.tap.get() {
            server.peer = tap(opening, server.peer);
        }
        Ok((acceptance, server))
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
            #[cfg(feature = "server")]
            UpstreamKind::Direct(servers) if servers.speak_http() => {
                own.note_request(headers);
                let private = own.is_authenticated().then_some(own);
                servers.lease(servers.web_affinity(player, client, headers), client, private).await
            }
            #[cfg(feature = "server")]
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
    #[cfg(feature = "server")]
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
