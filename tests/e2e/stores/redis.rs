//! Redis going away and coming back, and URLs that are wrong.

use super::*;
use crate::support::{
    redis::{Guard, PASSWORD, Redis},
    *,
};

#[tokio::test]
async fn a_claim_that_timed_out_and_then_landed_does_not_poison_its_key() {
    let server = Redis::start("").await;
    let (here, there) =
        (Store::redis(&server.url()).unwrap(), Store::redis(&server.url()).unwrap());
    complete(&here, claim("first")).await;
    server.signal("STOP").await;
    assert_eq!(here.claim(claim("late")).await, ClaimResult::Unavailable);
    server.signal("CONT").await;
    soon(here.flush()).await;
    eventually(async || there.load(claim("late").key).await.is_ok()).await;
    assert_eq!(there.claim(claim("late")).await, ClaimResult::Won);
}

#[tokio::test]
async fn a_settlement_waits_out_a_restart() {
    let mut server = Redis::start("appendonly yes").await;
    let store = Store::redis(&server.url()).unwrap();
    assert_eq!(store.claim(claim("running")).await, ClaimResult::Won);
    server.kill().await;
    assert_eq!(store.claim(claim("refused")).await, ClaimResult::Unavailable);
    store.settle(claim("running"), Settlement::Replied(sword()));
    assert_eq!(store.claim(claim("running")).await, ClaimResult::Replied(sword()));
    server.revive().await;
    soon(store.flush()).await;
    assert_eq!(store.claim(claim("running")).await, ClaimResult::Replied(sword()));
    assert_eq!(store.claim(claim("refused")).await, ClaimResult::Won);
}

#[tokio::test]
async fn a_running_claim_that_was_lost_in_an_outage_is_put_back() {
    let mut server = Redis::start("").await;
    let (here, there) =
        (Store::redis(&server.url()).unwrap(), Store::redis(&server.url()).unwrap());
    assert_eq!(here.claim(claim("slow")).await, ClaimResult::Won);
    server.kill().await;
    server.revive().await;
    eventually(async || there.load(claim("slow").key).await.is_ok_and(|it| it.is_some())).await;
    eventually(async || there.claim(claim("slow")).await == ClaimResult::Running).await;
}

#[tokio::test]
async fn a_sentinel_failover_is_followed() {
    let ([mut primary, replica, _sentinel], url) = Redis::with_sentinel(&Guard::default()).await;
    let store = Store::redis(&url).unwrap();
    complete(&store, claim("before")).await;
    let reader = Store::redis(&replica.url()).unwrap();
    let record = store.load(claim("before").key).await;
    eventually(async || reader.load(claim("before").key).await == record).await;
    primary.kill().await;
    eventually(async || store.claim(claim("after")).await == ClaimResult::Won).await;
    assert_eq!(store.claim(claim("before")).await, ClaimResult::Replied(sword()));
}

/// Left alone, the old primary would take writes until the sentinel turns it into a replica.
#[tokio::test]
async fn a_primary_that_was_replaced_is_left_while_it_still_answers() {
    let ([old, new, sentinel], url) = Redis::with_sentinel(&Guard::default()).await;
    let store = Store::redis(&url).unwrap();
    complete(&store, claim("before")).await;
    old.ask("ACL SETUSER default -replicaof -slaveof -client|kill").await;
    sentinel.wait_for("SENTINEL FAILOVER game", "OK").await;
    new.wait_for("ROLE", "master").await;
    let (reader, mut number) = (Store::redis(&new.url()).unwrap(), 0);
    eventually(async || {
        number += 1;
        store.claim(claim(number)).await;
        reader.load(claim(number).key).await.is_ok_and(|record| record.is_some())
    })
    .await;
    assert!(old.ask("ROLE").await.starts_with("master"));
}

#[tokio::test]
async fn a_cluster_failover_is_followed_after_a_crash() {
    a_cluster_failover_is_followed("KILL", Guard::strict()).await;
}

