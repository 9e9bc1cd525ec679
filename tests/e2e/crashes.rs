//! Players buy with keys and retry until they are answered, while sidecars are killed at random and
//! Redis is paused and restarted. The server's ledger must show nothing sold twice.
//!
//! `KILLS=200 cargo test --test e2e crashes` is the long form.

mod players;
pub mod shop;

use std::{
    io::Write,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use self::{
    players::{Answer, Entrances, Player},
    shop::Shop,
};
use crate::support::{redis::Redis, *};

const PLAYERS: usize = 48;
/// At least this many new purchases succeed between kills, however slow the machine.
const PURCHASES_PER_KILL: usize = 10;

#[tokio::test]
async fn on_sqlite_nothing_is_sold_twice() {
    prove(None, 1).await;
}

#[tokio::test]
async fn on_redis_nothing_is_sold_twice() {
    prove(Some(Redis::start("appendonly yes\nappendfsync always").await), 3).await;
}

async fn prove(mut redis: Option<Redis>, replicas: usize) {
    let kills = std::env::var("KILLS").map_or(20, |count| count.parse().unwrap());
    let shop = Shop::open();
    let config = config(&redis.as_ref().map_or("state".into(), Redis::url), &shop);
    let mut sidecars = join_all((0..replicas).map(|_| Sidecar::start(&config))).await;
    let entrances = Arc::new(Mutex::new(sidecars.iter().map(Entrances::of).collect::<Vec<_>>()));

    let (closing, bought) = (CancellationToken::new(), Arc::new(AtomicUsize::new(0)));
    let players: Vec<_> = (0..PLAYERS)
        .map(|number| {
            tokio::spawn(
                Player::new(number, entrances.clone()).play(closing.clone(), bought.clone()),
            )
        })
        .collect();
    for kill in 0..kills {
        let before = bought.load(Relaxed);
        eventually(async || bought.load(Relaxed) >= before + PURCHASES_PER_KILL).await;
        pause(rand::random_range(0..400)).await;
        let victim = rand::random_range(0..replicas);
        sidecars[victim].restart().await;
        entrances.lock().unwrap()[victim] = Entrances::of(&sidecars[victim]);
        if let Some(redis) = &mut redis {
            disturb(redis, kill).await;
        }
    }
    closing.cancel();
    let heard = soon(join_all(players)).await.into_iter().flat_map(Result::unwrap);
    audit(&shop, heard.collect(), kills);
}

fn config(state: &str, shop: &Shop) -> String {
    format!(
        r#"
        state = "{state}"
        reports.file = "dead-letters.jsonl"

        [[proxy]]
        listen = "http://127.0.0.1:0"
        upstream = "http://{}"

        [[proxy]]
        listen = "ws://127.0.0.1:0"
        upstream = "ws://{}"
        protocol = "json-rpc"
        player = {{ query = "token" }}
        route = [{{ match = "buy", dedup = {{ by = "field", field = "/params/key", window = "1h" }} }}]
        "#,
        shop.http, shop.websocket
    )
}

/// Pauses last up to twice as long as a sidecar waits for the store.
async fn disturb(redis: &mut Redis, kill: usize) {
    match kill % 10 {
        3 => {
            redis.signal("STOP").await;
            pause(rand::random_range(500..4000)).await;
            redis.signal("CONT").await;
        }
        7 => {
            redis.kill().await;
            redis.revive().await;
        }
        _ => {}
    }
}

fn audit(shop: &Shop, heard: Vec<(String, Answer)>, kills: usize) {
    let ledger = shop.ledger();
    let doubled: Vec<_> = ledger.iter().filter(|(_, receipts)| receipts.len() > 1).collect();
    assert!(doubled.is_empty(), "sold twice: {doubled:?}");
    let mut unknown = 0;
    for (key, answer) in &heard {
        match answer {
            Answer::Receipt(receipt) => assert_eq!(ledger.get(key), Some(&vec![*receipt]), "{key}"),
            Answer::Unknown => unknown += 1,
        }
    }
    // Past the harness, which shows what is printed only on failure.
    let (sales, answers) = (shop.sales(), heard.len());
    let summary = format!("{kills} kills, {sales} sales, {answers} answers ({unknown} unknown)");
    std::io::stdout().write_all(format!("{summary}, none sold twice\n").as_bytes()).unwrap();
    assert!(unknown > 0, "no kill caught a purchase in flight");
}
