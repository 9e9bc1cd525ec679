//! Socket.IO's own retries, which send one call again under new ids, and its long-polling.

use crate::{game::*, support::*};

every_mode!(a_default_client_upgrades, the_servers_cors_policy_holds);

pub const PROTOCOL: &str = r#"
    protocol = "socket.io"
    error = '[{"error":"{reason}"}]'"#;

/// The client gives each of its four tries 2 s, and the server takes 3 s to answer one.
async fn buy_impatiently(game: &mut Game, address: std::net::SocketAddr) -> (Value, Value) {
    game.connect(address, json!({ "retries": 3, "ackTimeout": 2000 })).await;
    (game.call("slowbuy").await, game.call("count").await)
}

#[tokio::test]
async fn alone_a_retrying_client_buys_four_times_and_reports_failure() {
    let mut game = Game::start("socket.io").await;
    let server = game.server;
    let failure = json!({ "error": "operation has timed out" });
    assert_eq!(buy_impatiently(&mut game, server).await, (failure, purchases(4)));
}

#[tokio::test]
async fn through_tideover_it_buys_once_and_succeeds() {
    let mut game = Game::start("socket.io").await;
    let route = "[[proxy.route]]\nmatch = 'slowbuy'\ndedup = { by = 'content' }";
    let rig = game.rig(Mode::Solo, &format!("{PROTOCOL}\n{route}")).await;
    assert_eq!(buy_impatiently(&mut game, rig.address()).await, (purchases(1), purchases(1)));
}

async fn a_default_client_upgrades(mode: Mode) {
    let mut game = Game::start("socket.io").await;
    let rig = game.rig(mode, PROTOCOL).await;
    game.connect(rig.address(), json!({ "upgraded": true, "binary": true })).await;
    assert_eq!(game.call("buy").await, purchases(1));
    game.push(1).await;
    assert_eq!(game.next_push().await, 1);
    game.assert_uneventful();
}

async fn the_servers_cors_policy_holds(mode: Mode) {
    let game = Game::start("socket.io").await;
    let rig = game.rig(mode, PROTOCOL).await;
    for (page, is_allowed) in [("https://game.test", true), ("https://other.test", false)] {
        for address in [game.server, rig.address()] {
            let mut request = http::get("/socket.io/?EIO=4&transport=polling");
            request.headers_mut().insert("origin", page.parse().unwrap());
            let mut client = http::Client::connect(address).await;
            let response = client.send(request).await;
            let allowed = response.headers().get("access-control-allow-origin");
            assert_eq!(response.status(), 200);
            assert_eq!(allowed.map(|page| page.to_str().unwrap()), is_allowed.then_some(page));
            assert_eq!(response.headers()["access-control-allow-credentials"], "true");
        }
    }
}
