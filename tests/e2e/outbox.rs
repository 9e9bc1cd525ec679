//! Messages on `durable` routes, through the loss of the server and of the sidecar.

use crate::{dead_letters::letters, support::*};

const ALICE: &str = "/?token=alice";
const RULES: &str = r#"
    protocol = "json-rpc"
    player = { query = "token" }
    route = [
        { match = "save", idempotent = true, durable = "1h" },
        { match = "ping", idempotent = true, durable = "300ms" },
    ]
"#;

fn save(id: u32, level: u32) -> Value {
    request_with(id, "save", json!({ "level": level }))
}

/// Waits until the store's outboxes hold this many messages.
async fn stored(rig: &Rig, count: usize) {
    let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
    let held = || {
        let file = rusqlite::Connection::open_with_flags(
            rig.sidecar.path("tideover-state/state.db"),
            flags,
        )
        .ok()?;
        // A value of medium size is stored in parts.
        let sql = "SELECT 0, id, value FROM records UNION ALL SELECT 1, id, bytes FROM parts
                   ORDER BY 1, 2";
        let mut select = file.prepare(sql).ok()?;
        let pieces = select.query_map([], |row| row.get::<_, Vec<u8>>(2)).ok()?;
        let values = pieces.collect::<Result<Vec<_>, _>>().ok()?.concat();
        Some(String::from_utf8_lossy(&values).matches("request_id").count())
    };
    eventually(async || held() == Some(count)).await;
}

#[tokio::test]
async fn unacked_messages_survive_a_crash_and_go_first_and_in_order() {
    let mut rig = Rig::start(Mode::Solo, RULES).await;
    let (mut client, mut server) = rig.connect_to(ALICE).await;
    for level in 1..=3 {
        client.send(save(level, level)).await;
        assert_eq!(server.recv().await, save(level, level));
    }
    stored(&rig, 3).await;
    server.send(reply(1, "saved")).await;
    stored(&rig, 2).await;
    rig.restart_sidecar().await;

    let (mut bob, mut bobs_server) = rig.connect_to("/?token=bob").await;
    bob.send(save(1, 9)).await;
    assert_eq!(bobs_server.recv().await, save(1, 9));
    bobs_server.send(reply(1, "saved")).await;

    // The new connection uses an id that a kept message has, and hears only its own answer.
    let (mut client, mut server) = rig.connect_to(ALICE).await;
    client.send(save(2, 4)).await;
    for level in 2..=4 {
        let request = server.recv().await;
        assert_eq!(request["params"]["level"], level);
        server.send(reply(request["id"].clone(), level)).await;
    }
    assert_eq!(client.recv().await, reply(2, 4));
    assert_quiet(&mut client, &mut server).await;
    stored(&rig, 0).await;
}

#[tokio::test]
async fn what_is_sent_while_the_server_is_down_is_kept_until_it_expires() {
    let rules = format!("reconnect = true\ntimeout = '200ms'\n{RULES}");
    let mut rig =
        Rig::with(Mode::Solo, Setup { top: "reports.payloads = true", rules: &rules, ..Setup::WS })
            .await;
    let (mut client, mut server) = rig.connect_to(ALICE).await;
    rig.server.go_down();
    server.close(1012, "restarting").await;
    while server.recv_frame().await.is_some() {}

    let (ping, note) =
        (notification("ping", json!([])), notification("save", json!({ "level": 2 })));
    client.send(save(1, 1)).await;
    client.send(&ping).await;
    client.send(&note).await;
    assert_failure(&client.recv().await, 1, "timeout", "unknown");
    pause(400).await;
    rig.server.come_up();
    let mut server = Socket::accept(rig.server.accept().await).await;
    assert_eq!(server.recv().await, save(1, 1));
    assert_eq!(server.recv().await, note);
    server.send(reply(1, "saved")).await;
    assert_quiet(&mut client, &mut server).await;
    stored(&rig, 0).await;

    let letters = letters(&rig.sidecar, 2).await;
    let payload_of = |reason| {
        letters.iter().find(|letter| letter["reason"] == reason).map(|letter| &letter["payload"])
    };
    assert_eq!(payload_of("timeout"), Some(&json!(save(1, 1).to_string())));
    assert_eq!(payload_of("expired"), Some(&json!(ping.to_string())));
}

