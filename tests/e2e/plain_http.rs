//! Plain HTTP with no idempotency key: passed on as it is, and never sent twice unless that is safe.

use std::io;

use crate::support::{http::*, *};

every_mode!(
    a_request_and_its_response_come_through,
    one_connection_serves_many_requests,
    bodies_are_streamed_both_ways,
    a_clients_abort_reaches_the_server,
    a_body_cut_short_is_not_dressed_up_as_whole,
    a_post_that_may_have_run_is_not_sent_again,
    a_refused_connect_is_retried,
    an_idempotent_route_is_retried,
    routes_have_timeouts_and_rates,
    routes_apply_to_upgrades,
    one_listener_takes_requests_and_upgrades,
);
paired_modes!(a_request_comes_through_a_cut, a_request_given_up_in_an_outage_is_never_sent);

const RULES: &str = "
    retry = { tries = 90, first = '200ms', cap = '200ms' }
    route = [
        { match = 'GET /map', idempotent = true },
        { match = 'POST /slow', timeout = '1s' },
        { match = 'POST /once', rate = '1/h' },
        { match = 'GET /play', rate = '1/h', timeout = '1s' },
    ]";

async fn start(mode: Mode) -> (Rig, Client) {
    let rig = Rig::with(mode, Setup { rules: RULES, ..Setup::HTTP }).await;
    let client = Client::connect(rig.address()).await;
    (rig, client)
}

/// The first request on the server's next connection.
async fn accept(rig: &Rig) -> (Connection, Exchange) {
    let mut connection = Connection::serve(rig.server.accept().await);
    let exchange = connection.next().await.unwrap();
    (connection, exchange)
}

async fn a_request_and_its_response_come_through(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let mut request = post("/a%20b//c?x=1&x=2", body(noise(300_000)));
    request.headers_mut().insert("cookie", "a=1".parse().unwrap());
    let answer = client.start(request).await;

    let (_connection, mut exchange) = accept(&rig).await;
    let request = &mut exchange.request;
    assert_eq!(
        (request.method().as_str(), request.uri()),
        ("POST", &"/a%20b//c?x=1&x=2".parse().unwrap())
    );
    for (name, value) in [
        ("host", "game.test"),
        ("cookie", "a=1"),
        ("content-length", "300000"),
        ("x-forwarded-for", "127.0.0.1"),
    ] {
        assert_eq!(request.headers()[name], value);
    }
    assert!(read(request.body_mut()).await == noise(300_000));
    let mut teapot = response(418, body(noise(2 << 20)));
    for cookie in ["a=2", "b=3"] {
        teapot.headers_mut().append("set-cookie", cookie.parse().unwrap());
    }
    exchange.respond(teapot);

    let mut answer = answer.await.unwrap();
    assert_eq!(answer.status(), 418);
    assert_eq!(answer.headers().get_all("set-cookie").iter().collect::<Vec<_>>(), ["a=2", "b=3"]);
    assert!(read(answer.body_mut()).await == noise(2 << 20));
}

async fn one_connection_serves_many_requests(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let mut server = None;
    for (method, status, text) in
        [("GET", 200, "a"), ("HEAD", 200, ""), ("PUT", 204, ""), ("GET", 404, "b")]
    {
        let mut request = get("/");
        *request.method_mut() = method.parse().unwrap();
        let answer = client.start(request).await;
        if server.is_none() {
            server = Some(Connection::serve(rig.server.accept().await));
        }
        server.as_mut().unwrap().next().await.unwrap().respond(response(status, body(text)));
        let mut answer = answer.await.unwrap();
        assert_eq!(answer.status(), status);
        assert_eq!(read(answer.body_mut()).await, text);
    }
    rig.server.assert_no_new_connection();
}

