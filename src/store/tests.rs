use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::message::{Claim, ClaimResult, Settlement};

fn claim(name: &str) -> Claim {
    Claim {
        key: Digest::of([name]),
        fingerprint: Digest::of(["buy"]),
        window: Duration::from_secs(600),
    }
}

#[tokio::test]
async fn a_waiter_gets_the_reply_or_the_released_claim() {
    let store = Store::memory();
    let reply = Bytes::from("sword");
    assert_eq!(store.claim(claim("a")).await, ClaimResult::Won);
    assert_eq!(store.claim(claim("a")).await, ClaimResult::Running);
    let (result, ()) = tokio::join!(store.wait(claim("a")), async {
        store.settle(claim("a"), Settlement::Released)
    });
    assert_eq!(result, ClaimResult::Won);
    let settle = async { store.settle(claim("a"), Settlement::Replied(reply.clone())) };
    assert_eq!(tokio::join!(store.wait(claim("a")), settle).0, ClaimResult::Replied(reply.clone()));
    store.flush().await;
    let other = store.clone();
    assert_eq!(
        tokio::spawn(async move { other.wait(claim("a")).await }).await.unwrap(),
        ClaimResult::Replied(reply)
    );
    assert_eq!(
        store.claim(Claim { fingerprint: Digest::of(["sell"]), ..claim("a") }).await,
        ClaimResult::Conflict
    );
}
