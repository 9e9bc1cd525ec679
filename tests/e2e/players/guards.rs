//! Sequence numbers and balances.

use super::{
    hold::{come_back, wait_until_held},
    log_in, rules,
};
use crate::support::*;

const SEQUENCE: &str = "player = { query = 'token' }
    sequence = { field = '/params/seq', reply = ['/result/seq', '/error/data/seq'] }";
const BUY: &str = "[[proxy.route]]\nmatch = 'buy'\nsequenced = true";

every_mode!(a_number_is_issued_checked_and_advanced, a_stale_balance_is_refused_once);

fn buy(id: u64, number: u64, item: &str) -> Value {
    request_with(id, "buy", json!({ "item": item, "seq": number }))
}

fn bought(id: u64, next: u64) -> Value {
    reply(id, json!({ "ok": true, "seq": next }))
}

async fn assert_buys(client: &mut Socket, server: &mut Socket, id: u64, number: u64) {
    client.send(buy(id, number, "sword")).await;
    assert_eq!(server.recv().await, request_with(id, "buy", json!({ "item": "sword" })));
    server.send(reply(id, json!({ "ok": true }))).await;
    assert_eq!(client.recv().await, bought(id, number + 1));
}

async fn assert_mismatch(client: &mut Socket, request: Value, current: u64) {
    client.send(&request).await;
    let answer = client.recv().await;
    assert_failure(&answer, request["id"].clone(), "wrong_sequence", "unknown");
    assert_eq!(answer["error"]["data"]["seq"], current);
}

async fn a_number_is_issued_checked_and_advanced(mode: Mode) {
    let rig = Rig::start(mode, &rules(SEQUENCE, BUY)).await;
    let (mut client, mut server, welcome) = log_in(&rig, "ann").await;
    let first = welcome["result"]["seq"].as_u64().unwrap();
    assert_buys(&mut client, &mut server, 1, first).await;
    assert_buys(&mut client, &mut server, 2, first + 1).await;

    client.send(buy(3, first, "sword")).await;
    assert_eq!(client.recv().await, bought(3, first + 2));
    for wrong in [buy(4, first, "shield"), buy(5, first + 3, "sword"), request(6, "buy")] {
        assert_mismatch(&mut client, wrong, first + 2).await;
    }
    assert_quiet(&mut client, &mut server).await;

    let (mut client, mut server, welcome) = log_in(&rig, "ann").await;
    let next_epoch = welcome["result"]["seq"].as_u64().unwrap();
    assert_mismatch(&mut client, buy(1, first + 1, "sword"), next_epoch).await;
    assert_buys(&mut client, &mut server, 2, next_epoch).await;
}

#[tokio::test]
async fn every_answer_carries_the_new_number() {
    let rig = Rig::start(Mode::Solo, &rules(SEQUENCE, &format!("{BUY}\ntimeout = '2s'"))).await;
    let (mut client, mut server, welcome) = log_in(&rig, "ann").await;
    let first = welcome["result"]["seq"].as_u64().unwrap();
    client.send(buy(1, first, "sword")).await;
    server.recv().await;
    let timeout = client.recv().await;
    assert_failure(&timeout, 1, "timeout", "unknown");
    assert_eq!(timeout["error"]["data"]["seq"], first + 1);

    client.send(buy(2, first, "sword")).await;
    server.send(json!({ "id": 1, "error": { "code": 7, "data": {} } })).await;
    let refusal = json!({ "id": 2, "error": { "code": 7, "data": { "seq": first + 1 } } });
    assert_eq!(client.recv().await, refusal);
}

