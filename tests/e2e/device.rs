//! An edge on a player's device: it is dialled on loopback, and its app may be suspended.

use hyper::{Request, header::HeaderMap};

use crate::support::*;

paired_modes!(
    the_server_sees_its_real_name_and_the_game_keeps_to_its_edge,
    a_suspension_is_no_timeout_for_a_message,
    a_suspension_is_no_timeout_for_an_http_request,
    an_http_retry_during_an_outage_is_not_called_unexecuted,
);

fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

async fn the_server_sees_its_real_name_and_the_game_keeps_to_its_edge(mode: Mode) {
    let rig = Rig::with(mode, Setup { edge: "public_url = 'wss://game.test'", ..Setup::WS }).await;
    let local = format!("http://{}", rig.address());
    let request = Request::get("/")
        .header("host", rig.address().to_string())
        .header("origin", &local)
        .header("x-forwarded-proto", "gopher");
    let mut client = http::Client::connect(rig.address()).await;
    let serve = async {
        let mut server = http::Connection::serve(rig.server.accept().await);
        let exchange = server.next().await.unwrap();
        let seen = ["host", "origin", "x-forwarded-proto"]
            .map(|name| header(exchange.request.headers(), name));
        assert_eq!(seen, ["game.test", "https://game.test", "https"]);
        let mut response = http::response(302, http::body(""));
        let headers = response.headers_mut();
        headers.insert("location", "https://game.test/lobby".parse().unwrap());
        headers.insert("set-cookie", "id=1; Domain=game.test; Secure".parse().unwrap());
        exchange.respond(response);
        server
    };
    let (response, _server) =
        tokio::join!(client.send(request.body(http::body("")).unwrap()), serve);
    assert_eq!(header(response.headers(), "location"), format!("{local}/lobby"));
    assert_eq!(header(response.headers(), "set-cookie"), "id=1");

    let accept = async {
        let inspect = |request: &Request<()>, _: &mut _| {
            let seen = ["host", "x-forwarded-proto"].map(|name| header(request.headers(), name));
            assert_eq!(seen, ["game.test", "https"]);
        };
        Socket::accept_with(rig.server.accept().await, inspect).await
    };
    let (connected, _server) =
        tokio::join!(Socket::connect(dial(rig.address()).await, rig.url("/")), accept);
    connected.unwrap();
}

/// The answer comes while the edge is suspended, and can only reach it some time after it wakes.
async fn suspend_edge_during(rig: &Rig, answer: impl Future<Output = ()>) {
    let edge = rig.edge.as_ref().unwrap();
    edge.signal("STOP").await;
    rig.network.stall();
    answer.await;
    pause(6500).await;
    edge.signal("CONT").await;
    pause(200).await;
    rig.network.resume();
}

async fn a_suspension_is_no_timeout_for_a_message(mode: Mode) {
    let rig = Rig::start(mode, "protocol = 'json-rpc'\ntimeout = '5s'").await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    suspend_edge_during(&rig, server.send(reply(1, "sold"))).await;
    assert_eq!(client.recv().await, reply(1, "sold"));
}

async fn a_suspension_is_no_timeout_for_an_http_request(mode: Mode) {
    let rig = Rig::with(mode, Setup { rules: "timeout = '5s'", ..Setup::HTTP }).await;
    let mut client = http::Client::connect(rig.address()).await;
    let serve = async {
        let mut server = http::Connection::serve(rig.server.accept().await);
        let exchange = server.next().await.unwrap();
        let answer = async { exchange.respond(http::response(201, http::body("sold"))) };
        suspend_edge_during(&rig, answer).await;
        server
    };
    let (response, _server) = tokio::join!(client.send(http::post("/buy", http::body(""))), serve);
    assert_eq!(response.status(), 201);
}

async fn an_http_retry_during_an_outage_is_not_called_unexecuted(mode: Mode) {
    let rules = "timeout = '1s'\nroute = [{ match = 'POST /buy', dedup = { by = 'content' } }]";
    let rig = Rig::with(mode, Setup { rules, ..Setup::HTTP }).await;
    let outcome = async |path| {
        let mut client = http::Client::connect(rig.address()).await;
        let mut response = client.send(http::post(path, http::body("sword"))).await;
        let problem: Value =
            serde_json::from_slice(&http::read(response.body_mut()).await).unwrap();
        problem["outcome"].clone()
    };
    let outage = async {
        let mut server = http::Connection::serve(rig.server.accept().await);
        let exchange = server.next().await.unwrap();
        rig.network.stall();
        (server, exchange)
    };
    let (first, _server) = tokio::join!(outcome("/buy"), outage);
    assert_eq!(first, "unknown");
    assert_eq!(outcome("/buy").await, "unknown");
    assert_eq!(outcome("/look").await, "not_executed");
}
