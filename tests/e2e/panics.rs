//! A panic ends one session or connection. No input causes one, so the proxy runs in this process.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tideover::{
    app::{self, Proxy},
    config::Config,
    net::Client,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};

use crate::support::*;

/// Panics in whichever task reads `boom` from it.
struct Mined(DuplexStream);

impl tideover::net::Io for Mined {}

impl AsyncRead for Mined {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let result = ready!(Pin::new(&mut self.0).poll_read(cx, buffer));
        assert!(!buffer.filled().ends_with(b"boom"), "the planned panic");
        Poll::Ready(result)
    }
}

impl AsyncWrite for Mined {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

fn connect(proxy: &Proxy) -> DuplexStream {
    let (near, far) = tokio::io::duplex(4096);
    let address = ([127, 0, 0, 1], 1).into();
    let client = Client::new(address, address, tideover::net::Via::Socket);
    tokio::spawn(proxy.gateway().clone().serve(Box::new(Mined(far)), client, None));
    near
}

async fn join(proxy: &Proxy, server: &Server) -> (Socket, Socket) {
    let accept = async { Socket::accept(server.accept().await).await };
    let (client, server) = tokio::join!(Socket::connect(connect(proxy), "ws://game/"), accept);
    (client.unwrap().0, server)
}

#[tokio::test]
async fn a_panic_ends_only_its_own_session_or_connection() {
    let game = Server::start();
    let config = format!(
        "state = 'memory'
        proxy = [{{ listen = 'ws://127.0.0.1:0', upstream = 'ws://{}', protocol = 'json-rpc' }}]",
        game.address()
    );
    let running = app::start(Config::parse(&config, "test.toml").unwrap()).await.unwrap();
    let proxy = &running.proxies()[0];
    let bystander = join(proxy, &game).await;

    let (mut client, mut server) = join(proxy, &game).await;
    client.send(json!({"jsonrpc": "2.0", "id": 1, "method": "buy"})).await;
    server.recv().await;
    client.stream.get_mut().write_all(b"boom").await.unwrap();
    assert_eq!((client.recv_message().await, server.recv_message().await), (None, None));
    eventually(async || proxy.sessions().count() == 1).await;

    let mut plain = connect(proxy);
    plain.write_all(b"boom").await.unwrap();
    assert_eq!(soon(plain.read(&mut [0])).await.unwrap(), 0);

    for (mut client, mut server) in [bystander, join(proxy, &game).await] {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": "buy"});
        assert_runs(&mut client, &mut server, request, "bought").await;
    }
}
