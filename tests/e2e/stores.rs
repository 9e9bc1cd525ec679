//! The store through its own interface: one suite over every kind, then each kind's own faults.

mod redis;
mod sqlite;
mod suite;

use std::time::Duration;

use bytes::Bytes;
use tideover::{
    message::{Claim, ClaimResult, Digest, Settlement},
    store::Store,
};

const LONG: Duration = Duration::from_secs(600);

fn claim(name: impl ToString) -> Claim {
    Claim { key: Digest::of([name.to_string()]), fingerprint: Digest::of(["buy"]), window: LONG }
}

fn sword() -> Bytes {
    Bytes::from_static(b"a sword\0\xff")
}

/// Runs a request to its end, as a session would.
async fn complete(store: &Store, claim: Claim) {
    assert_eq!(store.claim(claim).await, ClaimResult::Won);
    store.settle(claim, Settlement::Replied(sword()));
    store.flush().await;
}

/// Stores large replies until a claim is refused, and returns how many went in.
async fn fill(store: &Store, window: Duration) -> usize {
    for count in 0..10_000 {
        let claim = Claim { window, ..claim(format!("filler {count}")) };
        match store.claim(claim).await {
            ClaimResult::Won => store.settle(claim, Settlement::Replied(vec![7; 8000].into())),
            ClaimResult::Unavailable => return count,
            other => panic!("{other:?}"),
        }
        store.flush().await;
    }
    panic!("the store has no limit");
}
