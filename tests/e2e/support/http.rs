//! Either end of an HTTP/1.1 connection, on stock hyper.

use std::{io, net::SocketAddr};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response,
    body::{Frame, Incoming},
    client, server,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::sync::{mpsc, oneshot};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_util::task::AbortOnDropHandle;

use super::{Io, dial, soon};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

pub fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(io::Error::other).boxed_unsync()
}

/// A body that is sent piece by piece. Dropping the sender ends it, and an `Err` aborts it.
pub fn streamed_body() -> (mpsc::UnboundedSender<io::Result<Bytes>>, Body) {
    let (sender, mut pieces) = mpsc::unbounded_channel::<io::Result<Bytes>>();
    let frames = futures_util::stream::poll_fn(move |cx| pieces.poll_recv(cx).map_ok(Frame::data));
    (sender, StreamBody::new(frames).boxed_unsync())
}

pub fn get(target: &str) -> Request<Body> {
    Request::get(target).header("host", "game.test").body(body("")).unwrap()
}

/// A WebSocket upgrade, for a test that wants to see the response as plain HTTP.
pub fn get_upgrade(target: &str) -> Request<Body> {
    let mut request = "ws://game.test".into_client_request().unwrap();
    *request.uri_mut() = target.parse().unwrap();
    request.map(|()| body(""))
}

pub fn post(target: &str, body: Body) -> Request<Body> {
    Request::post(target).header("host", "game.test").body(body).unwrap()
}

pub fn response(status: u16, body: Body) -> Response<Body> {
    Response::builder().status(status).body(body).unwrap()
}

#[track_caller]
pub fn read(body: &mut Incoming) -> impl Future<Output = Bytes> {
    soon(async { body.collect().await.unwrap().to_bytes() })
}

/// The next piece of a body, or `None` at its end.
#[track_caller]
pub fn read_piece(body: &mut Incoming) -> impl Future<Output = Option<hyper::Result<Bytes>>> {
    soon(async { Some(body.frame().await?.map(|frame| frame.into_data().unwrap())) })
}

/// The client's end of one connection. Dropping it hangs up.
pub struct Client {
    sender: client::conn::http1::SendRequest<Body>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::over(dial(address).await).await
    }

    pub async fn over(io: impl Io) -> Self {
        let (sender, connection) = client::conn::http1::handshake(TokioIo::new(io)).await.unwrap();
        Self { sender, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) }
    }

    /// Starts a request at once. Await the result for its response.
    pub async fn start(
        &mut self,
        request: Request<Body>,
    ) -> impl Future<Output = hyper::Result<Response<Incoming>>> + use<> {
        soon(self.sender.ready()).await.expect("the connection was closed");
        soon(self.sender.send_request(request))
    }

    pub async fn send(&mut self, request: Request<Body>) -> Response<Incoming> {
        self.start(request).await.await.unwrap()
    }
}

/// The server's end of one connection. Dropping it hangs up.
pub struct Connection {
    exchanges: mpsc::UnboundedReceiver<Exchange>,
    _connection: AbortOnDropHandle<hyper::Result<()>>,
}

/// A request that awaits its response. Dropping it unanswered ends the connection.
pub struct Exchange {
    pub request: Request<Incoming>,
    responder: oneshot::Sender<Response<Body>>,
}

impl Connection {
    pub fn serve(io: impl Io) -> Self {
        let (arrivals, exchanges) = mpsc::unbounded_channel();
        let service = service_fn(move |request| {
            let (responder, response) = oneshot::channel();
            let _ = arrivals.send(Exchange { request, responder });
            response
        });
        let connection =
            server::conn::http1::Builder::new().serve_connection(TokioIo::new(io), service);
        Self { exchanges, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) }
    }

    /// The next request, or `None` once the connection has ended.
    #[track_caller]
    pub fn next(&mut self) -> impl Future<Output = Option<Exchange>> {
        soon(self.exchanges.recv())
    }
}

impl Exchange {
    pub fn respond(self, response: Response<Body>) {
        assert!(self.responder.send(response).is_ok(), "the request was abandoned");
    }

    /// Waits until the other end gives up on this request.
    #[track_caller]
    pub fn abandoned(&mut self) -> impl Future<Output = ()> {
        soon(self.responder.closed())
    }
}
