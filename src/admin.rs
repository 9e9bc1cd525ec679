//! The admin port: health checks, metrics, the status page and the API.

mod access;
mod api;
pub mod client;
mod health;
mod history;
mod page;
mod predecessors;
mod prometheus;
mod query;
mod response;
mod routes;

use std::{
    convert::Infallible,
    error::Error,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpListener,
    sync::{Notify, Semaphore, watch},
};
use tokio_util::sync::CancellationToken;

use self::{
    access::Denial,
    health::Health,
    prometheus::Exporter,
    response::{Response, content, json, text},
};
use crate::{
    app::{Proxy, StartError, Status},
    cluster::{Predecessors, Registration},
    config::{self, Secret},
    net::{self, Ports, Stream, tcp},
    telemetry::metrics,
};

/// This is far more than probes, scrapers and people need, and few enough to leave players their descriptors.
const MAX_CONNECTIONS: usize = 256;
/// Connections that say nothing must not keep the probes out.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Caller {
    Anyone,
    /// A process that has replaced this one has checked the token, and asks each older one itself.
    Successor,
}

pub struct Admin {
    address: SocketAddr,
    token: watch::Sender<Option<Secret>>,
    exporter: Exporter,
    status: OnceLock<Status>,
    for_successors: OnceLock<Registration>,
    health: Health,
    drain_asked: AtomicBool,
    drain: Notify,
}

impl Admin {
    /// Call this before the proxies start, so that all they do is counted.
    pub async fn start(
        settings: &config::Admin,
        ports: &Ports,
    ) -> Result<Arc<Self>, Box<dyn Error + Send + Sync>> {
        let failed = |cause| StartError::Listen { endpoint: settings.listen.clone(), cause };
        let listener = ports
            .tcp("admin", &settings.listen.host, settings.listen.port)
            .await
            .map_err(failed)?;
        let admin = Arc::new(Self {
            address: listener.local_addr()?,
            token: watch::Sender::new(settings.token.clone()),
            exporter: Exporter::install()?,
            status: OnceLock::new(),
            for_successors: OnceLock::new(),
            health: Health::default(),
            drain_asked: AtomicBool::new(false),
            drain: Notify::new(),
        });
        tokio::spawn(ports.serve(admin.clone().accept(listener)));
        Ok(admin)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Until this is called, the process is not ready.
    pub fn attach(self: &Arc<Self>, status: Status) {
        for proxy in status.proxies.iter() {
            proxy.journal().open();
        }
        if let Some(cluster) = &status.cluster {
            let admin = self.clone();
            let accept = move |stream| {
                tokio::spawn(admin.clone().serve(
                    stream,
                    Caller::Successor,
                    CancellationToken::new(),
                ));
            };
            self.for_successors.get_or_init(|| cluster.register_admin(accept));
        }
        self.status.get_or_init(|| status);
    }

    pub fn set_token(&self, token: Option<Secret>) {
        self.token.send_replace(token);
    }

    /// Says why the changed file was rejected, or that it was not.
    pub fn set_config_fault(&self, fault: Option<String>) {
        *self.health.config_fault.lock() = fault;
    }

    /// Waits for `POST /drain`.
    pub async fn drain_requested(&self) {
        self.drain.notified().await;
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        // An upgrade drops this future. A scraper or the page then has to connect to the new process.
        let replaced = CancellationToken::new();
        let _guard = replaced.drop_guard_ref();
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let (socket, _) = tcp::accept(&listener).await;
            let connection = self.clone().serve(Box::new(socket), Caller::Anyone, replaced.clone());
            tokio::spawn(connection.map(|()| drop(permit)));
        }
    }

    async fn serve(self: Arc<Self>, stream: Stream, caller: Caller, replaced: CancellationToken) {
        let (admin, replaced) = (&self, &replaced);
        let answer = service_fn(|request: Request<Incoming>| async move {
            let mut response = admin.answer(request, caller).await;
            if replaced.is_cancelled() {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        });
        let connection = net::http::server()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .serve_connection(TokioIo::new(stream), answer);
        // A probe that hangs up is not worth a log line.
        let _ = connection.await;
        // The drain starts only now, or an idle process would exit before it has answered.
        if self.drain_asked.load(Relaxed) {
            self.drain.notify_one();
        }
    }

    async fn answer(&self, request: Request<Incoming>, caller: Caller) -> Response {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, ());
        let reading = matches!(*request.method(), Method::GET | Method::HEAD);
        match request.uri().path() {
            "/healthz" if reading => text(StatusCode::OK, "ok"),
            "/readyz" if reading => match self.readiness().await {
                Ok(()) => text(StatusCode::OK, "ready"),
                Err(cause) => text(StatusCode::SERVICE_UNAVAILABLE, cause),
            },
            "/metrics" if reading => {
                if let Some(status) = self.status.get() {
                    metrics::memory_bytes().set(status.memory.used() as f64);
                }
                let metrics =
                    predecessors::add_metrics(self.exporter.render(), &self.predecessors(caller))
                        .await;
                content("text/plain; version=0.0.4", metrics)
            }
            _ if caller == Caller::Anyone
                && let Err(denial) = self.admit(&request) =>
            {
                refuse(denial)
            }
            path if reading && let Some(file) = page::file(path) => file,
            "/status" if reading => match self.status.get() {
                Some(status) => json(Ok(self.health.report(status).await)),
                None => text(StatusCode::SERVICE_UNAVAILABLE, "starting"),
            },
            "/history" if request.method() == Method::POST => match self.status.get() {
                Some(status) => json(history::search(status, request.map(|()| body)).await),
                None => text(StatusCode::SERVICE_UNAVAILABLE, "starting"),
            },
            "/drain" if request.method() == Method::POST => {
                self.drain_asked.store(true, Relaxed);
                let mut response = text(StatusCode::ACCEPTED, "draining");
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
                response
            }
            _ => {
                let own = api::answer(&request, self.proxies()).await;
                predecessors::complete(own, &request, &self.predecessors(caller)).await
            }
        }
    }

    fn admit(&self, request: &Request<()>) -> Result<(), Denial> {
        access::check(request.headers(), self.token.borrow().as_ref(), self.address.ip())
    }

    fn predecessors(&self, caller: Caller) -> Predecessors {
        match (caller, self.status.get().and_then(|status| status.cluster.as_ref())) {
            (Caller::Anyone, Some(cluster)) => cluster.predecessors().clone(),
            _ => Predecessors::default(),
        }
    }

    fn proxies(&self) -> &[Proxy] {
        self.status.get().map_or(&[], |status| &status.proxies)
    }

    async fn readiness(&self) -> Result<(), &'static str> {
        self.status.get().ok_or("starting")?.readiness().await
    }
}

fn refuse(denial: Denial) -> Response {
    match denial {
        Denial::OtherOrigin => text(StatusCode::FORBIDDEN, "this came from another web origin"),
        Denial::NoTokenSet => {
            text(StatusCode::FORBIDDEN, "set admin.token, or bind the admin port to loopback")
        }
        Denial::WrongToken => {
            let mut response = text(StatusCode::UNAUTHORIZED, "this needs the admin token");
            // This header makes a browser ask for the token.
            let challenge = HeaderValue::from_static("Basic realm=\"tideover\"");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
            response
        }
    }
}
