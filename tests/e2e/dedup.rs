//! On routes that ask for it, a repeated request runs once and every copy is answered.

use crate::support::*;

every_mode!(
    retries_at_a_frozen_server_run_once,
    only_routes_that_ask_are_deduplicated,
    a_repeat_after_the_window_runs,
    a_late_reply_is_kept_for_the_retry,
    players_never_share_a_reply,
    a_players_reply_outlives_the_connection,
    by_id_needs_the_same_id_and_content,
    by_field_refuses_other_content_under_the_same_key,
    a_released_request_runs_again,
    duplicates_spend_no_tokens_and_refusals_are_not_kept,
);

const RULES: &str = r#"
    protocol = "json-rpc"
    player = { query = "token" }

    [[proxy.route]]
    match = "buy"
    dedup = { by = "content", window = "1h" }
    release = { "/error/code" = [402] }

    [[proxy.route]]
    match = "draw"
    dedup = { by = "content", window = "300ms" }

    [[proxy.route]]
    match = "craft"
    timeout = "2s"
    dedup = { by = "content", window = "1h" }

    [[proxy.route]]
    match = "trade"
    dedup = { by = "id", window = "1h" }

    [[proxy.route]]
    match = "pay"
    dedup = { by = "field", field = "/params/key", window = "1h" }

    [[proxy.route]]
    match = "spin"
    rate = "1/2s"
    dedup = { by = "content", window = "1h" }
"#;

/// Records live in the session for a stranger, and in the store for a known player.
const STRANGER_AND_PLAYER: [&str; 2] = ["/", "/?token=alice-secret"];

async fn retries_at_a_frozen_server_run_once(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    for target in STRANGER_AND_PLAYER {
        let (mut client, mut server) = rig.connect_to(target).await;
        for id in 1..=4 {
            client.send(request(id, "buy")).await;
            pause(50).await;
        }
        assert_eq!(server.recv().await, request(1, "buy"));
        server.send(reply(1, "sword")).await;
        assert_eq!(client.recv_sorted(4).await, [1, 2, 3, 4].map(|id| reply(id, "sword")));

        client.send(request("five", "buy")).await;
        assert_eq!(client.recv().await, reply("five", "sword"));
        assert_quiet(&mut client, &mut server).await;
    }
}

async fn only_routes_that_ask_are_deduplicated(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    let (sword, shield) = (json!(["sword"]), json!(["shield"]));
    let requests = [
        request(1, "move"),
        request(2, "move"),
        request_with(3, "buy", sword.clone()),
        request_with(4, "buy", shield),
        request_with(5, "draw", sword),
    ];
    for request in requests {
        client.send(&request).await;
        assert_eq!(server.recv().await, request);
    }
}

async fn a_repeat_after_the_window_runs(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    for target in STRANGER_AND_PLAYER {
        let (mut client, mut server) = rig.connect_to(target).await;
        client.send(request(1, "draw")).await;
        assert_eq!(server.recv().await, request(1, "draw"));
        // The window runs from the answer, however long that takes.
        pause(400).await;
        client.send(request(2, "draw")).await;
        assert_quiet(&mut client, &mut server).await;
        server.send(reply(1, "ace")).await;
        assert_eq!(client.recv_sorted(2).await, [reply(1, "ace"), reply(2, "ace")]);

        pause(1000).await;
        assert_runs(&mut client, &mut server, request(3, "draw"), "king").await;
    }
}

async fn a_late_reply_is_kept_for_the_retry(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    for target in STRANGER_AND_PLAYER {
        let (mut client, mut server) = rig.connect_to(target).await;
        client.send(request(1, "craft")).await;
        assert_eq!(server.recv().await, request(1, "craft"));
        assert_failure(&client.recv().await, 1, "timeout", "unknown");

        client.send(request(2, "craft")).await;
        assert_quiet(&mut client, &mut server).await;
        server.send(reply(1, "axe")).await;
        assert_eq!(client.recv().await, reply(2, "axe"));
        client.send(request(3, "craft")).await;
        assert_eq!(client.recv().await, reply(3, "axe"));
        assert_quiet(&mut client, &mut server).await;
    }
}

