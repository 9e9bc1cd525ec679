//! Rules hold for messages of any size, whose lengths take one, two or three bytes of a varint.

use rand::{
    SeedableRng,
    distr::{Alphanumeric, SampleString},
    rngs::StdRng,
};

use crate::{game::*, support::*};

/// A binary TSRPC message has its service's number for a route.
pub const TSRPC: &str = "protocol = { preset = 'tsrpc', names = { 0 = 'buy', 150 = 'hang', 200 = 'echo', 300 = 'fail' } }";

const ROUTES: &str = r#"
    [[proxy.route]]
    match = "*buy"
    dedup = { by = "content", window = "10m" }

    [[proxy.route]]
    match = "*echo"
    dedup = { by = "content", window = "10m" }

    [[proxy.route]]
    match = "*hang"
    timeout = "100ms"

    [[proxy.route]]
    match = "*fail"
    timeout = "10m"
    rate = "1/h""#;

#[tokio::test]
async fn tsrpc() {
    rules_hold("tsrpc", TSRPC, &[json!({}), json!({ "json": true })]).await;
}

#[tokio::test]
async fn pitaya() {
    let serializers = [json!({}), json!({ "serializer": "protobuf" })];
    rules_hold("pitaya", "protocol = 'pitaya'", &serializers).await;
}

#[tokio::test]
async fn signalr() {
    rules_hold("signalr", "protocol = 'signalr'", &[json!({}), json!({ "messagepack": true })])
        .await;
}

#[tokio::test]
async fn a_key_is_found_in_a_request_that_pitayas_client_has_compressed() {
    let mut game = Game::start("pitaya").await;
    let rules = "protocol = 'pitaya'
        route = [{ match = '*buy', dedup = { by = 'field', field = '/order' } }]";
    let rig = game.rig(Mode::Solo, rules).await;
    game.connect(rig.address(), json!({})).await;
    for (order, count) in [(1, 1), (1, 1), (2, 2)] {
        let body = json!({ "order": order, "text": "sword, ".repeat(100) });
        assert_eq!(call(&mut game, "buy", &body).await, purchases(count));
    }
}

/// Plays solo and paired with each of the clients' options.
pub async fn rules_hold(name: &str, protocol: &str, clients: &[Value]) {
    let mut game = Game::start_with_defaults(name).await;
    let mut bought = 0;
    for options in clients {
        for mode in [Mode::Solo, Mode::Quic] {
            let rig = game.rig(mode, &format!("{protocol}{ROUTES}")).await;
            game.connect(rig.address(), options.clone()).await;
            // The server's own error ends its call, and uses up the rate.
            let refusal = game.call("fail").await;
            assert!(
                refusal["error"].as_str().is_some_and(|it| it.contains("sold out")),
                "{refusal}"
            );

            for length in [8, 200, 24_000] {
                let body = json!({ "text": incompressible(length) });
                bought += 1;
                for _ in 0..2 {
                    assert_eq!(call(&mut game, "buy", &body).await, purchases(bought));
                    assert!(call(&mut game, "echo", &body).await == json!({ "reply": body }));
                }
                for (route, error) in [
                    ("hang", "tideover: timeout (unknown)"),
                    ("fail", "tideover: rate_limited (not_executed)"),
                ] {
                    assert_eq!(call(&mut game, route, &body).await, json!({ "error": error }));
                }
            }
            assert_eq!(game.call("count").await, purchases(bought));
            game.assert_uneventful();
            game.leave().await;
            game.ending().await;
        }
    }
}

async fn call(game: &mut Game, route: &str, body: &Value) -> Value {
    game.start_call_with(route, body.clone()).await;
    game.answer().await
}

/// Text that keeps three quarters of its length when it is compressed.
fn incompressible(length: usize) -> String {
    Alphanumeric.sample_string(&mut StdRng::seed_from_u64(1), length)
}
