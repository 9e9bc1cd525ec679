//! boardgame.io, whose client is out of sync as soon as one of its moves is dropped.

use crate::{game::*, support::*};

/// Longer than its server's ping interval and ping timeout together.
const OUTAGE_MS: u64 = 32_000;
/// More than the recipe's rate lets through at once.
const MOVES: u64 = 25;

#[tokio::test]
async fn the_recipe_loses_no_move_to_its_rate_or_an_outage() {
    let mut game = Game::start("boardgame.io").await;
    let rig = game.rig(Mode::Quic, &recipe("boardgame.io")).await;
    game.connect(rig.address(), json!({})).await;
    make_moves(&mut game, MOVES).await;
    eventually(async || game.call("count").await == purchases(MOVES)).await;

    rig.network.stall();
    make_moves(&mut game, MOVES).await;
    pause(OUTAGE_MS).await;
    rig.network.resume();
    eventually(async || game.call("count").await == purchases(2 * MOVES)).await;
    assert_eq!(game.call("buy").await, purchases(2 * MOVES + 1));
    game.assert_uneventful();
}

async fn make_moves(game: &mut Game, count: u64) {
    for _ in 0..count {
        game.call("buy").await;
    }
}
