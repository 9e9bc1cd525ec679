//! `dedup` by content with no `window` tells a retry from a repeat, across a player's connections.
//! The simulator has the cases that need only one connection, or long waits.

use crate::support::*;

every_mode!(
    equal_purchases_that_were_answered_all_run,
    a_retry_on_a_new_connection_gets_the_reply_that_was_lost,
);

const RULES: &str = r#"
    protocol = "json-rpc"
    player = [{ header = "Authorization" }, { query = "token" }]
    route = [{ match = "buy", dedup = { by = "content" } }]
"#;
const ANN: &str = "/?token=ann-secret";

async fn equal_purchases_that_were_answered_all_run(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect_to(ANN).await;
    for id in 0..3 {
        assert_runs(&mut client, &mut server, request(id, "buy"), "potion").await;
        pause(700).await;
    }
    for id in 3..6 {
        client.close(1000, "").await;
        server.recv_close().await;
        pause(700).await;
        (client, server) = rig.connect_to(ANN).await;
        assert_runs(&mut client, &mut server, request(id, "buy"), "potion").await;
    }
}

async fn a_retry_on_a_new_connection_gets_the_reply_that_was_lost(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    for fate in ["dies first", "dies after", "stays silent"] {
        let buy = |id| request_with(id, "buy", json!([fate]));
        let (mut first, mut server) = rig.connect_to(ANN).await;
        first.send(buy(1)).await;
        assert_eq!(server.recv().await, buy(1));
        let mut first = Some(first);
        if fate == "dies first" {
            first = None;
            pause(100).await;
        }
        server.send(reply(1, "sword")).await;
        pause(100).await;
        first.take_if(|_| fate == "dies after");
        pause(if first.is_some() { 2500 } else { 700 }).await;

        let (mut client, mut server) = rig.connect_to(ANN).await;
        client.send(buy(2)).await;
        assert_eq!(client.recv().await, reply(2, "sword"), "{fate}");
        pause(700).await;
        assert_runs(&mut client, &mut server, buy(3), "another sword").await;
    }
}

#[tokio::test]
async fn a_message_that_dedup_cannot_protect_runs_and_is_counted() {
    let rules = "protocol = 'json-rpc'
        route = [{ match = 'pay', dedup = { by = 'field', field = '/params/key' } }]";
    let rig = Rig::start(Mode::Solo, rules).await;
    let (mut client, mut server) = rig.connect().await;
    for (key, reason) in [("", "key_missing"), ("", "key_missing"), ("k", "no_player")] {
        let pay = request_with(1, "pay", json!({ "key": key }));
        assert_runs(&mut client, &mut server, pay, "paid").await;
        rig.sidecar.wait_for_log(reason).await;
    }
}
