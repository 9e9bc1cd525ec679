//! What every kind of store must do.

use std::time::Instant;

use futures_util::{FutureExt, future::join_all};
use tempfile::TempDir;
use tideover::{
    limits::{Account, Memory},
    store::Swap,
};

use super::*;
use crate::support::{
    redis::{Guard, Redis},
    *,
};

#[tokio::test]
async fn memory() {
    let store = Store::memory(1 << 30);
    one_process(&store).await;
    duplicates_run_once(&store, &store).await;
}

#[tokio::test]
async fn sqlite() {
    let folder = TempDir::new().unwrap();
    several_processes(|| Store::sqlite(folder.path(), 1 << 30).unwrap()).await;
}

#[tokio::test]
async fn redis() {
    let server = Redis::start("").await;
    several_processes(|| Store::redis(&format!("{}/3", server.url())).unwrap()).await;
    assert!(server.ask("INFO keyspace").await.contains("db3:"));
}

#[tokio::test]
async fn redis_over_tls() {
    let server = Redis::guarded(&Guard::strict(), "").await;
    several_processes(|| Store::redis(&server.url()).unwrap()).await;
}

#[tokio::test]
async fn redis_sentinel_over_tls() {
    let (_servers, url) = Redis::with_sentinel(&Guard::strict()).await;
    several_processes(|| Store::redis(&url).unwrap()).await;
}

#[tokio::test]
async fn redis_cluster_over_tls() {
    let (nodes, url) = Redis::cluster(&Guard::strict()).await;
    several_processes(|| Store::redis(&url).unwrap()).await;
    assert_ne!(nodes[2].ask("DBSIZE").await.trim(), "0");
}

#[tokio::test]
async fn a_full_store_keeps_what_it_has_and_takes_more_once_that_expires() {
    let (folder, server) = (TempDir::new().unwrap(), Redis::start("maxmemory 3mb").await);
    let stores = [
        Store::memory(1 << 20),
        Store::sqlite(folder.path(), 1 << 20).unwrap(),
        Store::redis(&server.url()).unwrap(),
    ];
    join_all(stores.iter().map(async |store| {
        complete(store, claim("early")).await;
        assert_eq!(store.claim(claim("running")).await, ClaimResult::Won);
        assert!(fill(store, Duration::from_secs(10)).await > 50);
        store.settle(claim("running"), Settlement::Replied(sword()));
        store.flush().await;
        for name in ["early", "running"] {
            assert_eq!(store.claim(claim(name)).await, ClaimResult::Replied(sword()));
        }
        eventually(async || store.claim(claim("late")).await == ClaimResult::Won).await;
    }))
    .await;
}

fn account(host: u8, player: impl ToString) -> Account {
    Account::new(([192, 0, 2, host], 1).into(), Some(Digest::of([player.to_string()])))
}

#[tokio::test]
async fn the_biggest_user_of_a_store_is_refused_first() {
    let (folder, server) = (TempDir::new().unwrap(), Redis::start("maxmemory 3mb").await);
    let stores = [
        Store::memory(1 << 20),
        Store::sqlite(folder.path(), 1 << 20).unwrap(),
        Store::redis(&server.url()).unwrap(),
    ];
    join_all(stores.iter().map(async |store| {
        eventually(async || store.is_ready()).await;
        let greedy = store.charged_to(account(1, "greedy"));
        fill(&greedy, LONG).await;
        let replay = greedy.claim(claim("filler 0")).await;
        assert!(matches!(replay, ClaimResult::Replied(_)), "{replay:?}");
        assert_buys(&store.charged_to(account(1, "a neighbour")), "next door").await;

        for number in 0.. {
            let (made_up, claim) = (store.charged_to(account(2, number)), claim(number));
            if made_up.claim(claim).await == ClaimResult::Unavailable {
                break;
            }
            made_up.settle(claim, Settlement::Replied(vec![7; 8000].into()));
            store.flush().await;
        }
        assert_buys(&store.charged_to(account(3, "ann")), "elsewhere").await;
    }))
    .await;
}

async fn assert_buys(store: &Store, name: &str) {
    complete(store, claim(name)).await;
    assert_eq!(store.claim(claim(name)).await, ClaimResult::Replied(sword()));
}

#[tokio::test]
async fn records_in_memory_and_writes_that_wait_count_against_the_budget() {
    let (memory, reply) = (Memory::new(64 << 20), Bytes::from(vec![7; 1 << 20]));
    let store = Store::memory(1 << 30).within(&memory);
    store.swap(claim(0).key, None, Some(reply.clone()), LONG).await.unwrap();
    assert!(memory.used() >= reply.len());

    let (mut server, memory) = (Redis::start("").await, Memory::new(256 << 20));
    let store = Store::redis(&server.url()).unwrap().within(&memory).charged_to(account(1, "ann"));
    for claim in (0..200).map(claim) {
        assert_eq!(store.claim(claim).await, ClaimResult::Won);
    }
    server.kill().await;
    for claim in (0..200).map(claim) {
        store.settle(claim, Settlement::Replied(reply.clone()));
    }
    assert!((32 << 20..64 << 20).contains(&memory.used()));
    assert_eq!(store.claim(claim(0)).await, ClaimResult::Replied(reply));
    assert_eq!(store.claim(claim(199)).await, ClaimResult::Executed);
}

#[tokio::test]
async fn a_reply_with_no_room_still_stops_a_second_run() {
    let store = Store::memory(1 << 20);
    assert_eq!(store.claim(claim("large")).await, ClaimResult::Won);
    store.settle(claim("large"), Settlement::Replied(vec![0; 2 << 20].into()));
    store.flush().await;
    assert_eq!(store.claim(claim("large")).await, ClaimResult::Executed);
}

