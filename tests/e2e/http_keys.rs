//! HTTP requests that must run once: `Idempotency-Key`, and `dedup` on HTTP routes.

use bytes::Bytes;
use hyper::{Request, Response, body::Incoming};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    dead_letters::letters,
    support::{http::*, *},
};

every_mode!(
    a_repeat_gets_the_stored_reply,
    a_request_outlives_its_client,
    a_connection_that_the_server_has_authenticated_is_not_shared,
    equal_purchases_that_were_answered_all_run,
    a_retry_by_content_gets_the_reply_that_was_lost,
    a_client_that_pools_its_connections_can_buy_again,
);

paired_modes!(
    an_open_connection_learns_of_a_reloaded_dedup_route,
    a_reply_that_a_drain_cannot_deliver_is_filed,
    a_reply_that_goes_down_with_its_link_is_filed,
    a_drain_waits_for_a_reply_to_cross_the_link,
);

const PLAYER: &str = "player = { header = 'Authorization' }";
const BY_CONTENT: &str = "route = [{ match = 'POST /buy', dedup = { by = 'content' } }]";

const UUID: &str = "8e03978e-40d5-43e8-bc93-6894a57f9324";

/// A sidecar before a server whose every answer is scripted.
struct Shop {
    rig: Rig,
    connections: Vec<Connection>,
}

impl Shop {
    async fn start(rules: &str) -> Self {
        Self::in_mode(Mode::Solo, rules).await
    }

    async fn in_mode(mode: Mode, rules: &str) -> Self {
        Self { rig: Rig::with(mode, Setup { rules, ..Setup::HTTP }).await, connections: Vec::new() }
    }

    /// Sends a request on a connection of its own.
    async fn ask(&self, request: Request<Body>) -> impl Future<Output = Response<Bytes>> + use<> {
        let mut client = Client::connect(self.rig.address()).await;
        let answer = client.start(request).await;
        async move {
            let answer = whole(answer.await.unwrap()).await;
            drop(client);
            answer
        }
    }

    async fn arrival(&mut self) -> Exchange {
        let mut connection = Connection::serve(self.rig.server.accept().await);
        let exchange = connection.next().await.unwrap();
        self.connections.push(connection);
        exchange
    }

    /// The request must reach the server, whose reply must reach the client.
    async fn assert_runs(&mut self, request: Request<Body>, status: u16, text: &'static str) {
        let answer = self.ask(request).await;
        self.arrival().await.respond(closing(status, body(text)));
        let answer = answer.await;
        assert_eq!((answer.status().as_u16(), &answer.body()[..]), (status, text.as_bytes()));
        assert!(!answer.headers().contains_key("idempotent-replayed"));
    }

    /// The log must say why some traffic was not protected.
    async fn assert_counted(&self, reason: &str) {
        self.rig.sidecar.wait_for_log(reason).await;
    }

    /// The sidecar must answer by itself.
    async fn answered(&self, request: Request<Body>) -> Response<Bytes> {
        let answer = self.ask(request).await.await;
        self.rig.server.assert_no_new_connection();
        answer
    }
}

/// A response after which the next request needs a new connection.
fn closing(status: u16, body: Body) -> Response<Body> {
    let mut response = response(status, body);
    response.headers_mut().insert("connection", "close".parse().unwrap());
    response
}

async fn whole(mut response: Response<Incoming>) -> Response<Bytes> {
    let bytes = read(response.body_mut()).await;
    response.map(|_| bytes)
}

