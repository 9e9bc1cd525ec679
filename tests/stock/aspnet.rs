//! SignalR against the real ASP.NET Core server. `scripts/test-aspnet` builds it, and runs these.

use crate::{sizes, support::*, transcripts};

const PROTOCOL: &str = "protocol = 'signalr'";

fn clients() -> [Value; 2] {
    assert!(std::env::var_os("TIDEOVER_HUB").is_some(), "run scripts/test-aspnet");
    [json!({}), json!({ "messagepack": true })]
}

#[tokio::test]
#[ignore = "scripts/test-aspnet runs it"]
async fn it_plays_as_it_does_directly() {
    let [json, messagepack] = clients().map(|it| transcripts::compare("aspnet", PROTOCOL, it));
    tokio::join!(json, messagepack);
}

#[tokio::test]
#[ignore = "scripts/test-aspnet runs it"]
async fn rules_hold() {
    sizes::rules_hold("aspnet", PROTOCOL, &clients()).await;
}
