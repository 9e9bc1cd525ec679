//! A server that sells whatever it is asked for, as often as it is asked, and writes it down.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use http_body_util::BodyExt;
use tokio::net::TcpStream;

use crate::support::*;

pub struct Shop {
    pub http: SocketAddr,
    pub websocket: SocketAddr,
    till: Till,
}

/// The key of each sale. Its position is the receipt.
#[derive(Clone, Default)]
struct Till(Arc<Mutex<Vec<String>>>);

impl Shop {
    pub fn open() -> Self {
        let till = Till::default();
        Self {
            http: till.serve(Till::over_http),
            websocket: till.serve(Till::over_websocket),
            till,
        }
    }

    pub fn sales(&self) -> usize {
        self.till.0.lock().unwrap().len()
    }

    /// The receipts for each key.
    pub fn ledger(&self) -> BTreeMap<String, Vec<u64>> {
        let mut ledger = BTreeMap::<_, Vec<_>>::new();
        for (key, receipt) in self.till.0.lock().unwrap().iter().zip(0..) {
            ledger.entry(key.clone()).or_default().push(receipt);
        }
        ledger
    }
}

impl Till {
    fn serve<F: Future + Send + 'static>(&self, customer: fn(Self, TcpStream) -> F) -> SocketAddr
    where
        F::Output: Send,
    {
        let (server, till) = (Server::start(), self.clone());
        let address = server.address();
        tokio::spawn(async move {
            loop {
                tokio::spawn(customer(till.clone(), server.accept_whenever().await));
            }
        });
        address
    }

    async fn over_http(self, stream: TcpStream) {
        let service =
            hyper::service::service_fn(|request: hyper::Request<hyper::body::Incoming>| async {
                let key = request.into_body().collect().await?.to_bytes();
                let receipt = self.sell(str::from_utf8(&key).unwrap()).await;
                Ok::<_, hyper::Error>(http::response(
                    201,
                    http::body(json!({ "result": receipt }).to_string()),
                ))
            });
        let io = hyper_util::rt::TokioIo::new(stream);
        let _ = hyper::server::conn::http1::Builder::new().serve_connection(io, service).await;
    }

    async fn over_websocket(self, stream: TcpStream) -> Option<()> {
        let mut socket = Socket {
            stream: tokio_tungstenite::accept_async(Box::new(stream) as Box<dyn Io>).await.ok()?,
        };
        loop {
            let request: Value =
                serde_json::from_slice(&socket.recv_message().await?.into_data()).ok()?;
            let receipt = self.sell(request["params"]["key"].as_str().unwrap()).await;
            socket
                .try_send(Message::text(reply(request["id"].clone(), receipt).to_string()))
                .await
                .ok()?;
        }
    }

    /// Commits first and answers a little later, which is where a crash hurts.
    async fn sell(&self, key: &str) -> usize {
        let receipt = {
            let mut sales = self.0.lock().unwrap();
            sales.push(key.into());
            sales.len() - 1
        };
        pause(rand::random_range(0..10)).await;
        receipt
    }
}