/// Each store that `open` makes is an owner of its own, as another process's would be.
async fn several_processes(open: impl Fn() -> Store) {
    let (here, there) = (open(), open());
    one_process(&here).await;
    duplicates_run_once(&here, &there).await;
    tokio::join!(
        a_dead_owners_claim_is_unknown(open(), &there),
        a_living_owners_claim_outlasts_its_window(&here, &there)
    );
}

async fn one_process(store: &Store) {
    values_swap_and_expire(store).await;
    settlements_are_remembered(store).await;
    an_abandoned_claim_frees_its_key(store).await;
    a_newer_record_is_left_alone(store).await;
}

async fn values_swap_and_expire(store: &Store) {
    let (key, empty) = (Digest::of(["value"]), Some(Bytes::new()));
    assert_eq!(store.swap(key, empty.clone(), Some(sword()), LONG).await, Ok(Swap::Found(None)));
    assert_eq!(store.swap(key, None, empty.clone(), Duration::MAX).await, Ok(Swap::Done));
    assert_eq!(store.swap(key, None, Some(sword()), LONG).await, Ok(Swap::Found(empty.clone())));
    assert_eq!(store.swap(key, empty, Some(sword()), LONG).await, Ok(Swap::Done));
    assert_eq!(store.load(key).await, Ok(Some(sword())));
    assert_eq!(store.swap(key, Some(sword()), None, LONG).await, Ok(Swap::Done));
    assert_eq!(
        store.swap(key, None, Some(sword()), Duration::from_millis(50)).await,
        Ok(Swap::Done)
    );
    eventually(async || store.load(key).await == Ok(None)).await;
    assert_eq!(store.swap(key, None, Some(sword()), LONG).await, Ok(Swap::Done));
}

async fn settlements_are_remembered(store: &Store) {
    for (settlement, result) in [
        (Settlement::Replied(sword()), ClaimResult::Replied(sword())),
        (Settlement::Executed, ClaimResult::Executed),
        (Settlement::Unknown, ClaimResult::Unknown),
        (Settlement::Released, ClaimResult::Won),
    ] {
        let claim = claim(format!("{settlement:?}"));
        let other_content = Claim { fingerprint: Digest::of(["sell"]), ..claim };
        assert_eq!(store.claim(claim).await, ClaimResult::Won);
        assert_eq!(store.claim(claim).await, ClaimResult::Running);
        assert_eq!(store.claim(other_content).await, ClaimResult::Conflict);
        store.settle(claim, settlement);
        store.flush().await;
        assert_eq!(store.claim(claim).await, result);
        assert_eq!(store.claim(other_content).await, ClaimResult::Conflict);
    }
    let brief = Claim { window: Duration::from_millis(50), ..claim("brief") };
    complete(store, brief).await;
    eventually(async || store.claim(brief).await == ClaimResult::Won).await;
}

async fn an_abandoned_claim_frees_its_key(store: &Store) {
    // Memory decides at the first poll. The others are dropped with their write on its way.
    let claim = claim("abandoned");
    let result = match store.claim(claim).now_or_never() {
        Some(result) => result,
        None => store.claim(claim).await,
    };
    assert_eq!(result, ClaimResult::Won);
}

async fn a_newer_record_is_left_alone(store: &Store) {
    let (claim, record) = (claim("newer"), Some(Bytes::from(vec![3; 100])));
    store.swap(claim.key, None, record.clone(), LONG).await.unwrap();
    assert_eq!(store.claim(claim).await, ClaimResult::Unknown);
    assert_eq!(store.load(claim.key).await, Ok(record));
}

/// Eight copies of each request race. The first winner gives up, and the second gets a reply.
async fn duplicates_run_once(here: &Store, there: &Store) {
    let race = async |name| {
        let (claim, runs) = (claim(format!("raced {name}")), std::cell::Cell::new(0));
        let copies = [here, there].repeat(4).into_iter().map(async |store| {
            let mut result = store.claim(claim).await;
            while result == ClaimResult::Running {
                result = match soon(store.wait(claim)).await {
                    ClaimResult::Absent => store.claim(claim).await,
                    settled => settled,
                };
            }
            if result == ClaimResult::Won {
                runs.set(runs.get() + 1);
                pause(5).await;
                store.settle(
                    claim,
                    if runs.get() == 1 {
                        Settlement::Released
                    } else {
                        Settlement::Replied(sword())
                    },
                );
            }
            result
        });
        let replays = join_all(copies)
            .await
            .into_iter()
            .filter(|result| *result == ClaimResult::Replied(sword()));
        assert_eq!((replays.count(), runs.get()), (6, 2));
    };
    join_all((0..20).map(race)).await;
}

async fn a_dead_owners_claim_is_unknown(doomed: Store, survivor: &Store) {
    assert_eq!(doomed.claim(claim("orphan")).await, ClaimResult::Won);
    assert_eq!(survivor.claim(claim("orphan")).await, ClaimResult::Running);
    drop(doomed);
    assert_eq!(soon(survivor.wait(claim("orphan"))).await, ClaimResult::Unknown);
    assert_eq!(survivor.claim(claim("orphan")).await, ClaimResult::Unknown);
}

async fn a_living_owners_claim_outlasts_its_window(owner: &Store, other: &Store) {
    let (slow, began) =
        (Claim { window: Duration::from_millis(1), ..claim("slow") }, Instant::now());
    assert_eq!(owner.claim(slow).await, ClaimResult::Won);
    // Longer than the lease that a claim starts with.
    while began.elapsed() < Duration::from_secs(11) {
        assert_eq!(other.claim(slow).await, ClaimResult::Running);
        pause(500).await;
    }
}
