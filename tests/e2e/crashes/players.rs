//! Players behind a balancer that sends each try to any sidecar. Half speak HTTP, half JSON-RPC.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;

use crate::support::*;

#[derive(Clone, Copy)]
pub struct Entrances {
    http: SocketAddr,
    websocket: SocketAddr,
}

#[derive(Clone, Copy, Debug)]
pub enum Answer {
    Receipt(u64),
    Unknown,
}

pub struct Player {
    number: usize,
    sidecars: Arc<Mutex<Vec<Entrances>>>,
}

impl Entrances {
    pub fn of(sidecar: &Sidecar) -> Self {
        Self { http: sidecar.address("http"), websocket: sidecar.address("ws") }
    }
}

impl Player {
    pub fn new(number: usize, sidecars: Arc<Mutex<Vec<Entrances>>>) -> Self {
        Self { number, sidecars }
    }

    /// Every purchase is a double tap, and is followed by a repeat of an earlier one.
    pub async fn play(
        self,
        closing: CancellationToken,
        bought: Arc<AtomicUsize>,
    ) -> Vec<(String, Answer)> {
        let mut heard = Vec::new();
        for purchase in (0..).take_while(|_| !closing.is_cancelled()) {
            let [key, earlier] = [purchase, rand::random_range(0..=purchase)]
                .map(|n: u32| format!("{}-{n}", self.number));
            let (first, second) = tokio::join!(self.buy(&key), self.buy(&key));
            bought.fetch_add(matches!(first, Answer::Receipt(_)).into(), Relaxed);
            heard.extend([(key.clone(), first), (key, second)]);
            pause(rand::random_range(0..300)).await;
            let again = self.buy(&earlier).await;
            heard.push((earlier, again));
        }
        heard
    }

    async fn buy(&self, key: &str) -> Answer {
        loop {
            let door = {
                let sidecars = self.sidecars.lock().unwrap();
                sidecars[rand::random_range(0..sidecars.len())]
            };
            let answer = match self.number % 2 {
                0 => self.over_http(door.http, key).await,
                _ => self.over_websocket(door.websocket, key).await,
            };
            let answer = answer.unwrap_or_default();
            let error = answer["error"].get("data").unwrap_or(&answer);
            match answer["result"].as_u64() {
                Some(receipt) => return Answer::Receipt(receipt),
                None if error["outcome"] == "unknown" && error["reason"] != "store_unavailable" => {
                    return Answer::Unknown;
                }
                None => pause(50).await,
            }
        }
    }

    async fn over_http(&self, address: SocketAddr, key: &str) -> Option<Value> {
        let io = TokioIo::new(TcpStream::connect(address).await.ok()?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await.ok()?;
        tokio::spawn(connection);
        let mut request = http::post("/buy", http::body(key.to_owned()));
        request.headers_mut().insert("authorization", self.number.into());
        request.headers_mut().insert("idempotency-key", key.parse().unwrap());
        let body = sender.send_request(request).await.ok()?.into_body().collect().await.ok()?;
        serde_json::from_slice(&body.to_bytes()).ok()
    }

    async fn over_websocket(&self, address: SocketAddr, key: &str) -> Option<Value> {
        let url = format!("ws://{address}/?token=player-{}", self.number);
        let (mut socket, _) =
            Socket::connect(TcpStream::connect(address).await.ok()?, url).await.ok()?;
        socket
            .try_send(Message::text(request_with(1, "buy", json!({ "key": key })).to_string()))
            .await
            .ok()?;
        let answer = socket.recv_message().await?.into_data();
        socket.try_send(Message::Close(None)).await.ok();
        serde_json::from_slice(&answer).ok()
    }
}
