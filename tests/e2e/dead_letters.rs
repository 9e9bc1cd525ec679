//! What support gets to see of a request whose outcome nobody knows.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use crate::support::{http, *};

paired_modes!(
    what_a_drain_cannot_deliver_is_filed,
    what_a_shed_session_never_delivered_is_filed,
    what_goes_down_with_a_link_is_filed_at_the_origin
);

const RULES: &str = r#"
    protocol = "json-rpc"
    player = { query = "token" }
    route = [{ match = "buy", timeout = "200ms" }, { match = "chat", rate = "1/h" }]
"#;
const FILE: &str = "tideover-state/dead-letters.jsonl";

/// The lines of the file, once it has `count`.
pub async fn letters(sidecar: &Sidecar, count: usize) -> Vec<Value> {
    let read = || fs::read_to_string(sidecar.path(FILE)).unwrap_or_default();
    eventually(async || read().matches('\n').count() >= count).await;
    read().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Waits until the letters that have all these fields count this many messages.
async fn assert_counted(sidecar: &Sidecar, fields: Value, expected: u64) {
    let fits = |letter: &&Value| fields.as_object().unwrap().iter().all(|(k, v)| letter[k] == *v);
    let counted = async || -> u64 {
        let letters = letters(sidecar, 1).await;
        letters.iter().filter(fits).filter_map(|letter| letter["count"].as_u64()).sum()
    };
    eventually(async || counted().await >= expected).await;
    assert_eq!(counted().await, expected, "{fields}");
}

#[tokio::test]
async fn an_unknown_outcome_is_filed_without_secrets_and_nothing_else_is() {
    let rig = Rig::start(Mode::Solo, RULES).await;
    let (mut client, mut server) = rig.connect_to("/?token=alices-secret").await;
    client.send(request(1, "chat")).await;
    server.recv().await;
    server.send(reply(1, "said")).await;
    client.recv().await;
    client.send(request(2, "chat")).await;
    assert_failure(&client.recv().await, 2, "rate_limited", "not_executed");
    assert!(!rig.sidecar.path("tideover-state").exists());

    client.send(request_with("order\n7", "buy", json!({ "card": "4111" }))).await;
    assert_failure(&client.recv().await, "order\n7", "timeout", "unknown");
    let [letter] = &letters(&rig.sidecar, 1).await[..] else { panic!("one letter") };
    assert_eq!(
        [&letter["route"], &letter["reason"], &letter["outcome"]],
        ["buy", "timeout", "unknown"]
    );
    assert_eq!((letter["player"].as_str().unwrap().len(), &letter["tries"]), (16, &json!(1)));
    assert!(letter["id"].as_str().unwrap().contains("order"));
    assert!(letter["started"].as_str().unwrap() < letter["ended"].as_str().unwrap());
    assert!(!letter.to_string().contains("alices") && !letter.to_string().contains("card"));
    assert_eq!(rig.sidecar.path(FILE).metadata().unwrap().permissions().mode() & 0o077, 0);
}

#[tokio::test]
async fn the_webhook_is_tried_until_it_takes_the_letter() {
    let receiver = Server::start();
    let top = format!(
        "[reports]\npayloads = true\nwebhook = 'http://{}/hook?token=t0ken'",
        receiver.address()
    );
    let rig = Rig::with(Mode::Solo, Setup { top: &top, ..Setup::HTTP }).await;
    let mut client = http::Client::connect(rig.address()).await;
    let mut purchase = http::post("/buy?session=s3cret", http::body("a sword"));
    purchase.headers_mut().insert("authorization", "alice".parse().unwrap());
    purchase.headers_mut().insert("idempotency-key", "order-7".parse().unwrap());
    let response = client.start(purchase).await;
    drop(http::Connection::serve(rig.server.accept().await).next().await);
    assert_eq!(response.await.unwrap().status(), 502);

    let letter = letters(&rig.sidecar, 1).await.remove(0);
    assert_eq!(
        [&letter["route"], &letter["id"], &letter["payload"]],
        ["POST /buy", "order-7", "a sword"]
    );
    for status in [500, 204] {
        let mut connection = http::Connection::serve(receiver.accept().await);
        let mut post = connection.next().await.unwrap();
        assert_eq!(post.request.uri(), "/hook?token=t0ken");
        assert_eq!(http::read(post.request.body_mut()).await, letter.to_string());
        post.respond(http::response(status, http::body("")));
        assert!(connection.next().await.is_none());
    }
    assert!(!rig.sidecar.log().contains("t0ken"));
}

#[tokio::test]
async fn with_nowhere_to_write_the_letter_goes_to_the_log() {
    let top = "state = 'tideover.toml/state'";
    let rig = Rig::with(Mode::Solo, Setup { top, rules: RULES, ..Setup::WS }).await;
    let (mut client, _server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    assert!(rig.sidecar.wait_for_log("dead letter {").await.contains(r#""route":"buy""#));
}

#[tokio::test]
async fn a_letter_in_the_log_has_no_path_and_no_key() {
    const KEY: &str = "8e03978e-40d5-43e8-bc93-6894a57f9324";
    for top in ["state = 'memory'", ""] {
        let rig =
            Rig::with(Mode::Solo, Setup { top, rules: "timeout = '1s'", ..Setup::HTTP }).await;
        let mut request = http::post("/reset/s3cret-path;jsessionid=s3cret-id", http::body(""));
        request.headers_mut().insert("idempotency-key", KEY.parse().unwrap());
        http::Client::connect(rig.address()).await.send(request).await;
        if top.is_empty() {
            let letter = letters(&rig.sidecar, 1).await.remove(0);
            assert_eq!([&letter["route"], &letter["id"]], ["POST /reset/s3cret-path", KEY]);
        } else {
            let line = rig.sidecar.wait_for_log("dead letter {").await;
            assert!(!line.contains("s3cret") && !line.contains(KEY), "{line}");
            assert!(line.contains(&tideover::message::Digest::of([KEY]).to_string()), "{line}");
        }
    }
}

#[tokio::test]
async fn one_clients_unanswered_requests_cannot_rotate_a_purchase_away() {
    let rig = Rig::start(Mode::Solo, RULES).await;
    let (file, half) = (rig.sidecar.path(FILE), 32 << 20);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::File::create(&file).unwrap().set_len(half).unwrap();
    let (mut flood, _server) = rig.connect_to("/?token=mallory").await;
    for id in 0..1000 {
        flood.send(request(id, "buy")).await;
    }
    let count = |path| memchr::memchr_iter(b'\n', &fs::read(path).unwrap_or_default()).count();
    let overflow = file.with_added_extension("messages");
    eventually(async || count(&file) + count(&overflow) == 1000).await;
    let before = count(&file);
    assert!(before < 250);

    let (mut client, _server) = rig.connect_to("/?token=alice").await;
    client.send(request(1, "buy")).await;
    eventually(async || count(&file) == before + 1).await;
}

#[tokio::test]
async fn a_notification_that_never_reached_the_server_is_filed() {
    let mut rig = Rig::start(Mode::Solo, &format!("reconnect = true\nhold = '2s'\n{RULES}")).await;
    let (mut client, mut server) = rig.connect().await;
    rig.server.go_down();
    server.close(1012, "restarting").await;
    while server.recv_frame().await.is_some() {}
    client.send(notification("score", json!([7]))).await;
    let letter = letters(&rig.sidecar, 1).await.remove(0);
    assert_eq!([&letter["route"], &letter["outcome"]], ["score", "not_executed"]);
}

#[tokio::test]
async fn opaque_messages_that_never_reached_the_server_are_counted() {
    let mut rig =
        Rig::start(Mode::Solo, "protocol = { reconnect = true }\nreconnect = true\nhold = '2s'")
            .await;
    let (mut client, mut server) = rig.connect().await;
    rig.server.go_down();
    server.close(1012, "restarting").await;
    while server.recv_frame().await.is_some() {}
    for _ in 0..3 {
        client.send("move").await;
    }
    assert_counted(&rig.sidecar, json!({ "to": "server", "outcome": "not_executed" }), 3).await;
}

#[tokio::test]
async fn held_pushes_are_filed_when_the_hold_expires_or_overflows() {
    for (limit, reason, gifts) in
        [("hold = '3s'", "hold_expired", 2), ("limits.buffer = '2KiB'", "overloaded", 4)]
    {
        let rig = Rig::start(Mode::Solo, &format!("solo_hold = true\n{limit}\n{RULES}")).await;
        let (client, mut server) = rig.connect_to("/?token=alice").await;
        drop(client);
        // The sidecar answers this only once it stands in for the client.
        eventually(async || {
            server.send_frame(Message::Ping("there?".into())).await;
            tokio::time::timeout(Duration::from_millis(100), server.recv_frame()).await.is_ok()
        })
        .await;
        for _ in 0..gifts {
            server.send(notification("gift", json!(["x".repeat(20_000)]))).await;
        }
        let fields = json!({ "to": "client", "route": "gift", "reason": reason });
        assert_counted(&rig.sidecar, fields, gifts).await;
    }
}

async fn what_a_drain_cannot_deliver_is_filed(mode: Mode) {
    let setup = Setup { top: "drain = '1s'", rules: "protocol = 'json-rpc'", ..Setup::WS };
    let mut rig = Rig::with(mode, setup).await;
    let (mut client, mut server) = rig.connect().await;
    for id in 1..=2 {
        client.send(request(id, "buy")).await;
        server.recv().await;
    }
    rig.network.stall();
    // The link takes the first, and the second stays with the session.
    for id in 1..=2 {
        server.send(reply(id, "sword")).await;
        pause(1500).await;
    }
    rig.sidecar.signal("TERM").await;
    assert!(rig.sidecar.exit().await.success());
    for id in ["1", "2"] {
        let lost = json!({ "to": "client", "id": id, "reason": "shutting_down" });
        assert_counted(&rig.sidecar, lost, 1).await;
    }
}

async fn what_a_shed_session_never_delivered_is_filed(mode: Mode) {
    let rules = "protocol = 'json-rpc'\nhold = '1h'";
    let rig = Rig::with(mode, Setup { top: "memory = '2MiB'", rules, ..Setup::WS }).await;
    let (_client, mut server) = rig.connect().await;
    rig.network.stall();
    server.send(notification("gift", json!([]))).await;
    pause(2000).await;
    server.send(notification("map", json!(["x".repeat(1_900_000)]))).await;
    assert_eq!(server.recv_close().await, (1013, "tideover: overloaded".into()));
    // The session is freed now, and not when its hold ends.
    rig.sidecar.wait_for_log("session ended").await;
    assert_counted(&rig.sidecar, json!({ "route": "gift", "reason": "overloaded" }), 1).await;
}

async fn what_goes_down_with_a_link_is_filed_at_the_origin(mode: Mode) {
    let rules = "protocol = 'json-rpc'\nhold = '3s'";
    let rig = Rig::start(mode, rules).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(7, "buy")).await;
    server.recv().await;
    rig.network.stall();
    server.send(reply(7, "sword")).await;
    // The first leave before the outage is noticed, and the rest stay with the session.
    for _ in 0..10 {
        server.send(notification("gift", json!([]))).await;
        pause(100).await;
    }
    let lost = json!({ "to": "client", "route": "gift", "reason": "hold_expired" });
    assert_counted(&rig.sidecar, lost, 10).await;
    assert_counted(&rig.sidecar, json!({ "to": "client", "id": "7" }), 1).await;
}

#[tokio::test]
async fn a_flood_is_counted_and_cannot_rotate_a_purchase_away() {
    let rig = Rig::start(Mode::Solo, RULES).await;
    let (mut client, _server) = rig.connect_to("/?token=alice").await;
    for _ in 0..=1000 {
        client.send(notification("chat", json!([]))).await;
    }
    assert_counted(&rig.sidecar, json!({ "route": "chat", "reason": "rate_limited" }), 1000).await;
    assert!(letters(&rig.sidecar, 1).await.len() < 100);

    let (file, half) = (rig.sidecar.path(FILE), 32 << 20);
    fs::File::create(&file).unwrap().set_len(half).unwrap();
    client.send(notification("chat", json!([]))).await;
    eventually(async || file.with_added_extension("messages").exists()).await;
    assert_eq!(file.metadata().unwrap().len(), half);
    client.send(request(1, "buy")).await;
    eventually(async || file.metadata().unwrap().len() > half).await;
}

#[tokio::test]
async fn an_https_webhook_must_have_a_certificate_that_the_system_trusts() {
    let (receiver, trusted, stranger) =
        (Server::start(), Identity::generate().await, Identity::generate().await);
    let top = format!("reports.webhook = 'https://localhost:{}/hook'", receiver.address().port());
    let mut rig = Rig::with(Mode::Solo, Setup { top: &top, rules: RULES, ..Setup::WS }).await;
    fs::copy(trusted.certificate(), rig.sidecar.path("roots.pem")).unwrap();
    rig.sidecar.env.push(("SSL_CERT_FILE", "roots.pem"));
    rig.restart_sidecar().await;
    let (mut client, _server) = rig.connect().await;
    client.send(request(1, "buy")).await;

    assert!(stranger.accept(receiver.accept().await).await.is_err());
    assert!(rig.sidecar.wait_for_log("the webhook at").await.contains("certificate"));
    let secure = trusted.accept(receiver.accept().await).await.unwrap();
    let mut connection = http::Connection::serve(secure);
    let mut post = connection.next().await.unwrap();
    let letter = letters(&rig.sidecar, 1).await.remove(0);
    assert_eq!(http::read(post.request.body_mut()).await, letter.to_string());
}
