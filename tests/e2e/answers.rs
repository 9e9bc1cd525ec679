//! Every request gets exactly one answer.

use crate::support::*;

every_mode!(
    ids_of_any_type_come_back_as_they_were,
    a_late_reply_delays_nothing_and_is_not_a_second_answer,
    a_reused_id_is_not_given_the_late_reply,
    one_id_may_serve_every_request,
    pending_requests_are_answered_before_the_close,
    the_servers_requests_have_their_own_ids,
    a_batch_passes_whole,
    a_batch_gets_one_answer_for_each_request,
    an_idempotent_request_is_sent_again,
    a_refused_connect_is_retried,
    a_server_that_stays_down_gives_503,
);

const RULES: &str = "
    protocol = 'json-rpc'
    route = [
        { match = 'slow.*', timeout = '200ms' },
        { match = 'once', rate = '1/h' },
        { match = 'look', timeout = '6s', idempotent = true },
    ]";

async fn ids_of_any_type_come_back_as_they_were(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    let ids = r#"1 "1" -1 1.5 18446744073709551617 "" "a\"é" null true [1] {"n":1}"#;
    for id in ids.split(' ') {
        let call = |method| format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}"}}"#);
        let result = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":0}}"#);
        client.send(call("buy")).await;
        assert_eq!(server.recv_text().await, call("buy"));
        server.send(&result).await;
        assert_eq!(client.recv_text().await, result);

        client.send(call("slow.buy")).await;
        assert_eq!(server.recv_text().await, call("slow.buy"));
        let error = client.recv_text().await;
        assert!(error.contains(&format!(r#""id":{id}"#)), "{id} came back as {error}");
        assert!(error.contains("timeout"), "{error}");
    }
    assert_quiet(&mut client, &mut server).await;
}

async fn a_late_reply_delays_nothing_and_is_not_a_second_answer(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    assert_runs(&mut client, &mut server, request(2, "buy"), "second").await;
    server.send(reply(1, "first")).await;
    assert_eq!(client.recv().await, reply(1, "first"));

    client.send(request(3, "slow.buy")).await;
    server.recv().await;
    assert_failure(&client.recv().await, 3, "timeout", "unknown");
    server.send(reply(3, "late")).await;
    assert_quiet(&mut client, &mut server).await;
}

async fn a_reused_id_is_not_given_the_late_reply(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "slow.buy")).await;
    server.recv().await;
    assert_failure(&client.recv().await, 1, "timeout", "unknown");

    client.send(request(1, "sell")).await;
    let second = server.recv().await;
    assert_ne!(second["id"], 1);
    server.send(reply(1, "bought")).await;
    server.send(reply(second["id"].clone(), "sold")).await;
    assert_eq!(client.recv().await, reply(1, "sold"));
    assert_quiet(&mut client, &mut server).await;
}

async fn one_id_may_serve_every_request(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    for (method, result) in [("buy", "a"), ("buy", "b"), ("sell", "c"), ("buy", "d")] {
        assert_runs(&mut client, &mut server, request(1, method), result).await;
    }

    for _ in 0..3 {
        client.send(request(1, "buy")).await;
    }
    for result in ["e", "f", "g"] {
        let id = server.recv().await["id"].clone();
        server.send(reply(id, result)).await;
        assert_eq!(client.recv().await, reply(1, result));
    }
}

async fn pending_requests_are_answered_before_the_close(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    for says_goodbye in [false, true] {
        let (mut client, mut server) = rig.connect().await;
        for id in 1..=3 {
            client.send(request(id, "buy")).await;
            server.recv().await;
        }
        if says_goodbye {
            server.close(1011, "crashed").await;
        }
        drop(server);

        for (id, answer) in (1..).zip(client.recv_sorted(3).await) {
            assert_failure(&answer, id, "upstream_unavailable", "unknown");
        }
        if says_goodbye {
            assert_eq!(client.recv_close().await, (1011, "crashed".into()));
        }
        assert_eq!(client.recv_message().await, None);
    }
}

async fn the_servers_requests_have_their_own_ids(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    for _ in 0..2 {
        assert_runs(&mut server, &mut client, request(1, "once"), "confirmed").await;
    }
    server.send(reply(1, "sword")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));
    assert_quiet(&mut client, &mut server).await;
}

async fn a_batch_passes_whole(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    let move_ = notification("move", json!([]));
    let batch = format!("[ {} ,\n{move_}, {} ]", request(1, "buy"), request(2, "buy"));
    client.send(&batch).await;
    assert_eq!(server.recv_text().await, batch);
    let replies = format!("[ {}, {} ]", reply(2, "b"), reply(1, "a"));
    server.send(&replies).await;
    assert_eq!(client.recv_text().await, replies);
    assert_quiet(&mut client, &mut server).await;
}

async fn a_batch_gets_one_answer_for_each_request(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(json!([request(1, "once"), request(2, "once"), request(3, "buy")])).await;
    assert_eq!(server.recv().await, json!([request(1, "once"), request(3, "buy")]));
    server.send(json!([reply(1, "a"), reply(3, "c")])).await;

    let mut answers = client.recv().await.as_array().expect("one array").clone();
    answers.sort_by_key(|answer| answer["id"].as_i64());
    assert_eq!(answers.len(), 3);
    assert_eq!((&answers[0], &answers[2]), (&reply(1, "a"), &reply(3, "c")));
    assert_failure(&answers[1], 2, "rate_limited", "not_executed");

    client.send(json!([request(4, "slow.buy")])).await;
    server.recv().await;
    assert_failure(&client.recv().await[0], 4, "timeout", "unknown");
    server.send(json!([reply(4, "late")])).await;
    assert_quiet(&mut client, &mut server).await;
}

async fn an_idempotent_request_is_sent_again(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    client.send(request(2, "look")).await;
    assert_eq!(server.recv().await, request(1, "buy"));
    let (first, second) = (server.recv().await, server.recv().await);
    assert_eq!((&first["method"], &second["method"]), (&json!("look"), &json!("look")));

    server.send(reply(second["id"].clone(), "map")).await;
    server.send(reply(first["id"].clone(), "stale map")).await;
    assert_eq!(client.recv().await, reply(2, "map"));
    assert_quiet(&mut client, &mut server).await;
}

async fn a_refused_connect_is_retried(mode: Mode) {
    let rules = "retry = { tries = 90, first = '200ms', cap = '200ms' }";
    let mut rig = Rig::start(mode, rules).await;
    rig.server.go_down();
    let client = Socket::connect(dial(rig.address()).await, rig.url("/"));
    let server = async {
        pause(500).await;
        rig.server.come_up();
        Socket::accept(rig.server.accept().await).await
    };
    let (client, mut server) = tokio::join!(client, server);
    assert_quiet(&mut client.unwrap().0, &mut server).await;
}

async fn a_server_that_stays_down_gives_503(mode: Mode) {
    let mut rig = Rig::start(mode, "").await;
    rig.server.go_down();
    let mut client = http::Client::connect(rig.address()).await;
    assert_eq!(client.send(http::get_upgrade("/")).await.status(), 503);
}
