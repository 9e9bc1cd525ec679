//! An edge: one warm link to the origin, for all the sessions of a proxy.
//!
//! An HTTP proxy in front of the origin could not see into that link. There each WebSocket gets a
//! link of its own, whose first request the proxy does see, and plain requests go directly.

mod dial;
mod last_run;

use std::{
    fmt::Display,
    future::poll_fn,
    io,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::{task::JoinSet, time::timeout};

use self::dial::{Dialled, FirstCarrier, Origins, refusal_for};
pub use self::last_run::LastRun;
use super::{
    limits::link_limits,
    pump::{Polled, Pump},
    shared::{Channel, Interest, Shared},
};
use crate::{
    config::{self, Endpoint, State},
    host::{CarrierIo, Dial, EdgeHost, EdgeIo},
    link::{
        Carrier, ConnectTimeouts, EdgeLink, EdgeOptions, End, Limits, LinkStatus, Pairing, Secret,
    },
    message::{Acceptance, Opening, Reason, Refusal, Terms, Upgrade},
    net::{
        Client, Peer, Stream,
        tls::{self, TlsError},
    },
    rules::http::HttpRules,
};

/// A link under one version of the settings. It stays up until every version has been dropped and
/// its last session has ended.
#[derive(Clone)]
pub struct Edge {
    handle: Arc<Handle>,
    origins: Arc<Origins>,
    /// These links each carry one WebSocket, the newest last.
    socket_links: Arc<Mutex<Vec<Weak<Shared<EdgeLink>>>>>,
    http_rules: Arc<Mutex<Option<Arc<HttpRules>>>>,
    tls: Option<Arc<ClientConfig>>,
    limits: Limits,
    connect_timeouts: ConnectTimeouts,
}

type Opened = (Acceptance, Box<dyn Peer>);

struct Handle(Arc<Shared<EdgeLink>>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.update(|_| ());
    }
}

impl Edge {
    pub fn start(settings: &config::Proxy, state: &State) -> Result<Self, TlsError> {
        let (tls, limits) = (client_tls(settings)?, link_limits(settings));
        let origins = Arc::new(Origins::new(settings.upstream.clone(), tls.clone()));
        let (last_run, secret) = LastRun::open(state, settings);
        let connect_timeouts = connect_timeouts(settings);
        let options = EdgeOptions {
            pairing: settings.pairing.unwrap_or_default(),
            is_on_demand: settings.links_on_demand,
            last_run: secret,
        };
        let mut end = EdgeLink::with_options(Instant::now(), limits, options, rand::random());
        end.connect_timeouts = connect_timeouts;
        let link = Shared::new(end);
        let handle = Arc::new(Handle(link.clone()));
        let mut task = Task::new(link, &origins);
        (task.handle, task.last_run) = (Arc::downgrade(&handle), last_run);
        tokio::spawn(task.run());
        let (socket_links, http_rules) = Default::default();
        Ok(Self { handle, origins, socket_links, http_rules, tls, limits, connect_timeouts })
    }

    /// The same link under new settings, which take effect on [`Edge::apply`].
    #[cfg(feature = "server")]
    pub fn prepare(self, settings: &config::Proxy) -> Result<Self, TlsError> {
        Ok(Self {
            tls: client_tls(settings)?,
            limits: link_limits(settings),
            connect_timeouts: connect_timeouts(settings),
            ..self
        })
    }

    #[cfg(feature = "server")]
    pub fn apply(&self) {
        *self.origins.tls.lock() = self.tls.clone();
        self.handle.0.update(|end| {
            end.channels().limits = self.limits;
            end.connect_timeouts = self.connect_timeouts;
        });
    }

    pub fn upstream(&self) -> &[Endpoint] {
        &self.origins.endpoints
    }

    /// The server side of a new session. While the link is down it waits for `limits.connect`, and
    /// then gives a 503. `None` means that the client has to connect directly.
    pub async fn open(
        &self,
        opening: &Opening,
        client: &Client,
    ) -> Option<Result<Opened, Refusal>> {
        match (self.open_on_shared_link(opening, client).await, opening) {
            (None, Opening::WebSocket(upgrade)) if self.origins.is_proxied() => {
                match Box::pin(self.open_on_own_link(upgrade)).await {
                    // An origin does not say why the server refused, so the game has to ask directly.
                    Err(refusal) if !refusal.status.is_server_error() => None,
                    verdict => Some(verdict),
                }
            }
            (verdict, _) => verdict,
        }
    }

