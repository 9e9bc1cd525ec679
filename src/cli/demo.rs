//! `tideover demo`: one scripted game on a bad network, played direct, solo and paired at once.
//! Every figure is counted by the players and the shop, which know nothing of the sidecar.

mod game;
mod player;
pub mod relay;
mod screen;
mod script;
mod shop;

use futures_util::future::{join_all, try_join_all};
use tokio::sync::broadcast;

use self::{
    game::{Game, Mode},
    script::{TICK, TICKS, WEATHER},
};
use super::error::CliResult;

pub(super) fn run() -> CliResult {
    tokio::runtime::Runtime::new()?.block_on(play())
}

async fn play() -> CliResult {
    screen::introduce();
    // The channel has room for the whole script, so that a player who is held up skips nothing.
    let clock = broadcast::Sender::new(TICKS as usize);
    let games = try_join_all(Mode::ALL.map(|mode| Game::start(mode, clock.subscribe()))).await?;

    let mut pace = tokio::time::interval(TICK);
    for tick in 0..TICKS {
        pace.tick().await;
        for change in WEATHER.iter().filter(|change| change.tick == tick) {
            for game in &games {
                (change.apply)(&game.network);
            }
            screen::announce(change);
        }
        screen::show_progress(tick);
        clock.send(tick).expect("the shops are listening");
    }
    drop(clock);

    let scores = join_all(games.into_iter().map(Game::finish)).await;
    screen::conclude(&scores);
    Ok(())
}
