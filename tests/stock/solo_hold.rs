//! Stock clients that drop and come back by themselves, with no edge.

use crate::{game::*, socket_io, support::*};

/// Longer than any of these servers waits for a heartbeat.
const OUTAGE_MS: u64 = 5000;

/// `options` carry the token. Where the client does not reconnect, its game would make a new one.
async fn the_server_never_notices(name: &str, rules: &str, options: Value) {
    let mut game = Game::start(name).await;
    let rig = game.rig(Mode::Solo, &format!("solo_hold = true\n{rules}")).await;
    game.connect(rig.address(), options.clone()).await;
    assert_eq!(game.call("buy").await, purchases(1));
    if name == "tsrpc" {
        // The sidecar learns this heartbeat's interval only by watching it.
        pause(OUTAGE_MS).await;
    }

    rig.network.stall();
    rig.network.cut();
    assert_eq!(game.next_drop().await, "client");
    pause(OUTAGE_MS).await;
    game.push(1).await;
    game.push(2).await;
    rig.network.resume();
    if ["pinus", "pitaya", "tsrpc", "nakama"].contains(&name) {
        game.connect(rig.address(), options).await;
    }
    assert_eq!([game.next_push().await, game.next_push().await], [1, 2]);

    // The heartbeats must have found their rhythm again.
    pause(OUTAGE_MS).await;
    assert_eq!(game.call("buy").await, purchases(2));
    game.assert_uneventful();
}

#[tokio::test]
async fn socket_io() {
    let rules = format!("player = {{ field = '/token' }}\n{}", socket_io::PROTOCOL);
    the_server_never_notices("socket.io", &rules, json!({ "auth": { "token": "ann-secret" } }))
        .await;
}

#[tokio::test]
async fn json_rpc() {
    let rules = "protocol = 'json-rpc'\nplayer = { header = 'Authorization' }";
    let options = json!({ "headers": { "Authorization": "Bearer ann-secret" } });
    the_server_never_notices("json-rpc", rules, options).await;
}

#[tokio::test]
async fn pinus() {
    let rules = "protocol = 'pomelo'\nplayer = { field = '/user/token' }";
    the_server_never_notices("pinus", rules, json!({ "token": "ann-secret" })).await;
}

#[tokio::test]
async fn pitaya() {
    let rules = "protocol = 'pitaya'\nplayer = { field = '/user/token' }";
    let options = json!({ "token": "ann-secret", "serializer": "protobuf" });
    the_server_never_notices("pitaya", rules, options).await;
}

#[tokio::test]
async fn tsrpc() {
    let rules = "protocol = 'tsrpc'\nplayer = { query = 'token' }";
    the_server_never_notices("tsrpc", rules, json!({})).await;
}

#[tokio::test]
async fn nakama() {
    the_server_never_notices(
        "nakama",
        "protocol = 'nakama'\nplayer = { query = 'token' }",
        json!({}),
    )
    .await;
}

#[tokio::test]
async fn socket_io_with_its_own_recovery_loses_no_push() {
    let mut game = Game::start_with("socket.io", json!({ "connectionStateRecovery": {} })).await;
    let rules =
        format!("solo_hold = true\nplayer = {{ field = '/token' }}\n{}", socket_io::PROTOCOL);
    let rig = game.rig(Mode::Solo, &rules).await;
    game.connect(rig.address(), json!({ "auth": { "token": "ann-secret" }, "upgraded": true }))
        .await;
    game.push(1).await;
    assert_eq!(game.next_push().await, 1);

    // The dying connection swallows this push, and only the server can know that.
    rig.network.stall();
    game.push(2).await;
    game.next_drop().await;
    rig.network.cut();
    game.next_drop().await;
    game.push(3).await;
    rig.network.resume();
    assert_eq!([game.next_push().await, game.next_push().await], [2, 3]);
    game.reconnected().await;
}
