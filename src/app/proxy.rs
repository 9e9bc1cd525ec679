//! Builds the parts of one `[[proxy]]`, gives each the handles that it needs, and reloads them.

use std::{
    io,
    path::Path,
    sync::{Arc, OnceLock, Weak},
};

use futures_util::FutureExt;
use rustls::ServerConfig;
use tokio::task::JoinSet;

use super::{listener::Listener, resources::Resources};
use crate::{
    accept::Acceptor,
    activity::Activity,
    carrier::{Origin, OriginContext},
    config::{self, Endpoint, Live, Scheme, TlsFiles},
    gateway::{ExchangeContext, Gateway},
    net::tls::{self, TlsError},
    relay::{Command, Reporter, RuleState, SessionContext, Sessions},
    rules::TokenVerifier,
    store::Store,
    telemetry::journal::Journal,
    upstream::{Upstream, UpstreamKind},
};

pub struct Proxy {
    settings: Live<config::Proxy>,
    store: Store,
    upstream: Arc<Upstream>,
    reporter: Arc<Reporter>,
    activity: Option<Arc<Activity>>,
    listener: Arc<Listener>,
    origin: Origin,
    link_tls: Option<Live<ServerConfig>>,
}

/// New settings with their certificates loaded, so that applying them cannot fail.
pub(super) struct Update {
    settings: Arc<config::Proxy>,
    tls: Option<Arc<ServerConfig>>,
    link_tls: Option<Arc<ServerConfig>>,
    upstream: UpstreamKind,
}

impl Proxy {
    pub(super) fn new(
        name: &str,
        store: Store,
        first: config::Proxy,
        resources: &Resources,
    ) -> Result<Self, TlsError> {
        let Resources { memory, shutdown, .. } = resources;
        let first = Arc::new(first);
        first.token_verifiers().for_each(TokenVerifier::follow_keys);
        let settings = Live::new(first.clone());
        let dry_run_store = resources.dry_run_store.clone();
        let rules = Arc::new(RuleState::new(name, store.clone(), dry_run_store, memory));
        let (budget, state) = (&rules.shared.retry_budget, &resources.config.state);
        let upstream = Arc::new(Upstream::start(&first, budget, state, memory)?);
        let dead_letters = resources.dead_letters.clone();
        let activity = (resources.config.admin.is_some()).then(|| {
            Activity::new(rules.shared.scope, &settings, resources.history.clone(), memory)
        });
        let watchers = activity.clone().map(|activity| activity as _);
        let reporter = Arc::new(Reporter { dead_letters, journal: Journal::default(), watchers });
        let sessions = Arc::new(SessionContext::start(
            settings.clone(),
            upstream.clone(),
            rules.clone(),
            reporter.clone(),
            memory,
            resources.cluster.clone(),
            shutdown,
        ));
        let exchanges = ExchangeContext {
            settings: settings.clone(),
            upstream: upstream.clone(),
            rules,
            reporter: reporter.clone(),
            dead_letters: resources.dead_letters.clone(),
            shutdown: shutdown.clone(),
            recent_keys: Default::default(),
        };
        let acceptor = Acceptor::new(settings.clone());
        // The gateway gives the origin its carriers, and the origin gives the gateway its channels.
        let gateway_of_origin = Arc::new(OnceLock::<Weak<Gateway>>::new());
        let origin = Origin::new(OriginContext {
            settings: settings.clone(),
            acceptor: acceptor.clone(),
            memory: memory.clone(),
            cluster: resources.cluster.clone(),
            ports: resources.ports.clone(),
            shutdown: shutdown.clone(),
            on_channel: Box::new({
                let gateway = gateway_of_origin.clone();
                move |channel, opening, client| {
                    if let Some(gateway) = gateway.get().and_then(Weak::upgrade) {
                        tokio::spawn(gateway.serve_channel(channel, opening, client));
                    }
                }
            }),
        });
        let gateway =
            Gateway::new(&settings, sessions.clone(), exchanges, origin.clone(), memory, shutdown);
        let gateway = Arc::new(gateway);
        gateway_of_origin.get_or_init(|| Arc::downgrade(&gateway));
        let listener = Arc::new(Listener {
            settings: settings.clone(),
            acceptor,
            tls: server_tls(&first.tls, None)?.map(Live::new),
            memory: memory.clone(),
            gateway,
            sessions,
            shutdown: shutdown.clone(),
        });
        Ok(Self {
            settings,
            store,
            upstream,
            reporter,
            activity,
            listener,
            origin,
            link_tls: link_tls(&first)?.map(Live::new),
        })
    }