async fn bodies_are_streamed_both_ways(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let (upload, request_body) = streamed_body();
    let answer = client.start(post("/replay", request_body)).await;
    let (_connection, mut exchange) = accept(&rig).await;
    for piece in ["one", "two"] {
        upload.send(Ok(piece.into())).unwrap();
        assert_eq!(read_piece(exchange.request.body_mut()).await.unwrap().unwrap(), piece);
    }
    drop(upload);
    assert!(read_piece(exchange.request.body_mut()).await.is_none());

    let (download, response_body) = streamed_body();
    exchange.respond(response(200, response_body));
    let mut answer = answer.await.unwrap();
    for piece in ["three", "four"] {
        download.send(Ok(piece.into())).unwrap();
        assert_eq!(read_piece(answer.body_mut()).await.unwrap().unwrap(), piece);
    }
    drop(download);
    assert!(read_piece(answer.body_mut()).await.is_none());
}

async fn a_clients_abort_reaches_the_server(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(get("/poll")).await;
    let (_connection, mut exchange) = accept(&rig).await;
    drop((client, answer));
    exchange.abandoned().await;

    let mut client = Client::connect(rig.address()).await;
    let answer = client.start(get("/events")).await;
    let (_connection, exchange) = accept(&rig).await;
    let (download, events) = streamed_body();
    exchange.respond(response(200, events));
    drop((answer.await.unwrap(), client));
    soon(download.closed()).await;
}

async fn a_body_cut_short_is_not_dressed_up_as_whole(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(get("/save")).await;
    let (_connection, exchange) = accept(&rig).await;
    let (download, save) = streamed_body();
    exchange.respond(response(200, save));
    let mut answer = answer.await.unwrap();
    download.send(Err(io::Error::other("crash"))).unwrap();
    assert!(read_piece(answer.body_mut()).await.unwrap().is_err());

    let mut client = Client::connect(rig.address()).await;
    let (upload, save) = streamed_body();
    let _answer = client.start(post("/save", save)).await;
    let (_connection, mut exchange) = accept(&rig).await;
    upload.send(Err(io::Error::other("crash"))).unwrap();
    assert!(read_piece(exchange.request.body_mut()).await.unwrap().is_err());
}

