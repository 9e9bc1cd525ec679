//! Builds the parts of one `[[proxy]]`, gives each the handles that it needs, and reloads them.

use std::{io, path::Path, sync::Arc};

use rustls::ServerConfig;
use tokio::task::JoinSet;

use super::{listener::Listener, resources::Resources};
use crate::{
    accept::Acceptor,
    carrier::{Origin, OriginContext},
    config::{self, Endpoint, Live, Scheme, TlsFiles},
    gateway::{ExchangeContext, Gateway},
    net::{
        tcp,
        tls::{self, TlsError},
    },
    relay::{Command, Reporter, RuleState, SessionContext, Sessions},
    rules::TokenVerifier,
    telemetry::journal::Journal,
    upstream::{Upstream, UpstreamKind},
};

pub struct Proxy {
    settings: Live<config::Proxy>,
    upstream: Arc<Upstream>,
    reporter: Arc<Reporter>,
    listener: Arc<Listener>,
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
        first: config::Proxy,
        resources: &Resources,
    ) -> Result<Self, TlsError> {
        let Resources { memory, shutdown, .. } = resources;
        let first = Arc::new(first);
        first.token_verifiers().for_each(TokenVerifier::follow_keys);
        let settings = Live::new(first.clone());
        let (store, dry_run_store) = (resources.store.clone(), resources.dry_run_store.clone());
        let rules = Arc::new(RuleState::new(name, store, dry_run_store, memory));
        let (budget, state) = (&rules.shared.retry_budget, &resources.config.state);
        let upstream = Arc::new(Upstream::start(&first, budget, state, memory)?);
        let dead_letters = resources.dead_letters.clone();
        let reporter = Arc::new(Reporter { dead_letters, journal: Journal::default() });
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
            shutdown: shutdown.clone(),
            recent_keys: Default::default(),
        };
        let listener = Arc::new(Listener {
            settings: settings.clone(),
            acceptor: Acceptor::new(settings.clone()),
            tls: server_tls(&first.tls, None)?.map(Live::new),
            memory: memory.clone(),
            gateway: Arc::new(Gateway::new(
                &settings,
                sessions.clone(),
                exchanges,
                memory,
                shutdown,
            )),
            sessions,
            tasks: shutdown.tasks.clone(),
        });
        Ok(Self {
            settings,
            upstream,
            reporter,
            listener,
            link_tls: link_tls(&first)?.map(Live::new),
        })
    }

    pub fn settings(&self) -> Arc<config::Proxy> {
        self.settings.get()
    }

    pub fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    pub fn sessions(&self) -> &Sessions {
        self.listener.sessions.sessions()
    }

    pub fn journal(&self) -> &Journal {
        &self.reporter.journal
    }

    pub fn gateway(&self) -> &Arc<Gateway> {
        &self.listener.gateway
    }

    /// Binds one address and adds its task to `tasks`. Returns the address with its real port.
    pub(super) async fn listen(
        &self,
        endpoint: &Endpoint,
        resources: &Resources,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<Endpoint> {
        let listener = self.listener.clone();
        if endpoint.scheme != Scheme::Link {
            let socket = tcp::bind(&endpoint.host, endpoint.port).await?;
            let address = socket.local_addr()?;
            tasks.spawn(listener.run(socket, address, endpoint.scheme));
            return Ok(Endpoint::at(endpoint.scheme, address));
        }
        let context = OriginContext {
            settings: self.settings.clone(),
            acceptor: listener.acceptor.clone(),
            tls: self.link_tls.clone().expect("a proxy that listens on a link has a certificate"),
            memory: resources.memory.clone(),
            cluster: resources.cluster.clone(),
            on_channel: Box::new(move |channel, opening, client| {
                tokio::spawn(listener.clone().serve_channel(channel, opening, client));
            }),
        };
        let origin = Origin::bind(context, endpoint).await?;
        let address = origin.address();
        tasks.spawn(origin.serve());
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