    pub fn settings(&self) -> Arc<config::Proxy> {
        self.settings.get()
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn upstream(&self) -> &Arc<Upstream> {
        &self.upstream
    }

    pub fn sessions(&self) -> &Sessions {
        self.listener.sessions.sessions()
    }

    /// There is none without an admin port.
    pub fn activity(&self) -> Option<&Activity> {
        self.activity.as_deref()
    }

    pub fn journal(&self) -> &Journal {
        &self.reporter.journal
    }

    pub fn gateway(&self) -> &Arc<Gateway> {
        &self.listener.gateway
    }

    /// Binds the address at a position in `listen`, and adds its tasks to `tasks`. Returns the
    /// address with its real port.
    pub(super) async fn listen(
        &self,
        position: usize,
        resources: &Resources,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<Endpoint> {
        let settings = self.settings();
        let endpoint = &settings.listen[position];
        if endpoint.scheme == Scheme::Link {
            let tls =
                self.link_tls.clone().expect("a proxy that listens on a link has a certificate");
            let (address, serve) = self.origin.listen_on_link(endpoint, tls).await?;
            tasks.spawn(serve);
            return Ok(Endpoint::at(endpoint.scheme, address));
        }
        let first_web_listener = settings.listen.iter().position(|it| it.scheme.is_web());
        let socket = match &settings.edges {
            Some(edges) if first_web_listener == Some(position) => {
                let store = resources.store.clone();
                let (socket, serve_udp) = self.origin.listen_on_web(endpoint, edges, store).await?;
                tasks.spawn(serve_udp);
                socket
            }
            _ => resources.ports.tcp(endpoint.scheme.name(), &endpoint.host, endpoint.port).await?,
        };
        let address = socket.local_addr()?;
        let accept = self.listener.clone().run(socket, address, endpoint.scheme);
        tasks.spawn(resources.ports.serve(accept).map(drop));
        Ok(Endpoint::at(endpoint.scheme, address))
    }

    pub(super) fn prepare(&self, settings: config::Proxy) -> Result<Update, TlsError> {
        let settings = Arc::new(settings);
        Ok(Update {
            upstream: self.upstream.prepare(&settings)?,
            tls: server_tls(&settings.tls, None)?,
            link_tls: link_tls(&settings)?,
            settings,
        })
    }

    pub(super) fn apply(&self, update: Update) {
        self.upstream.apply(update.upstream);
        // The listeners stay the same, so each that needs a certificate has an old and a new one.
        for (live, new) in [(&self.listener.tls, update.tls), (&self.link_tls, update.link_tls)] {
            if let (Some(live), Some(new)) = (live, new) {
                live.set(new);
            }
        }
        update.settings.token_verifiers().for_each(TokenVerifier::follow_keys);
        self.settings.set(update.settings);
        self.sessions().tell_all(&Command::Reload);
    }
}

/// On an origin, `trust` names the edges that are points of presence.
fn link_tls(settings: &config::Proxy) -> Result<Option<Arc<ServerConfig>>, TlsError> {
    server_tls(&settings.link, settings.link.trust.as_deref())
}

fn server_tls(
    files: &TlsFiles,
    clients: Option<&Path>,
) -> Result<Option<Arc<ServerConfig>>, TlsError> {
    files.identity().map(|files| tls::server_config(files, clients).map(Arc::new)).transpose()
}
