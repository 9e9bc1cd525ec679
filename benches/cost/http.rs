//! The game over HTTP: each request is the body of a POST.

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::tungstenite::Message;

use crate::load::Exchange;
use crate::rig::game;

pub async fn serve(listener: TcpListener) {
    while let Ok((stream, _)) = listener.accept().await {
        tokio::spawn(Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)));
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    let reply = game::reply(read(request.into_body()).await?);
    Ok(Response::new(reply.into_data().into()))
}

async fn read(body: Incoming) -> Result<Message> {
    Ok(Message::Text(body.collect().await?.to_bytes().try_into()?))
}

pub struct Poster(SendRequest<Full<Bytes>>);

impl Poster {
    pub async fn new(stream: TcpStream) -> Result<Self> {
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }
}

impl Exchange for Poster {
    async fn exchange(&mut self, requests: Vec<Message>) -> Result<Vec<Message>> {
        let mut replies = Vec::new();
        for request in requests {
            let post = Request::post("/move").header("host", "game");
            self.0.ready().await?;
            let response = self.0.send_request(post.body(request.into_data().into())?).await?;
            replies.push(read(response.into_body()).await?);
        }
        Ok(replies)
    }
}
