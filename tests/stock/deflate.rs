//! Games that negotiate `permessage-deflate`, compared with a direct connection.

use std::net::SocketAddr;

use tempfile::TempDir;

use crate::{
    game::*,
    socket_io,
    support::{redis::Redis, *},
};

/// The modes in which nothing is sent twice, however busy the machine is.
const COUNTABLE: [Mode; 2] = [Mode::Solo, Mode::Fallback];
/// Refusing nearly every `chat` leaves the sidecar to compress the client's other messages anew.
const RATED: &str = "protocol = 'json-rpc'\nroute = [{ match = 'chat', rate = '1/h' }]";

/// Makes a call, and returns its reply and the bytes that crossed each network meanwhile.
async fn measure<const N: usize>(
    game: &mut Game,
    route: &str,
    networks: [&Relay; N],
) -> (Value, [f64; N]) {
    let before = networks.map(|network| network.traffic().tcp);
    let mut answer = game.call(route).await;
    assert!(answer.get("reply").is_some(), "{answer}");
    let bytes = std::array::from_fn(|at| (networks[at].traffic().tcp - before[at]) as f64);
    (answer["reply"].take(), bytes)
}

/// The same over a direct connection. The network is returned so that the client stays connected.
async fn direct(game: &mut Game, options: &Value, route: &str) -> (Value, f64, Relay) {
    let network = Relay::start(game.server).await.unwrap();
    game.connect(network.address(), options.clone()).await;
    let (reply, [bytes]) = measure(game, route, [&network]).await;
    (reply, bytes, network)
}

#[track_caller]
fn assert_about(direct: f64, bytes: f64, case: impl std::fmt::Debug) {
    eprintln!("{case:?}: {:.3} times the direct bytes", bytes / direct);
    assert!((0.8..=1.2).contains(&(bytes / direct)), "{case:?}: {bytes} bytes, {direct} directly");
}

async fn rig_with_far_server(mode: Mode, rules: &str, server: SocketAddr) -> (Rig, Relay) {
    let far = Relay::start(server).await.unwrap();
    (Rig::with(mode, Setup { rules, server: Some(far.address()), ..Setup::WS }).await, far)
}

#[tokio::test]
async fn every_hop_follows_what_the_game_negotiates_and_rules_apply() {
    let mut game = Game::start("ws").await;
    let no_takeover = json!({ "serverNoContextTakeover": true, "clientNoContextTakeover": true });
    let small_windows = json!({ "serverMaxWindowBits": 10, "clientMaxWindowBits": 9 });
    for (options, route) in [
        (json!({}), "move"),
        (json!({}), "plain"),
        (json!({ "server": false }), "move"),
        (json!({ "client": false }), "move"),
        (json!({ "server": no_takeover }), "move"),
        (json!({ "server": small_windows }), "move"),
        (json!({ "client": { "serverMaxWindowBits": 8 } }), "move"),
    ] {
        let (expected, direct, _network) = direct(&mut game, &options, route).await;
        for mode in [Mode::Solo, Mode::Fallback, Mode::Quic] {
            let (rig, far) = rig_with_far_server(mode, RATED, game.server).await;
            game.connect(rig.address(), options.clone()).await;
            let (reply, hops) = measure(&mut game, route, [&rig.network, &far]).await;
            assert_eq!(reply, json!({ "extensions": expected["extensions"], "refused": 9 }));
            if COUNTABLE.contains(&mode) {
                assert_about(direct, hops[0], ("the player's hop", mode, route, &options));
            }
            assert_about(direct, hops[1], ("the server's hop", mode, route, &options));
        }
    }
}

#[tokio::test]
async fn a_client_that_started_on_long_polling_compresses_once_it_upgrades() {
    let mut game = Game::start("socket.io-deflate").await;
    let (_, direct, _network) = direct(&mut game, &json!({}), "move").await;
    for mode in COUNTABLE {
        let rig = game.rig(mode, socket_io::PROTOCOL).await;
        game.connect(rig.address(), json!({})).await;
        assert_about(direct, measure(&mut game, "move", [&rig.network]).await.1[0], mode);
    }
}

#[tokio::test]
async fn compression_goes_on_after_the_server_restarts() {
    let mut game = Game::start("ws").await;
    let (_, direct, _network) = direct(&mut game, &json!({}), "move").await;
    let rules =
        "protocol = 'json-rpc'\nreconnect = true\nroute = [{ match = '*', idempotent = true }]";
    for mode in COUNTABLE {
        let (rig, far) = rig_with_far_server(mode, rules, game.server).await;
        game.connect(rig.address(), json!({})).await;
        game.call("move").await;
        game.call("restart").await;
        for bytes in measure(&mut game, "move", [&rig.network, &far]).await.1 {
            assert_about(direct, bytes, mode);
        }
    }
}

/// With a player in the login, a client is accepted before the server is asked.
#[tokio::test]
async fn a_held_session_compresses_for_a_client_that_returns_to_any_replica() {
    for player in ["{ query = 'token' }", "{ field = '/params/token' }"] {
        let mut game = Game::start("ws").await;
        let options = json!({ "server": { "serverMaxWindowBits": 14 } });
        let (expected, direct, _network) = direct(&mut game, &options, "move").await;
        let redis = Redis::start("").await;
        let top = &format!("state = '{}'", redis.url());
        let rules = &format!(
            "protocol = 'json-rpc'\nsolo_hold = true\nplayer = {player}\n\
             route = [{{ match = 'login', login = true, accepted = {{ '/result' = {{ present = true }} }} }}]"
        );
        let rig =
            Rig::with(Mode::Solo, Setup { top, rules, server: Some(game.server), ..Setup::WS })
                .await;
        let config = std::fs::read_to_string(rig.sidecar.path("tideover.toml")).unwrap();
        let twin = Sidecar::start_in(TempDir::new().unwrap(), &config).await;

        // The server numbers the logins that it sees, so a held session answers with the first's.
        let mut first_login = None;
        for replica in [&rig.sidecar, &rig.sidecar, &twin] {
            rig.network.retarget(replica.address("ws"));
            game.connect(rig.address(), options.clone()).await;
            let login = game.call("login").await;
            assert_eq!(&login, first_login.get_or_insert(login.clone()));
            let (reply, [bytes]) = measure(&mut game, "move", [&rig.network]).await;
            assert_eq!(reply, expected);
            assert_about(direct, bytes, player);
            rig.network.cut();
            game.next_drop().await;
        }
    }
}
