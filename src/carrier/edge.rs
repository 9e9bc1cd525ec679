//! An edge: one warm link to the origin, for all the sessions of a proxy.

mod dial;
mod last_run;

use std::{
    future::poll_fn,
    io,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::task::JoinSet;

use self::{dial::Origins, last_run::LastRun};
use super::{
    pump::Pump,
    shared::{Channel, Interest, Shared},
};
use crate::{
    config::{self, Endpoint, State},
    link::{Carrier, Command, ConnectTimeouts, EdgeLink, End, Limits},
    message::{Acceptance, Opening, Reason, Refusal},
    net::{
        Client, Peer,
        tls::{self, TlsError},
    },
    rules::http::HttpRules,
};

const COMPLAINT_GAP: Duration = Duration::from_secs(60);

/// A link under one version of the settings. It stays up until every version has been dropped and
/// its last session has ended.
#[derive(Clone)]
pub struct Edge {
    handle: Arc<Handle>,
    origins: Arc<Origins>,
    http_rules: Arc<Mutex<Option<Arc<HttpRules>>>>,
    tls: Arc<ClientConfig>,
    limits: Limits,
    connect_timeouts: ConnectTimeouts,
}

struct Handle(Arc<Shared<EdgeLink>>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.prompt(|_| ());
    }
}

impl Edge {
    pub fn start(settings: &config::Proxy, state: &State) -> Result<Self, TlsError> {
        let (tls, limits) = (client_tls(settings)?, super::limits(settings));
        let origins = Arc::new(Origins::new(settings.upstream.clone(), tls.clone()));
        let (last_run, secret) = LastRun::open(state, settings);
        let connect_timeouts = connect_timeouts(settings);
        let mut end = EdgeLink::new(Instant::now(), limits, secret, rand::random());
        end.connect_timeouts = connect_timeouts;
        let link = Shared::new(end);
        let handle = Arc::new(Handle(link.clone()));
        let task = Task {
            link,
            handle: Arc::downgrade(&handle),
            origins: origins.clone(),
            last_run,
            pump: Pump::new(),
            dials: Default::default(),
            complained_at: None,
        };
        tokio::spawn(task.run());
        Ok(Self { handle, origins, http_rules: Arc::default(), tls, limits, connect_timeouts })
    }

    /// The same link under new settings, which take effect on [`Edge::apply`].
    pub fn prepare(self, settings: &config::Proxy) -> Result<Self, TlsError> {
        Ok(Self {
            tls: client_tls(settings)?,
            limits: super::limits(settings),
            connect_timeouts: connect_timeouts(settings),
            ..self
        })
    }

    pub fn apply(&self) {
        self.origins.set_tls(self.tls.clone());
        self.handle.0.prompt(|end| {
            end.channels().limits = self.limits;
            end.connect_timeouts = self.connect_timeouts;
        });
    }

    pub fn upstream(&self) -> &[Endpoint] {
        &self.origins.endpoints
    }

    /// The server side of a new session. While the link is down it waits for `limits.connect`, and
    /// then gives a 503.
    pub async fn open(
        &self,
        opening: &Opening,
        client: &Client,
    ) -> Result<(Acceptance, Box<dyn Peer>), Refusal> {
        let link = self.handle.0.clone();
        let address = self.tls.client_auth_cert_resolver.has_certs().then_some(client.address);
        let id = link.prompt(|end| end.open_for(Instant::now(), opening.clone(), address));
        let channel = Channel { link, id };
        let verdict = poll_fn(|cx| channel.poll(cx, Interest::Reading, |end| end.poll_verdict(id)));
        let mut acceptance = verdict.await?;
        if *opening == Opening::Http {
            *self.http_rules.lock() = acceptance.terms.take().map(|terms| Arc::new(terms.into()));
        }
        Ok((acceptance, Box::new(channel)))
    }

    /// What the origin last said of its HTTP routes.
    pub fn http_rules(&self) -> Option<Arc<HttpRules>> {
        self.http_rules.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.handle.0.prompt(|end| {
            read_clocks(end);
            end.is_up()
        })
    }

