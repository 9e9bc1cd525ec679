//! Posts each dead letter to a URL.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use data_encoding::HEXLOWER;
use futures_util::{StreamExt, stream};
use http::{
    Request,
    header::{CONTENT_TYPE, HOST},
};
use rustls::ClientConfig;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::outlet::Queued;
use crate::{
    config,
    message::Digest,
    net::{
        Stream,
        http::{Outbound, full},
        tcp,
        tls::{self, TlsError},
    },
    policy::Backoff,
    telemetry::metrics,
};

const AT_ONCE: usize = 8;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The tries are spread over about two minutes, which covers a deployment of the receiver.
const TRIES: u32 = 12;
const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(500), cap: Duration::from_secs(40) };

#[derive(Clone)]
pub(super) struct Webhook {
    url: config::Webhook,
    tls: Option<Arc<ClientConfig>>,
}

impl Webhook {
    pub fn new(url: &config::Webhook) -> Result<Self, TlsError> {
        let tls = url.server.scheme.is_tls().then(|| tls::client_config(None, None)).transpose()?;
        Ok(Self { url: url.clone(), tls: tls.map(Arc::new) })
    }

    pub async fn post(self, mut queue: mpsc::UnboundedReceiver<Queued>) {
        let lines = stream::poll_fn(|cx| queue.poll_recv(cx));
        lines.for_each_concurrent(AT_ONCE, |queued| self.deliver(queued)).await;
    }

    async fn deliver(&self, (line, _room): Queued) {
        for tried in 1..=TRIES {
            let sent = timeout(TIMEOUT, self.send(line.json.clone())).await;
            let Err(error) = sent.unwrap_or_else(|late| Err(late.into())) else { return };
            if tried == 1 {
                tracing::warn!("the webhook at {} failed: {error}", self.url.server.authority());
            }
            let pause = BACKOFF.full_jitter(tried - 1, &mut rand::rng());
            sleep(pause).await;
        }
        metrics::dead_letters_lost("webhook").increment(1);
    }

    async fn send(&self, json: Bytes) -> Result<(), Box<dyn Error + Send + Sync>> {
        let server = &self.url.server;
        let tcp = tcp::connect((server.host.as_str(), server.port)).await?;
        let stream: Stream = match &self.tls {
            Some(config) => Box::new(tls::connect(config.clone(), &server.host, tcp).await?),
            None => Box::new(tcp),
        };
        let request = Request::post(self.url.target.expose())
            .header(HOST, &self.url.host)
            .header(CONTENT_TYPE, "application/json")
            .header("idempotency-key", HEXLOWER.encode(&Digest::of([&json]).0))
            .body(full(json))?;
        let response = Outbound::handshake(stream).await?.send(Box::new(request), drop).await;
        match response.map_err(|error| error.cause)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("status {status}").into()),
        }
    }
}
