//! Socket.IO's own retries, which send one call again under new ids.

use crate::{game::*, support::*};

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