    pub fn network_changed(&self) {
        self.handle.0.prompt(|end| end.handle_network_change(Instant::now()));
    }
}

fn read_clocks(end: &mut EdgeLink) {
    end.handle_clocks(Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
}

fn connect_timeouts(settings: &config::Proxy) -> ConnectTimeouts {
    ConnectTimeouts { refused: settings.limits.connect, silent: settings.limits.connect_in_outage }
}

fn is_silence(error: &io::Error) -> bool {
    use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    matches!(error.kind(), TimedOut | NetworkUnreachable | HostUnreachable)
}

fn client_tls(settings: &config::Proxy) -> Result<Arc<ClientConfig>, TlsError> {
    tls::client_config(settings.link.trust.as_deref(), settings.link.identity()).map(Arc::new)
}

struct Task {
    link: Arc<Shared<EdgeLink>>,
    handle: Weak<Handle>,
    origins: Arc<Origins>,
    last_run: LastRun,
    pump: Pump,
    /// By carrier.
    dials: [JoinSet<io::Result<Box<dyn Peer>>>; 2],
    complained_at: Option<Instant>,
}

impl Task {
    async fn run(mut self) {
        self.link.adopt_task().await;
        poll_fn(|cx| self.poll(cx)).await;
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.link.drive(read_clocks);
        for carrier in [Carrier::Udp, Carrier::Tcp] {
            while let Poll::Ready(Some(dial)) = self.dials[carrier as usize].poll_join_next(cx) {
                self.handle_dialled(carrier, dial.unwrap_or_else(|panic| Err(panic.into())));
            }
        }
        self.pump.turn(cx, &self.link);
        let (command, is_unused) = self.link.drive(|end| {
            (end.poll_command(), self.handle.strong_count() == 0 && end.channels().is_empty())
        });
        if let Some(command) = command {
            self.execute(command);
            cx.waker().wake_by_ref();
        }
        if is_unused { Poll::Ready(()) } else { Poll::Pending }
    }

    fn handle_dialled(&mut self, carrier: Carrier, dial: io::Result<Box<dyn Peer>>) {
        match &dial {
            Err(error) if carrier == Carrier::Tcp && !is_silence(error) => {
                self.link.drive(EdgeLink::handle_dial_refused);
            }
            Err(_) => self.link.drive(|end| end.handle_dial_failed(carrier)),
            Ok(_) => {}
        }
        match dial {
            Ok(peer) if self.link.drive(|end| end.handle_connected(Instant::now(), carrier)) => {
                tracing::info!("linked to {} over {}", self.origins.current(), carrier.label());
                self.pump.attach(carrier, peer);
            }
            Ok(_) => {}
            // TCP is dialled only while no carrier works, and its errors say more.
            Err(error) if carrier == Carrier::Tcp => self.complain(error),
            Err(error) => {
                tracing::debug!("cannot reach {} over udp: {error}", self.origins.current())
            }
        }
    }

    fn execute(&mut self, command: Command) {
        match command {
            Command::Dial(carrier) => {
                let dial = self.origins.clone().dial(carrier, self.link.clone());
                self.dials[carrier as usize].spawn(dial);
            }
            Command::Cancel(carrier) => self.dials[carrier as usize] = JoinSet::new(),
            Command::HangUp(rejection) => {
                self.pump.detach();
                rejection.into_iter().for_each(|rejection| self.complain(rejection));
            }
            Command::Remember(secret) => self.last_run.save(secret),
        }
    }

    fn complain(&mut self, cause: impl std::fmt::Display) {
        if self.complained_at.is_none_or(|at| at.elapsed() >= COMPLAINT_GAP) {
            self.complained_at = Some(Instant::now());
            tracing::warn!("cannot link to {}: {cause}", self.origins.current());
        }
    }
}

/// After a panic, sessions end with a reason rather than hang.
impl Drop for Task {
    fn drop(&mut self) {
        self.link.drive(|end| end.give_up(Instant::now(), Reason::Internal));
    }
}