    async fn open_on_own_link(&self, upgrade: &Upgrade) -> Result<Opened, Refusal> {
        let dial = self.origins.dial_for_socket(upgrade);
        let dialled = async { timeout(self.connect_timeouts.silent, dial).await? }.await;
        let FirstCarrier { peer, headers, origins } = dialled.map_err(refusal_for)?;
        let (end, id) = EdgeLink::in_browser(Instant::now(), self.limits, rand::random());
        let channel = Channel { link: Shared::new(end), id };
        {
            let mut links = self.socket_links.lock();
            links.retain(|link| link.strong_count() > 0);
            links.push(Arc::downgrade(&channel.link));
        }
        let mut task = Task::new(channel.link.clone(), &Arc::new(origins));
        task.pump.attach(Carrier::Tcp, peer);
        tokio::spawn(task.run());
        let verdict = poll_fn(|cx| channel.poll(cx, Interest::Reading, |end| end.poll_verdict(id)));
        let mut acceptance = verdict.await?;
        acceptance.headers.extend(headers);
        Ok((acceptance, Box::new(channel)))
    }

    async fn open_on_shared_link(
        &self,
        opening: &Opening,
        client: &Client,
    ) -> Option<Result<Opened, Refusal>> {
        if self.has_no_origin() {
            return None;
        }
        let link = self.handle.0.clone();
        let is_certified =
            self.tls.as_ref().is_some_and(|tls| tls.client_auth_cert_resolver.has_certs());
        let address = is_certified.then_some(client.address);
        let id = link.update(|end| end.open_for(Instant::now(), opening.clone(), address));
        let channel = Channel { link, id };
        let ask = |end: &mut EdgeLink| {
            if end.should_go_direct(Instant::now(), id) {
                Some(None)
            } else {
                end.poll_verdict(id).map(Some)
            }
        };
        let mut acceptance = match poll_fn(|cx| channel.poll(cx, Interest::Reading, ask)).await? {
            Ok(acceptance) => acceptance,
            Err(refusal) => return Some(Err(refusal)),
        };
        if let Some(terms) = acceptance.terms.take_if(|_| *opening == Opening::Http) {
            self.set_http_terms(terms);
        }
        Some(Ok((acceptance, Box::new(channel))))
    }

    pub fn set_http_terms(&self, terms: Terms) {
        *self.http_rules.lock() = Some(Arc::new(terms.into()));
    }

    /// What the origin last said of its HTTP routes.
    pub fn http_rules(&self) -> Option<Arc<HttpRules>> {
        self.http_rules.lock().clone()
    }

    pub fn message_limit(&self) -> usize {
        self.limits.message
    }

    /// Whether the game's URL has no origin just now that takes a shared link.
    pub fn has_no_origin(&self) -> bool {
        self.origins.is_proxied() || self.handle.0.update(|end| end.has_no_origin(Instant::now()))
    }

    /// Connects to the game's URL as the game itself would.
    pub async fn dial_directly(&self) -> io::Result<Stream> {
        tokio::time::timeout(self.connect_timeouts.silent, self.origins.dial_directly()).await?
    }

    pub fn is_up(&self) -> bool {
        self.handle.0.update(|end| {
            end.handle_clocks(Instant::now(), wall_clock());
            end.is_up()
        })
    }

    pub fn status(&self) -> LinkStatus {
        let newest = self.socket_links.lock().iter().rev().find_map(Weak::upgrade);
        newest.as_ref().unwrap_or(&self.handle.0).update_in_task(|end| end.status(Instant::now()))
    }

    pub fn network_changed(&self) {
        let socket_links = self.socket_links.lock();
        for link in socket_links.iter().filter_map(Weak::upgrade).chain([self.handle.0.clone()]) {
            link.update(|end| end.handle_network_change(Instant::now()));
        }
    }
}

fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn connect_timeouts(settings: &config::Proxy) -> ConnectTimeouts {
    ConnectTimeouts { refused: settings.limits.connect, silent: settings.limits.connect_in_outage }
}