#[tokio::test]
async fn a_light_reconnect_keeps_the_number() {
    let rig = Rig::start(Mode::Solo, &rules(&format!("{SEQUENCE}\nsolo_hold = true"), BUY)).await;
    let (mut client, mut server, welcome) = log_in(&rig, "ann").await;
    let first = welcome["result"]["seq"].as_u64().unwrap();
    assert_buys(&mut client, &mut server, 1, first).await;
    drop(client);
    wait_until_held(&mut server).await;

    let (mut client, welcome) = come_back(&rig, "ann").await;
    assert_eq!(welcome["result"]["seq"], first + 1);
    client.send(buy(1, first, "sword")).await;
    assert_eq!(client.recv().await, bought(1, first + 1));
    assert_buys(&mut client, &mut server, 2, first + 1).await;
}

#[tokio::test]
async fn a_servers_own_numbers_are_only_replayed() {
    let keys =
        "player = { query = 'token' }\nsequence = { field = '/params/seq', issuer = 'server' }";
    let rig = Rig::start(Mode::Solo, &rules(keys, BUY)).await;
    let (mut client, mut server, welcome) = log_in(&rig, "ann").await;
    assert_eq!(welcome["result"], json!({ "name": "Ann" }));
    assert_runs(&mut client, &mut server, buy(1, 1, "sword"), "bought").await;
    client.send(buy(2, 1, "sword")).await;
    assert_eq!(client.recv().await, reply(2, "bought"));
    assert_runs(&mut client, &mut server, buy(3, 1, "shield"), "your number is 2").await;

    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    assert_runs(&mut client, &mut server, buy(1, 1, "sword"), "bought again").await;
}

async fn a_stale_balance_is_refused_once(mode: Mode) {
    let rules = "protocol = 'json-rpc'
        resources = { gems = ['/result/gems', '/params/gems'] }
        route = [{ match = 'spend', spends = { gems = '/params/seen' } }]";
    let rig = Rig::start(mode, rules).await;
    let (mut client, mut server) = rig.connect().await;
    let spend = |id: u64, seen: u64| request_with(id, "spend", json!({ "seen": seen }));
    let balance = |id: u64, gems: u64| reply(id, json!({ "gems": gems }));

    client.send(spend(1, 100)).await;
    client.send(spend(2, 100)).await;
    assert_failure(&client.recv().await, 2, "busy", "not_executed");
    assert_eq!(server.recv().await, spend(1, 100));
    server.send(balance(1, 90)).await;
    server.send(notification("gift", json!({ "gems": 95 }))).await;
    client.recv_sorted(2).await;

    client.send(spend(3, 90)).await;
    let refusal = client.recv().await;
    assert_failure(&refusal, 3, "stale_balance", "not_executed");
    assert_eq!(refusal["error"]["data"]["current"], 95);

    client.send(spend(4, 90)).await;
    assert_eq!(server.recv().await, spend(4, 90));
    server.send(balance(4, 85)).await;
    client.recv().await;
    assert_runs(&mut client, &mut server, spend(5, 85), "no new balance").await;
    assert_runs(&mut client, &mut server, spend(6, 1), "unknown, so it passes").await;
}

#[tokio::test]
async fn leaving_out_the_id_evades_no_guard() {
    let keys = "player = { query = 'token' }
        sequence = { field = '/params/seq', reply = ['/result/seq'] }
        resources = { gold = ['/params/gold'] }";
    let routes = "[[proxy.route]]\nmatch = 'draw'\nsequenced = true
        [[proxy.route]]\nmatch = 'buy'\nspends = { gold = '/params/seen' }";
    let rig = Rig::start(Mode::Solo, &rules(keys, routes)).await;
    let (mut client, mut server, welcome) = log_in(&rig, "ann").await;
    server.send(notification("wallet", json!({ "gold": 5 }))).await;
    client.recv().await;
    client.send(notification("buy", json!({ "seen": 9 }))).await;
    for number in [&json!(0), &welcome["result"]["seq"], &welcome["result"]["seq"]] {
        client.send(notification("draw", json!({ "seq": number }))).await;
    }
    assert_eq!(server.recv().await, notification("draw", json!({})));
    assert_quiet(&mut client, &mut server).await;
}
