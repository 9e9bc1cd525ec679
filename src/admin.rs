//! The admin port: health checks, metrics, the status page and the API.

mod access;
mod api;
pub mod client;
mod prometheus;
mod response;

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

use http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpListener,
    sync::{Notify, Semaphore, watch},
};

use self::{
    access::Denial,
    prometheus::Exporter,
    response::{Response, content, text},
};
use crate::{
    app::{Proxy, StartError, Status},
    config::{self, Secret},
    net::{self, tcp},
    telemetry::metrics,
};

/// This is far more than probes, scrapers and people need, and few enough to leave players their descriptors.
const MOST_CONNECTIONS: usize = 256;
/// Connections that say nothing must not keep the probes out.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Admin {
    address: SocketAddr,
    token: watch::Sender<Option<Secret>>,
    exporter: Exporter,
    status: OnceLock<Status>,
    drain_asked: AtomicBool,
    drain: Notify,
}

impl Admin {
    /// Call this before the proxies start, so that all they do is counted.
    pub async fn start(
        settings: &config::Admin,
    ) -> Result<Arc<Self>, Box<dyn Error + Send + Sync>> {
        let failed = |cause| StartError::Listen { endpoint: settings.listen.clone(), cause };
        let listener =
            tcp::bind(&settings.listen.host, settings.listen.port).await.map_err(failed)?;
        let admin = Arc::new(Self {
            address: listener.local_addr()?,
            token: watch::Sender::new(settings.token.clone()),
            exporter: Exporter::install()?,
            status: OnceLock::new(),
            drain_asked: AtomicBool::new(false),
            drain: Notify::new(),
        });
        tokio::spawn(admin.clone().accept(listener));
        Ok(admin)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Until this is called, the process is not ready.
    pub fn attach(&self, status: Status) {
        for proxy in status.proxies.iter() {
            proxy.journal().open();
        }
        self.status.get_or_init(|| status);
    }

    pub fn set_token(&self, token: Option<Secret>) {
        self.token.send_replace(token);
    }

    /// Waits for `POST /drain`.
    pub async fn drain_requested(&self) {
        self.drain.notified().await;
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let permits = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let (socket, _) = tcp::accept(&listener).await;
            let admin = self.clone();
            tokio::spawn(async move {
                let admin = &admin;
                let answer = service_fn(|request: Request<Incoming>| async move {
                    Ok::<_, Infallible>(admin.answer(request.map(drop)).await)
                });
                let connection = net::http::server()
                    .timer(TokioTimer::new())
                    .header_read_timeout(IDLE_TIMEOUT)
                    .serve_connection(TokioIo::new(socket), answer);
                // A probe that hangs up is not worth a log line.
                let _ = connection.await;
                drop(permit);
                // The drain starts only now, or an idle process would exit before it has answered.
                if admin.drain_asked.load(Relaxed) {
                    admin.drain.notify_one();
                }
            });
        }
    }

    async fn answer(&self, request: Request<()>) -> Response {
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
                content("text/plain; version=0.0.4", self.exporter.render())
            }
            _ if let Err(denial) = self.admit(&request) => refuse(denial),
            "/" if reading => {
                content("text/html; charset=utf-8", include_str!("admin/status.html"))
            }
            "/status.js" if reading => {
                content("text/javascript; charset=utf-8", include_str!("admin/status.js"))
            }
            "/drain" if request.method() == Method::POST => {
                self.drain_asked.store(true, Relaxed);
                let mut response = text(StatusCode::ACCEPTED, "draining");
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
                response
            }
            _ => api::answer(&request, self.proxies()).await,
        }
    }

    fn admit(&self, request: &Request<()>) -> Result<(), Denial> {
        access::check(request.headers(), self.token.borrow().as_ref(), self.address.ip())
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