async fn players_never_share_a_reply(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let mut sessions = Vec::new();
    for target in ["/", "/", "/?token=", "/?token=", "/?token=alice", "/?token=bob"] {
        let (mut client, mut server) = rig.connect_to(target).await;
        let own = format!("for session {}", sessions.len());
        for method in ["buy", "trade", "pay"] {
            let request = request_with(1, method, json!({ "key": "k" }));
            assert_runs(&mut client, &mut server, request, &own).await;
        }
        sessions.push((client, server));
    }
}

async fn a_players_reply_outlives_the_connection(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect_to("/?token=alice-secret").await;
    assert_runs(&mut client, &mut server, request(7, "buy"), "sword").await;
    client.close(1000, "").await;
    server.recv_close().await;

    let (mut client, mut server) = rig.connect_to("/?token=alice-secret").await;
    client.send(request(1, "buy")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));
    assert_quiet(&mut client, &mut server).await;
    assert!(rig.sidecars().all(|sidecar| !sidecar.log().contains("alice-secret")));
}

async fn by_id_needs_the_same_id_and_content(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    assert_runs(&mut client, &mut server, request(1, "trade"), "first").await;
    client.send(request(1, "trade")).await;
    assert_eq!(client.recv().await, reply(1, "first"));

    assert_runs(&mut client, &mut server, request(2, "trade"), "other id").await;
    let other = request_with(1, "trade", json!(["gold"]));
    assert_runs(&mut client, &mut server, other, "other content").await;
}

async fn by_field_refuses_other_content_under_the_same_key(mode: Mode) {
    let pay = |id, key, gold| request_with(id, "pay", json!({ "key": key, "gold": gold }));
    let rig = Rig::start(mode, RULES).await;
    for target in STRANGER_AND_PLAYER {
        let (mut client, mut server) = rig.connect_to(target).await;
        assert_runs(&mut client, &mut server, pay(1, "k1", 5), "paid").await;
        client.send(pay(2, "k1", 5)).await;
        assert_eq!(client.recv().await, reply(2, "paid"));
        client.send(pay(3, "k1", 500)).await;
        assert_failure(&client.recv().await, 3, "conflict", "not_executed");
        assert_runs(&mut client, &mut server, pay(4, "k2", 5), "paid again").await;

        for id in [5, 6] {
            assert_runs(&mut client, &mut server, request(id, "pay"), "no key").await;
        }
    }
}

async fn a_released_request_runs_again(mode: Mode) {
    let error = |id, code| json!({ "id": id, "error": { "code": code, "message": "no" } });
    let rig = Rig::start(mode, RULES).await;
    for target in STRANGER_AND_PLAYER {
        let (mut client, mut server) = rig.connect_to(target).await;
        for (id, code) in [(1, 402), (2, 500)] {
            client.send(request(id, "buy")).await;
            assert_eq!(server.recv().await, request(id, "buy"));
            server.send(error(id, code)).await;
            assert_eq!(client.recv().await, error(id, code));
        }
        client.send(request(3, "buy")).await;
        assert_eq!(client.recv().await, error(3, 500));
        assert_quiet(&mut client, &mut server).await;
    }
}

async fn duplicates_spend_no_tokens_and_refusals_are_not_kept(mode: Mode) {
    let spin = |id, wheel| request_with(id, "spin", json!([wheel]));
    let rig = Rig::start(mode, RULES).await;
    for target in STRANGER_AND_PLAYER {
        let (mut client, mut server) = rig.connect_to(target).await;
        for request in [spin(1, "red"), spin(2, "red"), spin(3, "blue")] {
            client.send(request).await;
        }
        assert_eq!(server.recv().await, spin(1, "red"));
        server.send(reply(1, "won")).await;
        let answers = client.recv_sorted(3).await;
        assert_eq!(answers[..2], [reply(1, "won"), reply(2, "won")]);
        assert_failure(&answers[2], 3, "rate_limited", "not_executed");

        pause(2100).await;
        assert_runs(&mut client, &mut server, spin(4, "blue"), "lost").await;
    }
}
