//! The six promises of `docs/guarantees.md`, held against whole deployments: players, edges, links,
//! the origin, a store and a server. Each seed picks the features and the faults; then the faults
//! stop, and everything must settle.

mod alarm;
mod features;
mod judge;
mod player;
mod plug;
mod runtime;
mod scenario;
mod server;
mod socket;
mod store;
mod streams;
mod words;

use std::panic::catch_unwind;

use self::scenario::{Sabotage, Scenario};
use crate::for_each_seed;

#[test]
fn the_promises_hold_through_any_faults() {
    for_each_seed(100, |seed| drop(Scenario::new(seed, None).play()));
}

#[test]
fn the_promises_hold_for_seeds_that_once_broke_them() {
    for seed in [2085, 2504, 3009, 8206, 14106, 42908] {
        Scenario::new(seed, None).play();
    }
}

/// A simulation that never got as far as a replay or a resume would pass too.
#[test]
fn the_seeds_reach_every_mechanism() {
    let mut unseen = vec![
        "replied",
        "replayed",
        "timeout",
        "rate_limited",
        "upstream_unavailable",
        "store_unavailable",
        "wrong_sequence",
        "stale_balance",
        "busy",
        "conflict",
        "already_executed",
        "overloaded",
        "shutting_down",
        "rejected",
        "resent",
        "outbox outlived its session",
        "link resumed",
        "client returned",
        "server dialled again",
    ];
    let has_seen_all = (0..500).any(|seed| {
        let seen = Scenario::new(seed, None).play();
        unseen.retain(|event| !seen.contains(event));
        unseen.is_empty()
    });
    assert!(has_seen_all, "no seed reached: {unseen:?}");
}

#[test]
fn a_broken_mechanism_is_caught() {
    for (sabotage, promise) in [
        (Sabotage::StoreForgets, "promise 2"),
        (Sabotage::LinkLeaks, "promise 3"),
        (Sabotage::TimerStops, "promise 1"),
    ] {
        let complaint = |seed| catch_unwind(|| Scenario::new(seed, Some(sabotage)).play()).err();
        let is_about_it = |text: &String| text.starts_with(promise);
        let mut complaints = (0..40).filter_map(complaint);
        assert!(complaints.any(|it| it.downcast_ref().is_some_and(is_about_it)), "{sabotage:?}");
    }
}