/// A stopped node, like a machine that has vanished, closes no connection.
#[tokio::test]
async fn a_cluster_failover_is_followed_after_silence() {
    a_cluster_failover_is_followed("STOP", Guard::default()).await;
}

async fn a_cluster_failover_is_followed(signal: &str, guard: Guard) {
    let (nodes, url) = Redis::cluster(&guard).await;
    let (replica, store) = (nodes[0].add_replica(&nodes).await, Store::redis(&url).unwrap());
    let claims = |when| (0..30).map(move |number| claim(format!("{when} {number}")));
    for claim in claims("before") {
        complete(&store, claim).await;
    }
    replica.wait_for("DBSIZE", &nodes[0].ask("DBSIZE").await).await;
    for node in nodes.iter().chain([&replica]) {
        node.ask("CONFIG SET cluster-node-timeout 3000").await;
    }
    nodes[0].signal(signal).await;
    replica.wait_for("ROLE", "master").await;
    for (before, after) in claims("before").zip(claims("after")) {
        eventually(async || store.claim(after).await == ClaimResult::Won).await;
        eventually(async || store.claim(before).await == ClaimResult::Replied(sword())).await;
    }
}

#[tokio::test]
async fn a_cluster_is_found_again_after_all_of_it_restarts() {
    let (mut nodes, url) = Redis::cluster(&Guard::default()).await;
    let store = Store::redis(&url).unwrap();
    complete(&store, claim("before")).await;
    for node in &mut nodes {
        node.kill().await;
    }
    assert_eq!(store.claim(claim("after")).await, ClaimResult::Unavailable);
    for node in &mut nodes {
        node.revive().await;
    }
    eventually(async || store.claim(claim("after")).await == ClaimResult::Won).await;
}

#[tokio::test]
async fn a_wrong_password_or_certificate_is_never_ready() {
    let (plain, secure) = (Redis::start("").await, Redis::guarded(&Guard::strict(), "").await);
    let untrusted = secure.url().split_once('?').unwrap().0.to_owned();
    let anonymous = secure.url().split_once("&cert").unwrap().0.to_owned();
    for (url, cause) in [
        (plain.url().replace(PASSWORD, "hunter3"), "WRONGPASS"),
        (untrusted, "certificate"),
        (anonymous, "`cert` and `key`"),
    ] {
        let store = Store::redis(&url).unwrap();
        eventually(async || {
            let error = store.load(claim("any").key).await.unwrap_err().to_string();
            assert!(!error.contains("hunter"), "{error}");
            error.contains(cause)
        })
        .await;
        assert!(!store.is_ready());
    }
}

#[tokio::test]
async fn a_read_replica_or_one_node_of_a_cluster_is_never_ready() {
    let primary = Redis::start("").await;
    let replica = Redis::start(&format!("replicaof 127.0.0.1 {}", primary.port)).await;
    replica.wait_for("INFO replication", "link_status:up").await;
    let (nodes, _) = Redis::cluster(&Guard::default()).await;
    for (url, cause) in [(replica.url(), "read replica"), (nodes[0].url(), "redis+cluster://")] {
        let store = Store::redis(&url).unwrap();
        let write = async || store.swap(claim("any").key, None, Some(sword()), LONG).await;
        eventually(async || write().await.unwrap_err().to_string().contains(cause)).await;
        let _ = store.load(claim("any").key).await;
        assert!(!store.is_ready());
    }
}

#[test]
fn a_bad_url_is_explained_without_its_password() {
    for (url, cause) in [
        ("redis://:hunter/2@localhost", "percent-encode"),
        ("redis://user:hunter2", "port"),
        ("redis://:hunter2@localhost/one", "database"),
        ("redis://:hunter2@localhost:1,localhost:2", "several hosts"),
        ("redis+sentinel://:hunter2@localhost", "name the primary"),
        ("redis+ring://:hunter2@localhost", "scheme"),
        ("redis://localhost?hunter2", "options"),
        ("rediss://:hunter2@localhost?trust=missing.pem", "cannot read"),
    ] {
        let error = Store::redis(url).err().expect(url).to_string();
        assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
    }
}
