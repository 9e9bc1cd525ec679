//! Posts each dead letter to a URL.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use data_encoding::HEXLOWER;
use futures_util::{StreamExt, stream};
use http::{Method, Request, header::CONTENT_TYPE};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::outlet::Queued;
use crate::{
    message::Digest,
    net::{
        http::{ServiceClient, ServiceUrl, full},
        tls::TlsError,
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
pub(super) struct Webhook(ServiceClient);

impl Webhook {
    pub fn new(url: &ServiceUrl) -> Result<Self, TlsError> {
        ServiceClient::new(url).map(Self)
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
                tracing::warn!("the webhook at {} failed: {error}", self.0.url);
            }
            let pause = BACKOFF.full_jitter(tried - 1, &mut rand::rng());
            sleep(pause).await;
        }
        metrics::dead_letters_lost("webhook").increment(1);
    }

    async fn send(&self, json: Bytes) -> Result<(), Box<dyn Error + Send + Sync>> {
        let request = Request::builder()
            .method(Method::POST)
            .header(CONTENT_TYPE, "application/json")
            .header("idempotency-key", HEXLOWER.encode(&Digest::of([&json]).0));
        self.0.send(request, full(json)).await.map(drop)
    }
}
