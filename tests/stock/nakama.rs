//! Nakama's RPCs over HTTP, from a client that retries as the one for .NET does.

use crate::{game::*, support::*};

every_mode!(one_route_protects_both_forms, no_error_of_ours_makes_the_client_buy_again);

async fn one_route_protects_both_forms(mode: Mode) {
    let recipe = recipe("Nakama").replace("${GAME_SESSION_KEY}", "session-key");
    let mut game = Game::start("nakama").await;
    let rig = game.rig(mode, &format!("{recipe}timeout = '2s'")).await;

    game.connect(rig.address(), json!({ "http": true })).await;
    game.freeze(true).await;
    assert!(game.call("buy").await["error"].is_string());
    game.freeze(false).await;
    assert_eq!([game.call("buy").await, game.call("count").await], [purchases(1), purchases(1)]);

    game.connect(rig.address(), json!({})).await;
    game.freeze(true).await;
    game.start_call("buy").await;
    game.start_call("buy").await;
    assert_eq!(game.call("count").await, purchases(2));
}

async fn no_error_of_ours_makes_the_client_buy_again(mode: Mode) {
    let rules = "protocol = 'nakama'\nroute = [{ match = 'rpc.buy', timeout = '2s' }]";
    let mut game = Game::start("nakama").await;
    let rig = game.rig(mode, rules).await;
    game.connect(rig.address(), json!({ "http": true })).await;
    game.freeze(true).await;
    assert_eq!(game.call("buy").await, json!({ "error": "424 timeout" }));
    assert_eq!(game.call("crash").await, json!({ "error": "424 upstream_unavailable" }));
    assert_eq!(game.call("count").await, purchases(2));
}

#[tokio::test]
async fn nor_does_the_timeout_of_an_edge() {
    let game = Game::start("nakama").await;
    let rig = game.rig(Mode::Quic, "protocol = 'nakama'\ntimeout = '2s'").await;
    let rpc = |name| http::post(&format!("/v2/rpc/{name}"), http::body(r#""{}""#));
    let mut client = http::Client::connect(rig.address()).await;
    let mut counted = client.send(rpc("count")).await;
    http::read(counted.body_mut()).await;
    rig.network.stall();
    assert_eq!(client.send(rpc("buy")).await.status(), 424);
}
