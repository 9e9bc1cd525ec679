//! Stock clients whose server restarts behind `reconnect`.

use crate::{game::*, socket_io, support::*};

/// Longer than any of these clients waits for a heartbeat.
const OUTAGE_MS: u64 = 7000;

/// The game's server goes away, and another process takes its place.
struct Restart {
    game: Game,
    /// The sidecar's way to the server.
    backend: Relay,
    _rig: Rig,
}

impl Restart {
    async fn connect(name: &str, rules: &str, options: Value) -> Self {
        let mut game = Game::start(name).await;
        let backend = Relay::start(game.server).await.unwrap();
        let (rules, server) = (&format!("reconnect = true\n{rules}"), Some(backend.address()));
        let rig = Rig::with(Mode::Solo, Setup { rules, server, ..Setup::WS }).await;
        game.connect(rig.address(), options).await;
        Self { game, backend, _rig: rig }
    }

    async fn replace_server(&mut self, name: &str, outage_ms: u64) -> Game {
        let successor = Game::start(name).await;
        self.backend.stall();
        self.backend.cut();
        self.backend.retarget(successor.server);
        assert_eq!(self.game.next_drop().await, "server");
        pause(outage_ms).await;
        self.backend.resume();
        successor
    }
}

/// With the option `rooms`, pushes go only to a client that has called `join`.
async fn the_client_never_notices(name: &str, rules: &str, options: Value) {
    let has_rooms = options["rooms"] == true;
    let mut restart = Restart::connect(name, rules, options).await;
    if has_rooms {
        assert_eq!(restart.game.call("join").await, json!({ "reply": { "joined": true } }));
    }
    assert_eq!(restart.game.call("buy").await, purchases(1));
    // The sidecar learns some heartbeats only by watching them.
    pause(OUTAGE_MS).await;

    let mut successor = restart.replace_server(name, OUTAGE_MS).await;
    let game = &mut restart.game;
    assert_eq!(game.call("count").await, purchases(0));
    successor.push(1).await;
    assert_eq!(game.next_push().await, 1);
    pause(OUTAGE_MS).await;
    assert_eq!(game.call("buy").await, purchases(1));
    game.assert_uneventful();
}

const SKIP_ALL: &str = "route = [{ match = '*', on_restart = 'skip' }]";

#[tokio::test]
async fn json_rpc_keeps_its_subscriptions() {
    the_client_never_notices("json-rpc", "protocol = 'json-rpc'", json!({})).await;
}

#[tokio::test]
async fn socket_io_keeps_its_rooms() {
    let routes =
        "route = [{ match = 'join', on_restart = 'replay' }, { match = '*', on_restart = 'skip' }]";
    let rules = format!("{}\n{routes}", socket_io::PROTOCOL);
    the_client_never_notices("socket.io", &rules, json!({ "rooms": true })).await;
}

#[tokio::test]
async fn pinus() {
    the_client_never_notices("pinus", &format!("protocol = 'pomelo'\n{SKIP_ALL}"), json!({})).await;
}

#[tokio::test]
async fn pitaya() {
    let options = json!({ "serializer": "protobuf" });
    the_client_never_notices("pitaya", &format!("protocol = 'pitaya'\n{SKIP_ALL}"), options).await;
}

#[tokio::test]
async fn tsrpc() {
    the_client_never_notices("tsrpc", &format!("protocol = 'tsrpc'\n{SKIP_ALL}"), json!({})).await;
}

#[tokio::test]
async fn nakama() {
    the_client_never_notices("nakama", &format!("protocol = 'nakama'\n{SKIP_ALL}"), json!({}))
        .await;
}

#[tokio::test]
async fn a_socket_io_client_whose_room_cannot_be_restored_is_disconnected() {
    let rules =
        format!("{}\nroute = [{{ match = 'buy', on_restart = 'skip' }}]", socket_io::PROTOCOL);
    let mut restart = Restart::connect("socket.io", &rules, json!({ "rooms": true })).await;
    restart.game.call("join").await;
    restart.backend.cut();
    let drops = [restart.game.next_drop().await, restart.game.next_drop().await];
    assert!(drops.contains(&json!("client")), "{drops:?}");
}