#[tokio::test]
async fn an_expired_message_is_filed_after_a_crash_though_its_player_stays_away() {
    let mut rig = Rig::start(Mode::Solo, &RULES.replace("1h", "12s")).await;
    let (mut client, _server) = rig.connect_to(ALICE).await;
    client.send(save(1, 1)).await;
    stored(&rig, 1).await;
    rig.restart_sidecar().await;
    let [letter] = &letters(&rig.sidecar, 1).await[..] else { panic!("one letter") };
    assert_eq!([&letter["route"], &letter["id"], &letter["reason"]], ["save", "1", "expired"]);
    stored(&rig, 0).await;
}

#[tokio::test]
async fn an_envelope_server_gets_the_same_envelope_after_a_crash() {
    let rules = r#"
        protocol = "json-rpc"
        player = { query = "token" }
        server_envelopes = { first = "1h", cap = "1h" }
        route = [{ match = "buy", durable = "1h" }]
    "#;
    let mut rig = Rig::start(Mode::Solo, rules).await;
    let (mut client, mut server) = rig.connect_to(ALICE).await;
    client.send(request(1, "buy")).await;
    client.send(notification("buy", json!([]))).await;
    let envelopes = [server.recv().await, server.recv().await];
    stored(&rig, 2).await;
    rig.restart_sidecar().await;

    let (mut client, mut server) = rig.connect_to(ALICE).await;
    for envelope in &envelopes {
        assert_eq!(&server.recv().await, envelope);
        server.send(json!({ "type": "ACK", "id": envelope["id"] })).await;
    }
    server.send(reply(envelopes[0]["payload"]["id"].clone(), "old")).await;
    stored(&rig, 0).await;
    client.send(request(1, "buy")).await;
    let envelope = server.recv().await;
    server.send(reply(envelope["payload"]["id"].clone(), "new")).await;
    assert_eq!(client.recv().await, reply(1, "new"));
}

#[tokio::test]
async fn kept_messages_wait_for_an_accepted_login() {
    let rules = r#"
        protocol = "json-rpc"
        player = { field = "/params/token" }
        route = [
            { match = "login", login = true, accepted = { "/result" = true } },
            { match = "save", idempotent = true, durable = "1h" },
        ]
    "#;
    let rig = Rig::start(Mode::Quic, rules).await;
    let log_in = async |accepted: bool| {
        let (mut client, mut server) = rig.connect().await;
        client.send(request_with(1, "login", json!({ "token": "alice" }))).await;
        assert_eq!(server.recv().await["method"], "login");
        server.send(reply(1, accepted)).await;
        client.recv().await;
        (client, server)
    };
    let (mut client, mut server) = log_in(true).await;
    client.send(save(2, 1)).await;
    server.recv().await;
    drop(server);
    assert_failure(&client.recv().await, 2, "upstream_unavailable", "unknown");
    stored(&rig, 1).await;

    let (mut client, mut server) = log_in(false).await;
    assert_quiet(&mut client, &mut server).await;
    assert_eq!(log_in(true).await.1.recv().await, save(2, 1));
}

#[test]
fn a_route_that_is_not_safe_to_repeat_cannot_be_durable() {
    let file =
        format!("[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nupstream = 'ws://127.0.0.1:1'\n{RULES}");
    let unsafe_file = file.replace("idempotent = true, ", "");
    let error = tideover::config::Config::parse(&unsafe_file, "game.toml").unwrap_err().to_string();
    assert!(error.contains("needs `idempotent = true` or `server_envelopes`"), "{error}");
}
