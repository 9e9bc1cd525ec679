//! Node's `fetch`, which keeps a pool of connections.

use crate::{game::*, support::*};

every_mode!(repeats_run_and_a_retry_does_not);

async fn repeats_run_and_a_retry_does_not(mode: Mode) {
    let mut game = Game::start("fetch").await;
    let rules = "route = [{ match = 'POST /*', dedup = { by = 'content' } }]";
    let rig = game.rig(mode, rules).await;
    let phone = Relay::start(rig.address()).await.unwrap();
    game.connect(phone.address(), json!({})).await;
    for count in 1..=10 {
        assert_eq!(game.call("buy").await, purchases(count));
        pause(700).await;
    }

    game.start_call("slowbuy").await;
    pause(1000).await;
    phone.cut();
    assert!(game.answer().await["error"].is_string());
    pause(5000).await;
    assert_eq!(game.call("slowbuy").await, purchases(11));
    assert_eq!(game.call("count").await, purchases(11));
}
