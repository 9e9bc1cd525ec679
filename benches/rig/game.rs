//! A plain WebSocket game that knows nothing of tunnels: its messages, server and client socket.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt, TryStreamExt, future};
use rand::distr::{Alphanumeric, SampleString};
use serde::Deserialize;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};
use tokio_tungstenite::tungstenite::{Message, protocol::WebSocketConfig};
use tokio_tungstenite::{WebSocketStream, accept_hdr_async_with_config, client_async_with_config};

pub type Socket = WebSocketStream<TcpStream>;

pub const DOWNLOAD_PATH: &str = "/download";
pub const DOWNLOAD_BYTES: usize = 20_000_000;
const DOWNLOAD_PIECE: usize = 50_000;
/// Below this size there is no room for JSON-RPC, and messages are binary.
const MIN_JSON: usize = 90;
const START_UP: Duration = Duration::from_secs(30);

/// Names one request, and its reply.
#[derive(Clone, Copy, PartialEq)]
pub struct Call {
    pub player: u32,
    pub id: u32,
}

#[derive(Deserialize)]
struct Json {
    id: u32,
    #[serde(alias = "result")]
    params: Params,
}

#[derive(Deserialize)]
struct Params {
    player: u32,
}

impl Call {
    /// A request of `size` bytes, filled up from `padding`.
    pub fn request(self, size: usize, padding: &Padding) -> Message {
        let Self { player, id } = self;
        if size < MIN_JSON {
            let mut bytes = [player.to_be_bytes(), id.to_be_bytes()].concat();
            bytes.extend(padding.take(self, size.saturating_sub(8)).bytes());
            return Message::binary(bytes);
        }
        let head = format!(
            r#"{{"jsonrpc":"2.0","id":{id},"method":"move","params":{{"player":{player},"state":""#
        );
        let state = padding.take(self, size.saturating_sub(head.len() + 3));
        Message::text([&head, state, r#""}}"#].concat())
    }

    /// Reads a request or a successful reply.
    pub fn read(message: &Message) -> Option<Self> {
        match message {
            Message::Text(text) => {
                let Json { id, params } = serde_json::from_str(text).ok()?;
                Some(Self { player: params.player, id })
            }
            Message::Binary(bytes) => {
                let (player, rest) = bytes.split_first_chunk()?;
                let id = u32::from_be_bytes(*rest.first_chunk()?);
                Some(Self { player: u32::from_be_bytes(*player), id })
            }
            _ => None,
        }
    }
}

/// Random text, so that no contender gains by compressing filler.
pub struct Padding(String);

impl Padding {
    const SPARE: usize = 1 << 16;

    pub fn new(size: usize) -> Self {
        Self(Alphanumeric.sample_string(&mut rand::rng(), size + Self::SPARE))
    }

    fn take(&self, call: Call, length: usize) -> &str {
        let start = (call.id as usize * length + call.player as usize) % Self::SPARE;
        &self.0[start..start + length]
    }
}

/// A reply of the same size as its request.
pub fn reply(request: Message) -> Message {
    let Message::Text(text) = &request else { return request };
    let (head, rest) = text.split_once(r#""method":"#).unwrap_or_default();
    let (_, params) = rest.split_once('{').unwrap_or_default();
    Message::text([head, r#""result":{"status":"done","#, params].concat())
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(address)?;
    Ok(socket.listen(4096)?)
}

/// Sends back whatever `answer` makes of each message.
pub async fn serve(
    listener: TcpListener,
    answer: impl Fn(Message) -> Option<Message> + Clone + Send + 'static,
) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(session(stream, answer.clone()));
    }
}

async fn session(stream: TcpStream, answer: impl Fn(Message) -> Option<Message>) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut download = false;
    #[allow(clippy::result_large_err, reason = "tungstenite sets the type")]
    let route = |request: &Request, response: Response| {
        download = request.uri().path() == DOWNLOAD_PATH;
        Ok(response)
    };
    let mut socket = accept_hdr_async_with_config(stream, route, Some(small_buffers())).await?;
    if download {
        socket.next().await;
        for _ in 0..DOWNLOAD_BYTES / DOWNLOAD_PIECE {
            let mut piece = vec![0; DOWNLOAD_PIECE];
            rand::fill(&mut piece[..]);
            socket.send(Message::binary(piece)).await?;
        }
    }
    let (replies, requests) = socket.split();
    Ok(requests.try_filter_map(move |request| future::ok(answer(request))).forward(replies).await?)
}

/// Connects as soon as something listens. Also returns when the attempt that got through began.
pub async fn dial(address: SocketAddr) -> Result<(TcpStream, Instant)> {
    let deadline = Instant::now() + START_UP;
    loop {
        let began = Instant::now();
        match TcpStream::connect(address).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused && began < deadline => {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            stream => {
                let stream = stream.with_context(|| format!("dialling {address}"))?;
                stream.set_nodelay(true)?;
                return Ok((stream, began));
            }
        }
    }
}

pub async fn upgrade<S>(stream: S, path: &str) -> Result<WebSocketStream<S>>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let url = format!("ws://game{path}");
    let upgrading = client_async_with_config(url, stream, Some(small_buffers()));
    Ok(upgrading.await.context("opening a session")?.0)
}

pub async fn join(address: SocketAddr, path: &str) -> Result<Socket> {
    upgrade(dial(address).await?.0, path).await
}

/// tungstenite clears its whole read buffer before each read, and the default is 128 KiB.
fn small_buffers() -> WebSocketConfig {
    WebSocketConfig::default().read_buffer_size(8 << 10)
}
