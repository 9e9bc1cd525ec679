//! A crowd that loses its server does not bury it in retries.

use std::{collections::HashSet, time::Instant};

use futures_util::future::join_all;

use crate::support::*;

every_mode!(retries_stay_spread_out_and_within_the_budget);

const CROWD: usize = 500;

async fn retries_stay_spread_out_and_within_the_budget(mode: Mode) {
    // A server that hangs up during the TLS handshake has failed to connect, and can count.
    let identity = Identity::generate().await;
    let rules = &format!(
        "tls.trust = {}
        retry = {{ tries = 4, first = '3s', cap = '3s' }}
        limits.connect = '1min'
        limits.sessions_per_link = {CROWD}",
        identity.quoted("cert.pem"),
    );
    let rig = Rig::with(mode, Setup { upstream: "wss", rules, ..Setup::WS }).await;
    let entrance = rig.edge.as_ref().unwrap_or(&rig.sidecar).address("ws");

    let started = Instant::now();
    let mut attempts = Vec::new();
    let server = async {
        loop {
            rig.server.accept_whenever().await;
            attempts.push(started.elapsed());
        }
    };
    let crowd = join_all((0..CROWD).map(async |_| {
        let mut client = http::Client::connect(entrance).await;
        assert_eq!(client.send(http::get_upgrade("/")).await.status(), 503);
    }));
    tokio::select! {
        _ = crowd => (),
        () = server => (),
    }

    // A fifth of the first tries, and a floor of 100 at once and 20 a second.
    let budget = CROWD / 5 + 100 + (20.0 * started.elapsed().as_secs_f64()) as usize;
    let retries = &attempts[CROWD..];
    assert!((100..=budget).contains(&retries.len()), "{} retries of {budget}", retries.len());
    // Without jitter they would come in three waves.
    let moments: HashSet<_> = retries.iter().map(|at| at.as_millis() / 50).collect();
    assert!(moments.len() > 8, "retries came at only {} moments", moments.len());
}
