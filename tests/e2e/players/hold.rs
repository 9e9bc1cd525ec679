//! Solo hold, with the test as both ends.

use super::{log_in, login, rules};
use crate::support::*;

const HOLD: &str = "player = { query = 'token' }\nsolo_hold = true";
const ROUTES: &str = r#"
    [[proxy.route]]
    match = "buy"
    dedup = { by = "content", window = "1h" }
    [[proxy.route]]
    match = "position"
    held = "latest"
    [[proxy.route]]
    match = "effect"
    held = "drop"
    [[proxy.route]]
    match = "logout"
    goodbye = true
    [[proxy.route]]
    match = "kick"
    goodbye = true
"#;

fn push(method: &str, number: u64) -> Value {
    notification(method, json!([number]))
}

/// Returns once the sidecar answers the server's pings in the client's place.
pub async fn wait_until_held(server: &mut Socket) {
    server.send_frame(Message::Ping("held?".into())).await;
    assert_eq!(server.recv_frame().await, Some(Message::Pong("held?".into())));
}

/// A connection for which the server is not dialled, past its repeated login.
pub async fn come_back(rig: &Rig, token: &str) -> (Socket, Value) {
    let url = rig.url(&format!("/?token={token}"));
    let (mut client, _) = Socket::connect(dial(rig.address()).await, url).await.unwrap();
    client.send(login(7, token)).await;
    let answer = client.recv().await;
    (client, answer)
}

#[tokio::test]
async fn a_returning_player_gets_its_session_and_its_pushes() {
    let rig = Rig::start(Mode::Solo, &rules(HOLD, ROUTES)).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    client.send(request(1, "buy")).await;
    client.send(request(2, "look")).await;
    server.recv_sorted(2).await;
    drop(client);
    wait_until_held(&mut server).await;
    server.send(reply(1, "sword")).await;
    for (method, number) in
        [("position", 1), ("chat", 2), ("effect", 3), ("position", 4), ("chat", 5)]
    {
        server.send(push(method, number)).await;
    }
    wait_until_held(&mut server).await;

    let (mut client, welcome) = come_back(&rig, "ann").await;
    assert_eq!(welcome, reply(7, json!({ "name": "Ann" })));
    for (method, number) in [("chat", 2), ("position", 4), ("chat", 5)] {
        assert_eq!(client.recv().await, push(method, number));
    }
    client.send(request(1, "buy")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));

    client.send(request(2, "rest")).await;
    let fresh_id = server.recv().await["id"].clone();
    server.send(reply(2, "for the old connection")).await;
    server.send(reply(fresh_id, "rested")).await;
    assert_eq!(client.recv().await, reply(2, "rested"));
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_silent_socket_is_taken_over() {
    let rig = Rig::start(Mode::Solo, &rules(HOLD, ROUTES)).await;
    let (_never_read, mut server, _) = log_in(&rig, "ann").await;
    let (mut client, _) = come_back(&rig, "ann").await;
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_live_session_is_not_given_to_a_second_device() {
    let rig = Rig::start(Mode::Solo, &rules(HOLD, ROUTES)).await;
    let (mut first, mut first_server, _) = log_in(&rig, "ann").await;
    let (mut second, mut second_server, _) = tokio::select! {
        logged_in = log_in(&rig, "ann") => logged_in,
        message = first.recv_message() => panic!("the first device got {message:?}"),
    };
    assert_quiet(&mut first, &mut first_server).await;
    assert_quiet(&mut second, &mut second_server).await;
}

#[tokio::test]
async fn another_player_or_another_room_gets_its_own_session() {
    let rig = Rig::start(Mode::Solo, &rules(HOLD, ROUTES)).await;
    let (client, mut held, _) = log_in(&rig, "ann").await;
    drop(client);
    wait_until_held(&mut held).await;
    held.send(push("chat", 1)).await;
    for target in ["/?token=bob", "/?token=ann&room=2", "/lobby?token=ann", "/"] {
        let (mut client, mut server) = rig.connect_to(target).await;
        assert_quiet(&mut client, &mut server).await;
    }
}

#[tokio::test]
async fn a_secret_in_the_login_finds_the_session_too() {
    let keys = "player = { field = '/params/token' }\nsolo_hold = true";
    let mut rig = Rig::start(Mode::Solo, &rules(keys, ROUTES)).await;
    let (client, mut server, _) = log_in(&rig, "ann").await;
    drop(client);
    wait_until_held(&mut server).await;
    server.send(push("chat", 1)).await;

    let (mut client, welcome) = come_back(&rig, "ann").await;
    client.send(request(6, "look")).await;
    assert_eq!(welcome, reply(7, json!({ "name": "Ann" })));
    assert_eq!(client.recv().await, push("chat", 1));
    assert_eq!(server.recv().await, request(6, "look"));
    rig.server.assert_no_new_connection();

    rig.server.go_down();
    let (mut client, refusal) = come_back(&rig, "bob").await;
    assert_failure(&refusal, 7, "upstream_unavailable", "not_executed");
    assert_eq!(client.recv_close().await, (1013, "tideover: upstream_unavailable".into()));
}

#[tokio::test]
async fn a_logout_or_a_kick_is_never_held() {
    let rig = Rig::start(Mode::Solo, &rules(HOLD, ROUTES)).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    assert_runs(&mut client, &mut server, request(1, "logout"), "bye").await;
    drop(client);
    assert_eq!(server.recv_message().await, None);

    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    server.send(push("kick", 1)).await;
    assert_eq!(client.recv().await, push("kick", 1));
    drop(client);
    assert_eq!(server.recv_message().await, None);
}

#[tokio::test]
async fn leaving_one_namespace_is_no_logout() {
    let rules = format!("protocol = 'socket.io'\nerror = '[]'\n{HOLD}");
    let rig = Rig::start(Mode::Solo, &rules).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    server.send("0{}").await;
    assert_eq!(client.recv_text().await, "0{}");
    for join in ["40", "40/chat,"] {
        client.send(join).await;
        assert_eq!(server.recv_text().await, join);
        server.send(join).await;
        assert_eq!(client.recv_text().await, join);
    }
    client.send("41/chat,").await;
    assert_eq!(server.recv_text().await, "41/chat,");
    drop(client);
    wait_until_held(&mut server).await;

    let (mut client, _) =
        Socket::connect(dial(rig.address()).await, rig.url("/?token=ann")).await.unwrap();
    for message in ["40", "40/chat,", "41"] {
        client.send(message).await;
    }
    assert_eq!([client.recv_text().await, client.recv_text().await], ["0{}", "40"]);
    assert_eq!([server.recv_text().await, server.recv_text().await], ["40/chat,", "41"]);
    drop(client);
    assert_eq!(server.recv_message().await, None);
}

#[tokio::test]
async fn a_hold_ends_with_a_reason_when_its_time_or_its_room_is_up() {
    let rig = Rig::start(Mode::Solo, &rules(&format!("{HOLD}\nhold = '200ms'"), "")).await;
    let (client, mut server, _) = log_in(&rig, "ann").await;
    drop(client);
    assert_eq!(server.recv_close().await, (1001, "tideover: hold_expired".into()));

    let rig = Rig::start(Mode::Solo, &rules(&format!("{HOLD}\nlimits.buffer = '2KiB'"), "")).await;
    let (client, mut server, _) = log_in(&rig, "ann").await;
    drop(client);
    wait_until_held(&mut server).await;
    for _ in 0..3 {
        server.send(notification("map", json!(["x".repeat(30_000)]))).await;
    }
    assert_eq!(server.recv_close().await, (1013, "tideover: overloaded".into()));
}
