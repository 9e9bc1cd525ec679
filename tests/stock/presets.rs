//! The same proof for every preset.

use crate::{game::*, sizes, socket_io, support::*};

const ROUTES: &str = r#"
    [[proxy.route]]
    match = "*buy"
    dedup = { by = "content", window = "10m" }

    [[proxy.route]]
    match = "*hang"
    timeout = "100ms""#;

/// Two heartbeats of the slowest game, which is what it takes to learn their interval.
const SETTLING_MS: u64 = 7000;
/// How much longer an outage lasts than a direct connection bears.
const MARGIN_MS: u64 = 4000;

macro_rules! prove {
    ($($name:ident: $game:literal, $protocol:expr, $options:tt;)+) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            async fn calls_errors_and_duplicates() {
                super::calls_errors_and_duplicates($game, $protocol, json!($options)).await
            }

            #[tokio::test]
            async fn an_outage_goes_unnoticed() {
                super::an_outage_goes_unnoticed($game, $protocol, json!($options)).await
            }
        }
    )+};
}

prove! {
    json_rpc: "json-rpc", "protocol = 'json-rpc'", {};
    socket_io_default: "socket.io", socket_io::PROTOCOL, {};
    socket_io_binary: "socket.io", socket_io::PROTOCOL, { "binary": true, "transports": ["websocket"] };
    socket_io_polling: "socket.io", socket_io::PROTOCOL, { "binary": true, "upgrade": false };
    pinus: "pinus", "protocol = 'pomelo'", {};
    nakama_json: "nakama", "protocol = 'nakama'", {};
    nakama_protobuf: "nakama", "protocol = 'nakama'", { "protobuf": true };
    signalr: "signalr", "protocol = 'signalr'", {};
    signalr_messagepack: "signalr", "protocol = 'signalr'", { "messagepack": true };
    pitaya: "pitaya", "protocol = 'pitaya'", { "serializer": "protobuf" };
    tsrpc_binary: "tsrpc", sizes::TSRPC, {};
    tsrpc_json: "tsrpc", "protocol = 'tsrpc'", { "json": true };
    phoenix: "phoenix", "protocol = 'phoenix'", {};
    colyseus: "colyseus", "protocol = 'colyseus'", {};
}

async fn calls_errors_and_duplicates(name: &str, protocol: &str, options: Value) {
    let mut game = Game::start(name).await;
    let rig = game.rig(Mode::Solo, &format!("{protocol}{ROUTES}")).await;
    game.connect(rig.address(), options).await;
    assert_eq!(game.call("count").await, purchases(0));

    let failed = game.call("hang").await;
    assert!(failed["error"].as_str().is_some_and(|error| error.contains("timeout")), "{failed}");

    // One duplicate comes while the purchase runs, and one after it.
    game.freeze(true).await;
    game.start_call("buy").await;
    game.start_call("buy").await;
    assert_eq!(game.call("count").await, purchases(1));
    game.freeze(false).await;
    assert_eq!([game.answer().await, game.answer().await], [purchases(1), purchases(1)]);
    assert_eq!(game.call("buy").await, purchases(1));
    assert_eq!(game.call("count").await, purchases(1));
    game.assert_uneventful();
}

/// A second game with no sidecar goes through the same outage, which lasts until that one gives up.
async fn an_outage_goes_unnoticed(name: &str, protocol: &str, options: Value) {
    let (mut paired, mut direct) = tokio::join!(Game::start(name), Game::start(name));
    let rig = paired.rig(Mode::Quic, protocol).await;
    let direct_network = Relay::start(direct.server).await.unwrap();
    paired.connect(rig.address(), options.clone()).await;
    direct.connect(direct_network.address(), options).await;
    pause(SETTLING_MS).await;

    rig.network.stall();
    direct_network.stall();
    // JSON-RPC has no heartbeat, so nothing in it ever gives up.
    if name != "json-rpc" {
        direct.next_drop().await;
    }
    paired.start_call("buy").await;
    paired.push(1).await;
    pause(MARGIN_MS).await;
    rig.network.resume();

    assert_eq!(paired.answer().await, purchases(1));
    assert_eq!(paired.next_push().await, 1);
    // The ends' own heartbeats must take over again.
    pause(MARGIN_MS).await;
    assert_eq!(paired.call("buy").await, purchases(2));
    paired.assert_uneventful();
}
