//! Colyseus's own reconnect, and its handshake that gets no answer.

use crate::{game::*, support::*};

/// The client reconnects by itself only to a room that it has been in for 5 s.
const UPTIME_MS: u64 = 5500;

#[tokio::test]
async fn a_purchase_of_a_known_player_arrives_once() {
    let rules = "protocol = 'colyseus'
        player = { query = 'sessionId' }
        route = [{ match = 'buy', dedup = { by = 'content', window = '10m' } }]";
    let mut game = Game::start("colyseus").await;
    let rig = game.rig(Mode::Solo, rules).await;
    game.connect(rig.address(), json!({})).await;
    assert_eq!([game.call("buy").await, game.call("buy").await], [purchases(1), purchases(1)]);
    game.assert_uneventful();
}

/// These versions have no requests, so the duplicate gets no answer of its own.
#[tokio::test]
async fn before_0_18_a_duplicate_is_dropped() {
    let rules = recipe("Colyseus").replace(r#""content""#, r#""content", window = "10m""#);
    for name in ["colyseus-0.15", "colyseus-0.16"] {
        let mut game = Game::start(name).await;
        let rig = game.rig(Mode::Solo, &rules).await;
        game.connect(rig.address(), json!({})).await;
        assert_eq!(game.call("buy").await, purchases(1));
        game.start_call("buy").await;
        game.start_call_with("buy", json!({ "item": 8 })).await;
        assert_eq!([game.answer().await, game.call("count").await], [purchases(2), purchases(2)]);
        game.assert_uneventful();
    }
}

/// From 0.16 on, the client writes an object as a list of keys and then the values.
#[tokio::test]
async fn rules_read_the_fields_of_every_version() {
    let rules = "protocol = 'colyseus'
        [[proxy.route]]
        match = 'buy'
        when = { '/items/1/name' = 'sword' }
        dedup = { by = 'field', field = '/key', ignore = '/try', window = '10m' }";
    let order = |key, name, attempt| json!({ "key": key, "items": [{ "name": "gem" }, { "name": name }], "try": attempt });
    for name in ["colyseus-0.15", "colyseus-0.16", "colyseus"] {
        let mut game = Game::start(name).await;
        let rig = game.rig(Mode::Solo, rules).await;
        game.connect(rig.address(), json!({})).await;
        let retried = [order("a", "sword", 1), order("a", "sword", 2)];
        for order in retried.into_iter().chain([order("b", "sword", 1), order("a", "bow", 1)]) {
            game.start_call_with("buy", order).await;
        }
        // Only a request's duplicate is answered.
        for _ in 0..if name == "colyseus" { 4 } else { 3 } {
            assert!(game.answer().await["reply"].is_object(), "{name}");
        }
        assert_eq!(game.call("count").await, purchases(3), "{name}");
    }
}

#[tokio::test]
async fn the_client_rejoins_after_a_drain() {
    let mut game = Game::start("colyseus").await;
    let old = game.rig(Mode::Solo, "protocol = 'colyseus'").await;
    let new = game.rig(Mode::Solo, "protocol = 'colyseus'").await;
    game.connect(old.address(), json!({})).await;
    pause(UPTIME_MS).await;

    old.network.retarget(new.sidecar.address("ws"));
    old.sidecar.signal("TERM").await;
    game.reconnected().await;
    assert_eq!(game.call("buy").await, purchases(1));
}
