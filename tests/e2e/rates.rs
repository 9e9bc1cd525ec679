//! Rate limits on routes.

use crate::support::*;

every_mode!(
    a_nested_field_picks_what_is_limited,
    a_route_may_delay_and_keep_order,
    a_route_may_close_the_session,
);
paired_modes!(an_honest_backlog_passes);

const RULES: &str = r#"
    protocol = "json-rpc"
    player = { query = "token" }
    route = [
        { match = "act", when = { "/params/what/type" = "chat" }, rate = "4/h" },
        { match = "step", rate = "1/100ms", over_rate = "delay" },
        { match = "login", rate = "1/h", over_rate = "close" },
        { match = "input", rate = "40/s" },
    ]"#;

async fn a_nested_field_picks_what_is_limited(mode: Mode) {
    let act = |kind, n| notification("act", json!({ "what": { "type": kind }, "n": n }));
    let rig = Rig::start(mode, RULES).await;
    for (token, chats) in [("alice", 4), ("alice", 0), ("bob", 4)] {
        let (mut client, mut server) = rig.connect_to(&format!("/?token={token}")).await;
        for n in 0..20 {
            client.send(act("chat", n)).await;
            client.send(act("move", n)).await;
        }
        for n in 0..20 {
            if n < chats {
                assert_eq!(server.recv().await, act("chat", n));
            }
            assert_eq!(server.recv().await, act("move", n));
        }
        assert_quiet(&mut client, &mut server).await;
        client.close(1000, "").await;
        server.recv_close().await;
    }
}

async fn a_route_may_delay_and_keep_order(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    let requests = (0..10).map(|id| request(id, if id % 2 == 0 { "step" } else { "look" }));
    let started = std::time::Instant::now();
    for request in requests.clone() {
        client.send(request).await;
    }
    for request in requests {
        assert_eq!(server.recv().await, request);
    }
    assert!(started.elapsed().as_millis() >= 400, "five steps need four new tokens");
}

async fn a_route_may_close_the_session(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    assert_runs(&mut client, &mut server, request(1, "login"), "welcome").await;
    client.send(request(2, "login")).await;
    assert_failure(&client.recv().await, 2, "rate_limited", "not_executed");
    for mut end in [client, server] {
        assert_eq!(end.recv_close().await, (1008, "tideover: rate_limited".into()));
    }
}

async fn an_honest_backlog_passes(mode: Mode) {
    let input = |n| notification("input", json!([n]));
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.stall();
    for n in 0..100 {
        client.send(input(n)).await;
        pause(50).await;
    }
    rig.network.resume();
    for n in 0..100 {
        assert_eq!(server.recv().await, input(n));
    }
}

#[tokio::test]
async fn a_second_spelling_of_a_key_gets_nothing_past_a_condition() {
    let rules = "protocol = 'json-rpc'
        route = [{ match = 'buy', when = { '/params/price/currency' = 'gems' }, rate = '1/h' }]";
    let rig = Rig::start(Mode::Solo, rules).await;
    let (gold, gems) = (json!({ "currency": "gold" }), json!({ "currency": "gems" }));
    for evasive in [
        json!({ "price": { "currency": "gold", "Currency": "gems" } }),
        json!({ "price": gold, "PRICE": gems }),
    ] {
        let (mut client, mut server) = rig.connect().await;
        let honest = json!({ "price": gold, "Price": gold, "id": 1, "ID": 2 });
        assert_runs(&mut client, &mut server, request_with(1, "buy", honest), "sword").await;
        client.send(request_with(2, "buy", evasive)).await;
        assert!(matches!(server.recv_message().await, Some(Message::Close(_))));
        assert_eq!(client.recv_close().await, (1002, "tideover: malformed".into()));
    }
}