fn buy_at(target: &str, item: &str, headers: &[(&'static str, &str)]) -> Request<Body> {
    let mut request = post(target, body(item.to_owned()));
    for (name, value) in headers {
        request.headers_mut().append(*name, value.parse().unwrap());
    }
    request
}

fn buy(key: &str, item: &str) -> Request<Body> {
    buy_at("/buy", item, &[("authorization", "Bearer ann"), ("idempotency-key", key)])
}

#[track_caller]
fn assert_replayed(answer: &Response<Bytes>, status: u16, text: &str) {
    assert_eq!((answer.status().as_u16(), &answer.body()[..]), (status, text.as_bytes()));
    assert_eq!(answer.headers()["idempotent-replayed"], "true");
}

#[track_caller]
fn assert_problem(answer: &Response<Bytes>, status: u16, reason: &str, outcome: &str) {
    assert_eq!(answer.headers()["content-type"], "application/problem+json");
    let problem: Value = serde_json::from_slice(answer.body()).unwrap();
    let told = (answer.status().as_u16(), &problem["reason"], &problem["outcome"]);
    assert_eq!(told, (status, &json!(reason), &json!(outcome)));
}

async fn a_repeat_gets_the_stored_reply(mode: Mode) {
    let mut shop = Shop::in_mode(mode, PLAYER).await;
    let first = shop.ask(buy("k1", "sword")).await;
    let mut exchange = shop.arrival().await;
    assert_eq!(exchange.request.headers()["idempotency-key"], "k1");
    assert_eq!(read(exchange.request.body_mut()).await, "sword");
    let (pieces, chunked) = streamed_body();
    let mut created = closing(201, chunked);
    created.headers_mut().insert("location", "/orders/7".parse().unwrap());
    exchange.respond(created);
    for piece in ["order\n\n", "7"] {
        pieces.send(Ok(piece.into())).unwrap();
    }
    drop(pieces);
    assert_eq!(first.await.body(), "order\n\n7");

    let repeat = shop.answered(buy("\"k1\"", "sword")).await;
    assert_replayed(&repeat, 201, "order\n\n7");
    assert_eq!(repeat.headers()["location"], "/orders/7");
    assert_problem(&shop.answered(buy("k1", "shield")).await, 422, "conflict", "not_executed");
    shop.assert_runs(buy("k2", "sword"), 201, "order 8").await;
}

async fn a_request_outlives_its_client(mode: Mode) {
    let mut shop = Shop::in_mode(mode, "").await;
    let abandoned = shop.ask(buy("k", "sword")).await;
    let exchange = shop.arrival().await;
    drop(abandoned);
    let repeat = shop.ask(buy("k", "sword")).await;
    pause(300).await;
    exchange.respond(closing(201, body("bought")));
    assert_replayed(&repeat.await, 201, "bought");
    shop.rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_client_may_hang_up_right_after_its_last_byte() {
    let mut shop = Shop::start("").await;
    let request = "POST /buy HTTP/1.1\r\nHost: game.test\r\nAuthorization: Bearer ann\r\n\
                   Idempotency-Key: k\r\nContent-Length: 5\r\n\r\nsword";
    dial(shop.rig.address()).await.write_all(request.as_bytes()).await.unwrap();
    shop.arrival().await.respond(closing(201, body("bought")));
    assert_replayed(&shop.answered(buy("k", "sword")).await, 201, "bought");
}

#[tokio::test]
async fn a_late_reply_is_kept_for_the_repeat() {
    let mut shop = Shop::start("timeout = '1s'").await;
    let first = shop.ask(buy("k", "sword")).await;
    let exchange = shop.arrival().await;
    assert_problem(&first.await, 504, "timeout", "unknown");
    let impatient = shop.answered(buy("k", "sword")).await;
    assert_problem(&impatient, 409, "in_progress", "unknown");
    assert_eq!(impatient.headers()["retry-after"], "1");

    exchange.respond(closing(201, body("bought")));
    eventually(async || shop.answered(buy("k", "sword")).await.status() == 201).await;
}

#[tokio::test]
async fn a_key_belongs_to_one_credential_method_and_path() {
    let mut shop = Shop::start("player = { cookie = 'sid' }").await;
    let key = ("idempotency-key", "1");
    let requests = || {
        let mut put = buy("1", "sword");
        *put.method_mut() = hyper::Method::PUT;
        [
            buy("1", "sword"),
            put,
            buy_at("/sell", "sword", &[key, ("authorization", "Bearer ann")]),
            buy_at("/buy", "sword", &[key, ("authorization", "Bearer bob")]),
            buy_at("/buy", "sword", &[key, ("cookie", "other=cat")]),
            buy_at("/buy", "sword", &[key, ("cookie", "sid=dan; seen=1")]),
            buy_at("/buy", "sword", &[("idempotency-key", UUID)]),
        ]
        .into_iter()
        .zip(["a", "b", "c", "d", "e", "dan's", "g"])
    };
    for (request, text) in requests() {
        shop.assert_runs(request, 200, text).await;
    }
    for (request, text) in requests() {
        assert_replayed(&shop.answered(request).await, 200, text);
    }
    let same_player = buy_at("/buy", "sword", &[key, ("cookie", "seen=2; sid=dan")]);
    assert_replayed(&shop.answered(same_player).await, 200, "dan's");
    for stranger in ["one's", "another's"] {
        shop.assert_runs(buy_at("/buy", "sword", &[key]), 200, stranger).await;
    }
}

#[tokio::test]
async fn players_who_share_a_key_and_a_body_each_keep_their_own_reply() {
    let mut shop = Shop::start("").await;
    for (path, key, shared, name) in [
        ("/a", UUID, ("accept", "*/*"), "x-auth-token"),
        ("/b", "1", ("authorization", "Bearer app"), "x-role-id"),
        ("/c", "1", ("authorization", "Basic YTpi"), "cookie"),
        ("/d", UUID, ("cookie", "SERVERID=a"), "x-forwarded-user"),
    ] {
        let buy = |who| buy_at(path, "sword", &[("idempotency-key", key), shared, (name, who)]);
        for who in ["lang=ann", "lang=bob"] {
            shop.assert_runs(buy(who), 200, who).await;
        }
        for who in ["lang=ann", "lang=bob"] {
            assert_replayed(&shop.answered(buy(who)).await, 200, who);
        }
    }
}

#[tokio::test]
async fn with_no_player_a_repeat_is_equal_in_all_but_what_changes_with_each_try() {
    let mut shop = Shop::start("").await;
    let buy = |target, item, cookie, trace| {
        let headers = [("idempotency-key", "1"), ("cookie", cookie), ("traceparent", trace)];
        buy_at(target, item, &headers)
    };
    shop.assert_runs(buy("/buy?a=1&b=2", r#"{"x":1,"y":2}"#, "s=1; t=2", "a"), 200, "one").await;
    let rebuilt = buy("/buy?b=2&a=1", r#"{"y": 2, "x": 1}"#, "t=2;s=1", "b");
    assert_replayed(&shop.answered(rebuilt).await, 200, "one");
    for other in [
        buy("/buy?a=1&b=2", r#"{"x":1,"y":2}"#, "s=1; t=3", "a"),
        buy("/buy?a=1&b=2", "shield", "s=1; t=2", "a"),
        buy("/buy/?a=1&b=2", r#"{"x":1,"y":2}"#, "s=1; t=2", "a"),
    ] {
        shop.assert_runs(other, 200, "another").await;
    }
    shop.assert_counted("repeat_differs").await;
}

#[tokio::test]
async fn what_cannot_be_protected_runs_as_with_no_sidecar_and_is_counted() {
    let mut shop = Shop::start(
        "limits.message = '64KiB'
        route = [{ match = 'POST /pay', dedup = { by = 'field', field = '/order' } }]",
    )
    .await;
    let requests = || {
        let mut poll = buy(UUID, "");
        *poll.method_mut() = hyper::Method::GET;
        let hash = ("idempotency-key", "a516b1e2dfca57c6e70f0868bd11ce04");
        [
            (buy_at("/buy", "sword", &[hash, ("x-auth-token", "ann")]), "no_owner"),
            (buy_at("/pay", "{}", &[("authorization", "ann")]), "key_missing"),
            (buy(&"k".repeat(256), "sword"), "key_malformed"),
            (buy(UUID, &"x".repeat(70_000)), "body_too_large"),
            (poll, "key_on_safe_method"),
        ]
    };
    for (request, reason) in requests().into_iter().chain(requests()) {
        let answer = shop.ask(request).await;
        let mut exchange = shop.arrival().await;
        read(exchange.request.body_mut()).await;
        exchange.respond(closing(200, body("ran")));
        assert_eq!(answer.await.body(), "ran");
        shop.assert_counted(reason).await;
    }
}

#[tokio::test]
async fn a_players_key_with_another_query_or_spelling_neither_runs_nor_replays() {
    let mut shop = Shop::start(PLAYER).await;
    let buy = |target| buy_at(target, "sword", &[("idempotency-key", "1"), ("authorization", "a")]);
    shop.assert_runs(buy("/buy?count=1"), 200, "one").await;
    for target in ["/buy?count=2", "/buy", "/buy/?count=1", "/%42uy?count=1"] {
        assert_problem(&shop.answered(buy(target)).await, 422, "conflict", "not_executed");
    }
}

#[tokio::test]
async fn a_players_secret_is_no_part_of_the_content() {
    let mut shop =
        Shop::start("player = [{ header = 'Authorization' }, { query = 'token' }]").await;
    let key = ("idempotency-key", "1");
    shop.assert_runs(buy_at("/buy", "sword", &[key, ("authorization", "ann")]), 200, "one").await;
    assert_replayed(&shop.answered(buy_at("/buy?token=ann", "sword", &[key])).await, 200, "one");
}

#[tokio::test]
async fn equal_names_from_two_token_issuers_are_two_players() {
    let secrets = ["a".repeat(32), "b".repeat(32)];
    let rules = format!(
        "player = [{{ header = 'X-Steam', jwt.secret = '{}' }}, \
         {{ header = 'X-Guest', jwt.secret = '{}', jwt.name = 'guest' }}]",
        secrets[0], secrets[1]
    );
    let mut shop = Shop::start(&rules).await;
    for (header, secret) in ["x-steam", "x-guest"].into_iter().zip(secrets) {
        let key = jsonwebtoken::EncodingKey::from_secret(secret.as_bytes()).unwrap();
        let token =
            jsonwebtoken::encode(&Default::default(), &json!({ "sub": "7" }), &key).unwrap();
        let buy = || buy_at("/buy", "sword", &[("idempotency-key", "1"), (header, &token)]);
        shop.assert_runs(buy(), 200, header).await;
        assert_replayed(&shop.answered(buy()).await, 200, header);
    }
}

async fn a_connection_that_the_server_has_authenticated_is_not_shared(mode: Mode) {
    let mut shop = Shop::in_mode(mode, "").await;
    let mut ann = Client::connect(shop.rig.address()).await;
    let answer = ann.start(buy_at("/login", "", &[("authorization", "NTLM ann")])).await;
    shop.arrival().await.respond(response(200, body("welcome")));
    whole(answer.await.unwrap()).await;
    shop.assert_runs(buy_at("/me", "", &[]), 401, "stranger").await;

    let answer = ann.start(buy_at("/me", "", &[])).await;
    shop.connections[0].next().await.unwrap().respond(response(200, body("ann")));
    assert_eq!(whole(answer.await.unwrap()).await.body(), "ann");
}

/// A purchase with no key, in bytes, for a test that ends its connections in its own way.
fn potion(item: &str, connection: &str) -> String {
    format!(
        "POST /buy?{item} HTTP/1.1\r\nHost: game.test\r\nAuthorization: Bearer ann\r\n\
         Connection: {connection}\r\n\r\n"
    )
}

/// Reads a response up to the `!` that ends its body.
async fn read_response(stream: &mut tokio::net::TcpStream) -> String {
    let mut text = String::new();
    while !text.ends_with('!') {
        text.push(soon(stream.read_u8()).await.unwrap().into());
    }
    text
}

async fn equal_purchases_that_were_answered_all_run(mode: Mode) {
    let mut shop = Shop::in_mode(mode, BY_CONTENT).await;
    for (connection, reconnects) in [("keep-alive", false), ("keep-alive", true), ("close", true)] {
        let mut kept = None;
        // The last pause is so long that only the connection can show that the reply was seen.
        for wait in [700, 2200, 0] {
            let mut stream = match kept.take() {
                Some(stream) => stream,
                None => dial(shop.rig.address()).await,
            };
            let request = potion(&format!("{connection}-{reconnects}"), connection);
            stream.write_all(request.as_bytes()).await.unwrap();
            shop.arrival().await.respond(closing(200, body("potion!")));
            let response = read_response(&mut stream).await.to_lowercase();
            assert!(response.contains("\r\nconnection: close\r\n"), "{response}");
            kept = (!reconnects).then_some(stream);
            pause(wait).await;
        }
    }
}

async fn a_client_that_pools_its_connections_can_buy_again(mode: Mode) {
    let mut shop = Shop::in_mode(mode, BY_CONTENT).await;
    let mut pool = Vec::new();
    for wait in [2500, 0] {
        let mut client = Client::connect(shop.rig.address()).await;
        let answer = client.start(buy_at("/buy", "potion", &[("authorization", "ann")])).await;
        shop.arrival().await.respond(closing(200, body("potion")));
        assert_eq!(whole(answer.await.unwrap()).await.body(), "potion");
        pool.push(client);
        pause(wait).await;
    }
}

#[tokio::test]
async fn a_reset_from_a_proxy_is_no_lost_reply() {
    let mut shop = Shop::in_mode(Mode::Solo, BY_CONTENT).await;
    let request = potion("ann", "keep-alive\r\nx-forwarded-for: 192.0.2.7");
    for _ in 0..2 {
        let mut proxy = dial(shop.rig.address()).await;
        proxy.write_all(request.as_bytes()).await.unwrap();
        shop.arrival().await.respond(closing(200, body("potion")));
        // Closing a socket that has unread input resets it.
        soon(proxy.peek(&mut [0])).await.unwrap();
        drop(proxy);
        pause(2500).await;
    }
}

async fn a_retry_by_content_gets_the_reply_that_was_lost(mode: Mode) {
    let mut shop = Shop::in_mode(mode, BY_CONTENT).await;
    for fate in ["hangs-up", "resets", "stays-silent"] {
        let request = potion(fate, "keep-alive");
        let mut first = dial(shop.rig.address()).await;
        first.write_all(request.as_bytes()).await.unwrap();
        let (exchange, mut first) = (shop.arrival().await, Some(first));
        if first.take_if(|_| fate == "hangs-up").is_some() {
            pause(200).await;
        }
        exchange.respond(closing(200, body("first!")));
        if let Some(stream) = first.take_if(|_| fate == "resets") {
            // Closing a socket that has unread input resets it.
            soon(stream.peek(&mut [0])).await.unwrap();
        }
        pause(if first.is_some() { 2500 } else { 700 }).await;

        let mut retry = dial(shop.rig.address()).await;
        retry.write_all(request.as_bytes()).await.unwrap();
        assert!(read_response(&mut retry).await.ends_with("first!"), "{fate}");
        pause(700).await;
        retry.write_all(request.as_bytes()).await.unwrap();
        shop.arrival().await.respond(closing(200, body("second!")));
        assert!(read_response(&mut retry).await.ends_with("second!"), "{fate}");
    }
}

#[tokio::test]
async fn a_route_may_require_or_ignore_the_key() {
    let mut shop = Shop::start(
        "limits.message = '64KiB'
        route = [
            { match = 'POST /buy', idempotency_key = 'required' },
            { match = 'POST /own', idempotency_key = 'ignored' },
        ]",
    )
    .await;
    for headers in [&[("authorization", "ann")], &[("idempotency-key", "guessable")]] {
        let answer = shop.answered(buy_at("/BUY/", "sword", headers)).await;
        assert_problem(&answer, 400, "key_required", "not_executed");
    }
    for key in ["\"\"", &"k".repeat(256)] {
        assert_problem(&shop.answered(buy(key, "sword")).await, 400, "malformed", "not_executed");
    }
    let answer = shop.answered(buy("long", &"x".repeat(70_000))).await;
    assert_problem(&answer, 413, "message_too_large", "not_executed");
    for text in ["first", "second"] {
        shop.assert_runs(buy_at("/own", "sword", &[("idempotency-key", UUID)]), 200, text).await;
    }
}

#[tokio::test]
async fn what_did_not_happen_may_run_again() {
    let mut shop = Shop::start(
        "retry.tries = 1
        route = [{ match = 'POST /buy', release = { status = 200, '/code' = [7, 8] } }]",
    )
    .await;
    shop.rig.server.go_down();
    let answer = shop.ask(buy("k", "sword")).await.await;
    assert_problem(&answer, 503, "upstream_unavailable", "not_executed");
    shop.rig.server.come_up();
    for status in [307, 308, 401, 403, 408, 409, 421, 425, 429, 503] {
        shop.assert_runs(buy("k", "sword"), status, "no").await;
    }
    shop.assert_runs(buy("k", "sword"), 200, r#"{"code":8}"#).await;
    let answer = shop.ask(buy("k", "sword")).await;
    // `{"code":7}` in gzip.
    let hex = b"1f8b0800000000000203ab564ace4f4955b232af05005f387d3d0a000000";
    let gzipped = data_encoding::HEXLOWER.decode(hex).unwrap();
    let mut failure = closing(200, body(gzipped));
    failure.headers_mut().insert("content-encoding", "gzip".parse().unwrap());
    shop.arrival().await.respond(failure);
    answer.await;
    shop.assert_runs(buy("k", "sword"), 500, r#"{"code":8}"#).await;
    assert_replayed(&shop.answered(buy("k", "sword")).await, 500, r#"{"code":8}"#);
}

#[tokio::test]
async fn what_may_have_happened_never_runs_again() {
    let mut shop = Shop::start("limits = { cache = '64KiB' }").await;
    let first = shop.ask(buy("lost", "sword")).await;
    drop(shop.arrival().await);
    for answer in [first.await, shop.answered(buy("lost", "sword")).await] {
        assert_problem(&answer, 502, "upstream_unavailable", "unknown");
    }

    let first = shop.ask(buy("large", "atlas")).await;
    shop.arrival().await.respond(closing(200, body(noise(1 << 20))));
    assert!(*first.await.body() == noise(1 << 20));
    assert_problem(&shop.answered(buy("large", "atlas")).await, 409, "already_executed", "unknown");
}

#[tokio::test]
async fn a_replay_is_free_and_a_refusal_is_not_kept() {
    let mut shop =
        Shop::start(&format!("{PLAYER}\nroute = [{{ match = 'POST /buy', rate = '1/h' }}]")).await;
    shop.assert_runs(buy("k1", "sword"), 201, "bought").await;
    assert_replayed(&shop.answered(buy("k1", "sword")).await, 201, "bought");
    for item in ["shield", "another body under the same key"] {
        let refused = shop.answered(buy("k2", item)).await;
        assert_problem(&refused, 429, "rate_limited", "not_executed");
        assert!(refused.headers().contains_key("retry-after"));
    }
    shop.assert_runs(buy_at("/buy", "sword", &[("authorization", "bob")]), 201, "his own").await;
}

#[tokio::test]
async fn a_new_secret_for_each_try_earns_no_new_tokens() {
    for player in ["", PLAYER] {
        let rules = format!("{player}\nroute = [{{ match = 'POST /login', rate = '2/h' }}]");
        let mut shop = Shop::start(&rules).await;
        let login = |secret| buy_at("/login", "", &[("authorization", secret), ("cookie", secret)]);
        for secret in ["a=1", "a=2"] {
            shop.assert_runs(login(secret), 401, "no").await;
        }
        assert_problem(&shop.answered(login("a=3")).await, 429, "rate_limited", "not_executed");
    }
}

#[tokio::test]
async fn a_retry_that_cannot_be_checked_never_hears_not_executed() {
    let mut shop = Shop::start("route = [{ match = 'POST /buy', rate = '1/h' }]").await;
    let buy = || buy_at("/buy", "sword", &[("idempotency-key", "1"), ("x-auth-token", "ann")]);
    shop.assert_runs(buy(), 201, "bought").await;
    assert_problem(&shop.answered(buy()).await, 429, "rate_limited", "unknown");
}

#[tokio::test]
async fn routes_find_duplicates_by_content_or_field() {
    let mut shop = Shop::start(
        "player = { header = 'Authorization' }
        route = [
            { match = 'POST /buy', dedup = { by = 'content', window = '1h', ignore = '_' } },
            { match = 'POST /pay', dedup = { by = 'field', field = '/order', window = '1h' } },
        ]",
    )
    .await;
    let ann = [("authorization", "Bearer ann")];
    shop.assert_runs(buy_at("/buy", "sword", &ann), 200, "one").await;
    assert_replayed(&shop.answered(buy_at("/buy", "sword", &ann)).await, 200, "one");
    assert_replayed(&shop.answered(buy("a new key", "sword")).await, 200, "one");
    assert_replayed(&shop.answered(buy_at("/buy?_=17", "sword", &ann)).await, 200, "one");
    shop.assert_runs(buy_at("/buy?count=2", "sword", &ann), 200, "two").await;
    for stranger in ["one's", "another's"] {
        shop.assert_runs(buy_at("/buy", "sword", &[]), 200, stranger).await;
    }

    let pay =
        |order, gems| buy_at("/pay", &json!({"order": order, "gems": gems}).to_string(), &ann);
    shop.assert_runs(pay(1, 10), 200, "paid").await;
    assert_replayed(&shop.answered(pay(1, 10)).await, 200, "paid");
    assert_problem(&shop.answered(pay(1, 99)).await, 422, "conflict", "not_executed");
    shop.assert_runs(pay(2, 10), 200, "paid again").await;
}

#[tokio::test]
async fn a_key_is_forgotten_after_its_window() {
    let rules = "route = [{ match = '* /*', dedup = { by = 'id', window = '200ms' } }]";
    let mut shop = Shop::start(rules).await;
    shop.assert_runs(buy("k", "sword"), 200, "one").await;
    let address = shop.rig.address();
    let runs_again = eventually(async || {
        let answer = Client::connect(address).await.send(buy("k", "sword")).await;
        !answer.headers().contains_key("idempotent-replayed")
    });
    tokio::join!(runs_again, async { shop.arrival().await.respond(closing(200, body("two"))) });
}

#[tokio::test]
async fn observing_changes_nothing() {
    let rules = "mode = 'observe'
        player = { header = 'Authorization' }
        route = [{ match = 'POST /buy', rate = '1/h', idempotency_key = 'required' }]";
    let mut shop = Shop::start(rules).await;
    shop.assert_runs(buy("k1", "sword"), 200, "ran").await;
    for (request, outcome) in [
        (buy("k1", "sword"), "replayed"),
        (buy("k1", "shield"), "conflict"),
        (buy("k2", "sword"), "rate_limited"),
        (buy_at("/buy", "sword", &[]), "key_required"),
    ] {
        shop.assert_runs(request, 200, "ran").await;
        shop.rig.sidecar.wait_for_log(&format!("observed: {outcome}")).await;
    }
}

async fn an_open_connection_learns_of_a_reloaded_dedup_route(mode: Mode) {
    let (rules, edge) = (&BY_CONTENT.replace("/buy", "/other"), "limits.connect = '1s'");
    let rig = Rig::with(mode, Setup { rules, edge, ..Setup::HTTP }).await;
    let mut shop = Shop { rig, connections: Vec::new() };
    let mut client = Client::connect(shop.rig.address()).await;
    let buy = || buy_at("/buy", "sword", &[("authorization", "ann")]);
    for is_reloaded in [false, true] {
        if is_reloaded {
            let path = shop.rig.sidecar.path("tideover.toml");
            let text = std::fs::read_to_string(&path).unwrap();
            std::fs::write(path, text.replace("/other", "/buy")).unwrap();
            shop.rig.sidecar.signal("HUP").await;
            shop.rig.sidecar.wait_for_log("reloaded").await;
        }
        let answer = client.start(buy()).await;
        shop.arrival().await.respond(closing(200, body("bought")));
        whole(answer.await.unwrap()).await;
    }
    shop.rig.sidecar.kill().await;
    assert_problem(&shop.answered(buy()).await, 503, "upstream_unavailable", "unknown");
}

/// A shop whose server has answered the second of two purchases while the link is stalled.
async fn shop_with_a_stuck_reply(
    mode: Mode,
    top: &str,
    rules: &str,
) -> (Shop, Client, impl Future<Output = Response<Bytes>> + use<>) {
    let rig = Rig::with(mode, Setup { top, rules, ..Setup::HTTP }).await;
    let mut shop = Shop { rig, connections: Vec::new() };
    let mut idle = Client::connect(shop.rig.address()).await;
    let delivered = idle.start(buy("delivered", "sword")).await;
    shop.arrival().await.respond(closing(200, body("first")));
    whole(delivered.await.unwrap()).await;
    let answer = shop.ask(buy("stuck", "shield")).await;
    let exchange = shop.arrival().await;
    // Whether the edge has confirmed the first reply shows in nothing, so it gets time to.
    pause(1000).await;
    shop.rig.network.stall();
    exchange.respond(closing(200, body("second")));
    (shop, idle, answer)
}

async fn assert_only_the_stuck_reply_is_filed(shop: &Shop, reason: &str) {
    let [letter] = &letters(&shop.rig.sidecar, 1).await[..] else { panic!("one letter") };
    let told = ["route", "id", "reason", "outcome"].map(|field| &letter[field]);
    assert_eq!(told, ["POST /buy", "stuck", reason, "unknown"]);
}

async fn a_reply_that_a_drain_cannot_deliver_is_filed(mode: Mode) {
    let (mut shop, _idle, _answer) = shop_with_a_stuck_reply(mode, "drain = '2s'", "").await;
    shop.rig.sidecar.signal("TERM").await;
    assert!(shop.rig.sidecar.exit().await.success());
    assert_only_the_stuck_reply_is_filed(&shop, "shutting_down").await;
}

async fn a_reply_that_goes_down_with_its_link_is_filed(mode: Mode) {
    let (shop, _idle, _answer) = shop_with_a_stuck_reply(mode, "", "hold = '3s'").await;
    assert_only_the_stuck_reply_is_filed(&shop, "hold_expired").await;
}

async fn a_drain_waits_for_a_reply_to_cross_the_link(mode: Mode) {
    let (mut shop, _idle, answer) = shop_with_a_stuck_reply(mode, "drain = '1h'", "").await;
    shop.rig.sidecar.signal("TERM").await;
    pause(2500).await;
    shop.rig.network.resume();
    assert_eq!(answer.await.body(), "second");
    assert!(shop.rig.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_drain_still_replays_and_refuses_only_new_requests() {
    let rig = Rig::with(Mode::Solo, Setup { top: "drain = '1h'", ..Setup::HTTP }).await;
    let mut shop = Shop { rig, connections: Vec::new() };
    shop.assert_runs(buy("k1", "sword"), 201, "bought").await;
    let _slow = (shop.ask(get("/")).await, shop.arrival().await);
    shop.rig.sidecar.signal("TERM").await;
    shop.rig.sidecar.wait_for_log("draining").await;
    assert_replayed(&shop.answered(buy("k1", "sword")).await, 201, "bought");
    for request in [buy("k2", "sword"), get("/")] {
        let refused = shop.answered(request).await;
        assert_problem(&refused, 503, "shutting_down", "not_executed");
        assert_eq!(refused.headers()["connection"], "close");
    }
}