async fn a_post_that_may_have_run_is_not_sent_again(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(post("/buy", body("sword"))).await;
    let (mut connection, exchange) = accept(&rig).await;
    exchange.respond(response(503, body("busy")));
    let mut answer = answer.await.unwrap();
    assert_eq!((answer.status().as_u16(), read(answer.body_mut()).await), (503, "busy".into()));

    // On a reused connection, where a client library would be tempted to try again.
    let answer = client.start(post("/buy", body("shield"))).await;
    let mut exchange = connection.next().await.unwrap();
    assert_eq!(read(exchange.request.body_mut()).await, "shield");
    drop((connection, exchange));
    let mut answer = answer.await.unwrap();
    assert_eq!(answer.status(), 502);
    assert_eq!(problem(&mut answer).await["outcome"], "unknown");
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn no_request_goes_out_on_a_connection_that_the_server_may_be_closing() {
    let (rig, mut client) = start(Mode::Solo).await;
    let mut connections = Vec::new();
    for wait in [1900, 0] {
        let answer = client.start(post("/buy", body("sword"))).await;
        let (connection, exchange) = accept(&rig).await;
        exchange.respond(response(204, body("")));
        assert_eq!(answer.await.unwrap().status(), 204);
        connections.push(connection);
        pause(wait).await;
    }
}

async fn a_refused_connect_is_retried(mode: Mode) {
    let (mut rig, mut client) = start(mode).await;
    rig.server.go_down();
    let answer = client.start(post("/buy", body("sword"))).await;
    pause(500).await;
    rig.server.come_up();
    let (_connection, mut exchange) = accept(&rig).await;
    assert_eq!(read(exchange.request.body_mut()).await, "sword");
    exchange.respond(response(201, body("")));
    assert_eq!(answer.await.unwrap().status(), 201);
}

async fn an_idempotent_route_is_retried(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(get("/map")).await;
    drop(accept(&rig).await);
    let (_connection, exchange) = accept(&rig).await;
    exchange.respond(response(200, body("map")));
    assert_eq!(read(answer.await.unwrap().body_mut()).await, "map");
}

async fn routes_have_timeouts_and_rates(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(post("/slow", body(""))).await;
    let _ignored = accept(&rig).await;
    let mut answer = answer.await.unwrap();
    assert_eq!(answer.status(), 504);
    assert_eq!(problem(&mut answer).await["outcome"], "unknown");

    let answer = client.start(post("/once", body(""))).await;
    let (_connection, exchange) = accept(&rig).await;
    exchange.respond(response(204, body("")));
    assert_eq!(answer.await.unwrap().status(), 204);
    let mut answer = client.send(post("/once", body(""))).await;
    assert_eq!(answer.status(), 429);
    assert_eq!(problem(&mut answer).await["outcome"], "not_executed");
}

async fn routes_apply_to_upgrades(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(get_upgrade("/play")).await;
    let _ignored = accept(&rig).await;
    assert_eq!(answer.await.unwrap().status(), 504);
    for request in [get_upgrade("/PLAY/"), get("/play")] {
        let mut answer = Client::connect(rig.address()).await.send(request).await;
        assert_eq!(problem(&mut answer).await["reason"], "rate_limited");
    }
    rig.connect_to("/other").await;
}

async fn problem(answer: &mut hyper::Response<hyper::body::Incoming>) -> Value {
    assert_eq!(answer.headers()["content-type"], "application/problem+json");
    serde_json::from_slice(&read(answer.body_mut()).await).unwrap()
}

async fn one_listener_takes_requests_and_upgrades(mode: Mode) {
    for setup in [Setup::WS, Setup::HTTP] {
        let rig = Rig::with(mode, setup).await;
        let (mut client, mut server) = rig.connect().await;
        assert_quiet(&mut client, &mut server).await;

        let mut client = Client::connect(rig.address()).await;
        let answer = client.start(get("/")).await;
        let (_connection, exchange) = accept(&rig).await;
        exchange.respond(response(204, body("")));
        assert_eq!(answer.await.unwrap().status(), 204);
    }
}

async fn a_request_comes_through_a_cut(mode: Mode) {
    let (rig, mut client) = start(mode).await;
    let answer = client.start(post("/buy", body("sword"))).await;
    let (_connection, exchange) = accept(&rig).await;
    rig.network.stall();
    exchange.respond(response(201, body("bought")));
    pause(200).await;
    rig.network.cut();
    rig.network.resume();
    assert_eq!(read(answer.await.unwrap().body_mut()).await, "bought");
    rig.server.assert_no_new_connection();
}

async fn a_request_given_up_in_an_outage_is_never_sent(mode: Mode) {
    let (rig, mut leaving) = start(mode).await;
    let mut waiting = Client::connect(rig.address()).await;
    let serve = async |client: &mut Client| {
        let answer = client.start(get("/first")).await;
        let (_connection, exchange) = accept(&rig).await;
        assert_eq!(exchange.request.uri(), "/first");
        let mut last = response(204, body(""));
        last.headers_mut().insert("connection", "close".parse().unwrap());
        exchange.respond(last);
        assert_eq!(answer.await.unwrap().status(), 204);
    };
    serve(&mut leaving).await;
    serve(&mut waiting).await;
    rig.network.stall();
    let mut newcomer = Client::connect(rig.address()).await;
    assert_eq!(newcomer.send(post("/slow", body(""))).await.status(), 504);

    let abandoned = leaving.start(post("/buy", body("sword"))).await;
    assert_eq!(waiting.send(post("/slow", body(""))).await.status(), 504);
    drop((leaving, abandoned));
    pause(200).await;
    rig.network.resume();
    let (mut client, mut server) = rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
    serve(&mut waiting).await;
    rig.server.assert_no_new_connection();
}

/// No wait in a test could show that a long poll is never cut, so this reads the settings, which
/// are also what an origin tells its edges.
#[test]
fn http_has_no_timeout_unless_the_file_gives_one() {
    for (setting, expected) in [("", None), ("timeout = '5s'", Some(5))] {
        let file = format!(
            "[[proxy]]\nlisten = 'ws://[::1]:0'\nupstream = 'ws://[::1]:1'\nprotocol = 'signalr'
             route = [{{ match = 'GET /events', rate = '5/s' }}]\n{setting}"
        );
        let config = tideover::config::Config::parse(&file, "game.toml").unwrap();
        for path in ["/hub", "/events"] {
            let timeout = config.proxies[0].http.timeout(&hyper::Method::GET, path);
            assert_eq!(timeout.map(|time| time.as_secs()), expected);
        }
    }
}
