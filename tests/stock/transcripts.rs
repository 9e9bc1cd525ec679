//! With no rules set, a game goes through tideover exactly as it does directly.
//!
//! Each game plays one script three times: directly, solo and paired. Clients and servers keep their
//! default settings, so the script has to last over a minute, and all games share one test.
//! `GAME=nakama cargo test --test stock transcripts` plays only those whose name has that text.

use tokio::{sync::Semaphore, task::JoinSet};

use crate::{game::*, socket_io, support::*};

/// The module in `games`, the proxy's protocol, and the client's options.
const GAMES: &[(&str, &str, &str)] = &[
    ("json-rpc", "protocol = 'json-rpc'", "{}"),
    ("socket.io", socket_io::PROTOCOL, "{}"),
    ("socket.io", socket_io::PROTOCOL, r#"{ "binary": true, "upgrade": false }"#),
    ("pinus", "protocol = 'pomelo'", "{}"),
    ("nakama", "protocol = 'nakama'", "{}"),
    ("nakama", "protocol = 'nakama'", r#"{ "protobuf": true }"#),
    ("pitaya", "protocol = 'pitaya'", "{}"),
    ("signalr", "protocol = 'signalr'", "{}"),
    ("signalr", "protocol = 'signalr'", r#"{ "messagepack": true }"#),
    ("tsrpc", "protocol = 'tsrpc'", "{}"),
    ("tsrpc", "protocol = 'tsrpc'", r#"{ "json": true }"#),
    ("phoenix", "protocol = 'phoenix'", "{}"),
    ("colyseus", "protocol = 'colyseus'", "{}"),
    ("colyseus-0.16", "protocol = 'colyseus'", "{}"),
    ("colyseus-0.15", "protocol = 'colyseus'", "{}"),
];

/// The paired player loses its network for this long, which no stock heartbeat would bear.
const OUTAGE_MS: u64 = 47_000;
/// With this, the player is idle for longer than a minute, which is the longest default timeout.
const RECOVERY_MS: u64 = 16_000;

/// Only a few players are busy at a time, so that the load does not trip a client's own timeout.
static BUSY: Semaphore = Semaphore::const_new(4);

/// The name of each step, and what the game saw in it.
type Transcript = Vec<(&'static str, Value)>;

#[tokio::test]
async fn every_game_plays_as_it_does_directly() {
    let wanted = std::env::var("GAME").unwrap_or_default();
    let mut comparisons = JoinSet::new();
    let mut names = std::collections::HashMap::new();
    for &(name, protocol, options) in GAMES.iter().filter(|(name, ..)| name.contains(&wanted)) {
        let task = comparisons.spawn(compare(name, protocol, options.parse().unwrap()));
        names.insert(task.id(), format!("{name} {options}"));
    }
    assert!(!names.is_empty(), "no game is named {wanted}");

    let mut failures = Vec::new();
    while let Some(comparison) = comparisons.join_next().await {
        failures.extend(comparison.err().map(|error| format!("{}: {error}", names[&error.id()])));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

pub async fn compare(name: &str, protocol: &str, options: Value) {
    let (direct, solo, paired) = tokio::join!(
        play(name, protocol, &options, None),
        play(name, protocol, &options, Some(Mode::Solo)),
        play(name, protocol, &options, Some(Mode::Quic)),
    );
    for (way, transcript) in [("solo", solo), ("paired", paired)] {
        for ((step, seen), (_, expected)) in transcript.iter().zip(&direct) {
            assert_eq!(seen, expected, "{way} differs from direct at: {step}");
        }
    }
}

/// What is the same in every framework is asserted, and the rest is returned.
async fn play(name: &str, protocol: &str, options: &Value, mode: Option<Mode>) -> Transcript {
    let mut transcript = Transcript::new();
    let turn = BUSY.acquire().await.unwrap();
    let mut game = Game::start_with_defaults(name).await;
    let rig = match mode {
        Some(mode) => Some(game.rig(mode, protocol).await),
        None => None,
    };
    let address = rig.as_ref().map_or(game.server, Rig::address);
    game.connect(address, options.clone()).await;

    buy_thrice(&mut game).await;
    exchange_bursts(&mut game).await;
    let catalogue = game.call("catalogue").await;
    assert!(catalogue["reply"]["text"] == "sword, ".repeat(30_000), "the large reply changed");
    let refusal = game.call("fail").await;
    assert!(refusal.get("error").is_some(), "{refusal}");
    transcript.push(("the handler throws", refusal));

    game.freeze(true).await;
    game.start_call("buy").await;
    assert_eq!(game.call("count").await, purchases(4));
    drop(turn);
    let network = rig.as_ref().filter(|rig| rig.edge.is_some()).map(|rig| &rig.network);
    idle(&mut game, network).await;
    game.freeze(false).await;
    transcript.push(("a reply comes after a minute", game.answer().await));

    let _turn = BUSY.acquire().await.unwrap();
    assert_eq!(game.call("buy").await, purchases(5));
    game.assert_uneventful();
    game.leave().await;
    transcript.push(("the player leaves", game.ending().await));
    game.connect(address, options.clone()).await;
    assert_eq!(game.call("count").await, purchases(5));
    game.kick().await;
    transcript.push(("the server ends the connection", game.ending().await));
    transcript
}

/// Equal messages all run, whether or not they get a reply.
async fn buy_thrice(game: &mut Game) {
    assert_eq!([game.call("buy").await, game.call("buy").await], [purchases(1), purchases(2)]);
    game.notify().await;
    assert_eq!(game.call("count").await, purchases(3));
}

/// The ids outgrow one byte, or wrap around, and so do the lengths.
async fn exchange_bursts(game: &mut Game) {
    const BURST: u64 = 50;
    for first in (1..=300).step_by(BURST as usize) {
        let numbers = first..first + BURST;
        let body = |number| json!({ "number": number, "text": "é\"剣".repeat(number as usize) });
        for number in numbers.clone() {
            game.start_call_with("echo", body(number)).await;
            game.push(number).await;
        }
        for number in numbers {
            assert_eq!(game.answer().await, json!({ "reply": body(number) }));
            assert_eq!(game.next_push().await, number);
        }
    }
}

/// A paired player's `network` is down for most of this time, from before its first heartbeat.
async fn idle(game: &mut Game, network: Option<&Relay>) {
    network.inspect(|network| network.stall());
    game.push(1000).await;
    pause(OUTAGE_MS).await;
    network.inspect(|network| network.resume());
    assert_eq!(game.next_push().await, 1000);
    pause(RECOVERY_MS).await;
}
