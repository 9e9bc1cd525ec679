//! TLS towards the client, towards the server, and both.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{http::*, *};

every_mode!(
    websocket_has_tls_on_either_side,
    https_comes_through,
    a_tls_stream_comes_through_with_its_half_close,
    an_untrusted_server_is_not_spoken_to,
);

struct Secured {
    rig: Rig,
    front: Identity,
    back: Identity,
}

impl Secured {
    async fn start(mode: Mode, listen: &str, upstream: &str) -> Self {
        let (front, back) = tokio::join!(Identity::generate(), Identity::generate());
        let secure = |scheme| ["wss", "https", "tls"].contains(&scheme);
        let (mut edge, mut trust) = (String::new(), String::new());
        if secure(listen) {
            let (cert, key) = (front.quoted("cert.pem"), front.quoted("key.pem"));
            edge = format!("tls.cert = {cert}\ntls.key = {key}");
        }
        if secure(upstream) {
            trust = format!("tls.trust = {}", back.quoted("cert.pem"));
        }
        let rules = &format!("{edge}\n{trust}");
        let rig =
            Rig::with(mode, Setup { listen, upstream, rules, edge: &edge, ..Setup::WS }).await;
        Self { rig, front, back }
    }

    async fn dial(&self) -> Box<dyn Io> {
        Box::new(self.front.connect(dial(self.rig.address()).await).await.unwrap())
    }

    async fn accept(&self) -> Box<dyn Io> {
        Box::new(self.back.accept(self.rig.server.accept().await).await.unwrap())
    }
}

async fn websocket_has_tls_on_either_side(mode: Mode) {
    for (listen, upstream) in [("wss", "ws"), ("ws", "wss"), ("wss", "wss")] {
        let secured = Secured::start(mode, listen, upstream).await;
        let rig = &secured.rig;
        let client = async {
            let io = match listen {
                "wss" => secured.dial().await,
                _ => Box::new(dial(rig.address()).await),
            };
            Socket::connect(io, rig.url("/")).await.unwrap().0
        };
        let server = async {
            match upstream {
                "wss" => Socket::accept(secured.accept().await).await,
                _ => Socket::accept(rig.server.accept().await).await,
            }
        };
        let (mut client, mut server) = tokio::join!(client, server);
        assert_runs(&mut client, &mut server, request(1, "load"), &"x".repeat(100_000)).await;
        server.close(4400, "kicked").await;
        assert_eq!(client.recv_close().await, (4400, "kicked".into()));
    }
}

async fn https_comes_through(mode: Mode) {
    let secured = Secured::start(mode, "https", "https").await;
    let mut client = Client::over(secured.dial().await).await;
    let answer = client.start(get("/")).await;
    let mut server = Connection::serve(secured.accept().await);
    server.next().await.unwrap().respond(response(200, body("hello")));
    assert_eq!(read(answer.await.unwrap().body_mut()).await, "hello");
}

async fn a_tls_stream_comes_through_with_its_half_close(mode: Mode) {
    let secured = Secured::start(mode, "tls", "tls").await;
    let (mut from, mut to) = tokio::join!(secured.dial(), secured.accept());
    for text in ["question", "answer"] {
        from.write_all(text.as_bytes()).await.unwrap();
        from.shutdown().await.unwrap();
        let mut received = String::new();
        soon(to.read_to_string(&mut received)).await.unwrap();
        assert_eq!(received, text);
        std::mem::swap(&mut from, &mut to);
    }
}

async fn an_untrusted_server_is_not_spoken_to(mode: Mode) {
    let Secured { rig, front: impostor, back: _back } = Secured::start(mode, "ws", "wss").await;
    let server = async { while impostor.accept(rig.server.accept().await).await.is_err() {} };
    let mut client = Client::connect(rig.address()).await;
    tokio::select! {
        () = server => panic!("the sidecar finished a handshake with an impostor"),
        answer = client.send(get_upgrade("/")) => assert_eq!(answer.status(), 503),
    }
    rig.sidecar.wait_for_log("certificate").await;
}
