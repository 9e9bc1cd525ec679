//! Either end of a WebSocket, on stock tungstenite.

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        client::IntoClientRequest,
        handshake::{
            client,
            server::{Request, Response},
        },
        protocol::CloseFrame,
    },
};

use super::{Io, notification, reply, soon};

/// Dropping it ends the connection with no close frame.
pub struct Socket {
    pub stream: WebSocketStream<Box<dyn Io>>,
}

impl Socket {
    /// A refusal is `Error::Http`.
    #[track_caller]
    pub fn connect(
        io: impl Io,
        request: impl IntoClientRequest + Unpin,
    ) -> impl Future<Output = Result<(Self, client::Response), Error>> {
        soon(async {
            let io: Box<dyn Io> = Box::new(io);
            let (stream, response) = tokio_tungstenite::client_async(request, io).await?;
            Ok((Self { stream }, response))
        })
    }

    pub async fn accept(io: impl Io) -> Self {
        Self::accept_with(io, |_, _| ()).await
    }

    /// Shows the upgrade request to `inspect`, which may add to the response.
    pub async fn accept_with(
        io: impl Io,
        inspect: impl FnOnce(&Request, &mut Response) + Unpin,
    ) -> Self {
        #[allow(clippy::result_large_err, reason = "tungstenite sets the signature")]
        let callback = |request: &Request, mut response| {
            inspect(request, &mut response);
            Ok(response)
        };
        let io: Box<dyn Io> = Box::new(io);
        Self { stream: soon(tokio_tungstenite::accept_hdr_async(io, callback)).await.unwrap() }
    }

    /// Sends JSON, or any other text.
    #[track_caller]
    pub fn send(&mut self, text: impl ToString) -> impl Future<Output = ()> {
        self.send_frame(Message::text(text.to_string()))
    }

    #[track_caller]
    pub fn send_frame(&mut self, frame: Message) -> impl Future<Output = ()> {
        soon(async { self.try_send(frame).await.unwrap() })
    }

    /// For an end that may have been closed, or be kept waiting for good.
    pub async fn try_send(&mut self, frame: Message) -> Result<(), Error> {
        self.stream.send(frame).await
    }

    #[track_caller]
    pub fn close(&mut self, code: u16, reason: &str) -> impl Future<Output = ()> {
        let frame = CloseFrame { code: code.into(), reason: reason.into() };
        self.send_frame(Message::Close(Some(frame)))
    }

    /// The next message, which must be JSON.
    #[track_caller]
    pub fn recv(&mut self) -> impl Future<Output = Value> {
        let text = self.recv_text();
        async {
            let text = text.await;
            serde_json::from_str(&text).unwrap_or_else(|_| panic!("not JSON: {text}"))
        }
    }

    /// The next `count` answers, in the order of their numeric ids.
    pub async fn recv_sorted(&mut self, count: usize) -> Vec<Value> {
        let mut answers = Vec::new();
        for _ in 0..count {
            answers.push(self.recv().await);
        }
        answers.sort_by_key(|answer| answer["id"].as_i64());
        answers
    }

    #[track_caller]
    pub fn recv_text(&mut self) -> impl Future<Output = String> {
        let message = self.recv_message();
        async {
            match message.await {
                Some(Message::Text(text)) => text.to_string(),
                other => panic!("expected text, got {other:?}"),
            }
        }
    }

    /// The next frame that is no ping or pong. `None` if the connection died.
    #[track_caller]
    pub fn recv_message(&mut self) -> impl Future<Output = Option<Message>> {
        soon(async {
            loop {
                match self.next_frame().await? {
                    Message::Ping(_) | Message::Pong(_) => continue,
                    message => return Some(message),
                }
            }
        })
    }

    /// The next frame of any kind. `None` if the connection died.
    #[track_caller]
    pub fn recv_frame(&mut self) -> impl Future<Output = Option<Message>> {
        soon(self.next_frame())
    }

    async fn next_frame(&mut self) -> Option<Message> {
        self.stream.next().await?.inspect_err(|error| eprintln!("a socket ended: {error}")).ok()
    }

    /// The code and reason of the close frame that must come next.
    #[track_caller]
    pub fn recv_close(&mut self) -> impl Future<Output = (u16, String)> {
        let message = self.recv_message();
        async {
            match message.await {
                Some(Message::Close(Some(frame))) => (frame.code.into(), frame.reason.to_string()),
                other => panic!("expected a close code, got {other:?}"),
            }
        }
    }
}

/// Shows, with no waiting, that nothing else is on its way in either direction of a JSON session:
/// a marker sent now is the next thing to arrive.
pub async fn assert_quiet(client: &mut Socket, server: &mut Socket) {
    let marker = notification("marker", json!([]));
    client.send(&marker).await;
    assert_eq!(server.recv().await, marker, "the server got something more");
    server.send(&marker).await;
    assert_eq!(client.recv().await, marker, "the client got something more");
}

/// Takes a JSON-RPC request to the server, and its reply back.
pub async fn assert_runs(client: &mut Socket, server: &mut Socket, request: Value, result: &str) {
    let reply = reply(request["id"].clone(), result);
    client.send(&request).await;
    assert_eq!(server.recv().await, request);
    server.send(&reply).await;
    assert_eq!(client.recv().await, reply);
}