fn client_tls(settings: &config::Proxy) -> Result<Option<Arc<ClientConfig>>, TlsError> {
    let files = match settings.pairing {
        Some(Pairing::Link) => &settings.link,
        _ if settings.upstream[0].scheme.is_tls() => &settings.tls,
        _ => return Ok(None),
    };
    Ok(Some(Arc::new(tls::client_config(files.trust.as_deref(), files.identity())?)))
}

struct Task {
    link: Arc<Shared<EdgeLink>>,
    handle: Weak<Handle>,
    origins: Arc<Origins>,
    last_run: LastRun,
    pump: Pump,
    dials: Dials,
    host: EdgeHost,
}

/// The dials that are under way, by carrier.
type Dials = [JoinSet<(Dial, Dialled)>; 2];

impl Task {
    /// With no `handle`, it ends with the link's last session.
    fn new(link: Arc<Shared<EdgeLink>>, origins: &Arc<Origins>) -> Self {
        Self {
            link,
            handle: Weak::new(),
            origins: origins.clone(),
            last_run: LastRun::default(),
            pump: Pump::new(),
            dials: Default::default(),
            host: EdgeHost::new(origins.endpoints.len()),
        }
    }

    async fn run(mut self) {
        self.link.adopt_task().await;
        poll_fn(|cx| self.poll(cx)).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Self { link, origins, last_run, pump, dials, host, handle } = self;
        let mut io = Io { carrier: Polled { pump, cx }, link, origins, last_run, dials };
        let (next, report, is_empty) = link.update_in_task(|end| {
            (host.turn(end, &mut io), end.report(), end.channels().is_empty())
        });
        pump.finish(cx, next, report);
        if is_empty && handle.strong_count() == 0 { Poll::Ready(()) } else { Poll::Pending }
    }
}

struct Io<'a, 'b> {
    carrier: Polled<'a, 'b>,
    link: &'a Arc<Shared<EdgeLink>>,
    origins: &'a Arc<Origins>,
    last_run: &'a mut LastRun,
    dials: &'a mut Dials,
}

impl EdgeIo for Io<'_, '_> {
    type Connection = Box<dyn Peer>;

    fn carrier(&mut self) -> &mut impl CarrierIo {
        &mut self.carrier
    }

    fn wall_clock(&self) -> Duration {
        wall_clock()
    }

    fn dial(&mut self, dial: Dial) {
        let (origins, link) = (self.origins.clone(), self.link.clone());
        self.dials[dial.carrier as usize]
            .spawn(async move { (dial, origins.dial(dial, &link).await) });
    }

    fn cancel_dials(&mut self, carrier: Carrier) {
        self.dials[carrier as usize] = JoinSet::new();
    }

    fn poll_dial(&mut self) -> Option<(Dial, Dialled)> {
        for dials in self.dials.iter_mut() {
            // A dial that panicked is like one that got no answer: the next follows by itself.
            while let Poll::Ready(Some(joined)) = dials.poll_join_next(self.carrier.cx) {
                let Ok((dial, result)) = joined else { continue };
                if let Err(error) = &result {
                    let (origin, carrier) = (&self.origins.endpoints[dial.origin], dial.carrier);
                    tracing::debug!("cannot reach {origin} over {}: {error}", carrier.label());
                }
                return Some((dial, result));
            }
        }
        None
    }

    fn attach(&mut self, Dial { carrier, origin, .. }: Dial, peer: Box<dyn Peer>) {
        tracing::info!("linked to {} over {}", self.origins.endpoints[origin], carrier.label());
        self.carrier.pump.attach(carrier, peer);
    }

    fn remember(&mut self, secret: Secret) {
        self.last_run.save(secret);
    }

    fn warn(&mut self, origin: usize, cause: &dyn Display) {
        let origin = &self.origins.endpoints[origin];
        if self.origins.is_proxied() {
            tracing::info!("{origin} is behind an HTTP proxy, so only WebSockets use links");
        } else {
            tracing::warn!("cannot link to {origin}: {cause}");
        }
    }
}

/// After a panic, sessions end with a reason rather than hang.
impl Drop for Task {
    fn drop(&mut self) {
        self.link.update_in_task(|end| end.give_up(Instant::now(), Reason::Internal));
    }
}
