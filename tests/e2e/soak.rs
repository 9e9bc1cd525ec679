//! Players come and go through one fault and upgrade after another, and memory and descriptors stay flat.
//!
//! The suite runs a short form. For the long one:
//! `SOAK=20m cargo test --test e2e soak -- --nocapture`

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use crate::support::{http::*, *};

const RULES: &str = "
    protocol = 'json-rpc'
    compress = true
    player = { query = 'token' }
    route = [
        { match = 'buy', dedup = { by = 'content', window = '20s' }, rate = '9/s' },
        { match = 'slow', timeout = '50ms' },
    ]";
const PLAYERS: usize = 12;
/// Enough rounds to meet each fault in each quarter of the run.
const MIN_ROUNDS: usize = 6 * FAULTS.len();
/// Each with how far it may rise and still be flat.
const GAUGES: [(&str, usize); 4] = [
    ("the origin's memory", 1 << 20),
    ("the origin's descriptors", 8),
    ("the edge's memory", 1 << 20),
    ("the edge's descriptors", 8),
];
const FAULTS: [fn(&Relay); 4] = [
    Relay::cut,
    |network| network.lose(0.2),
    |network| network.resume_from(Ipv4Addr::new(127, 0, 0, rand::random_range(2..200))),
    |network| network.lose(0.0),
];
/// If UDP were blocked more often, the edge would stop trusting it and stay on TCP.
const UDP_BLOCK_GAP: Duration = Duration::from_secs(15);

#[tokio::test]
async fn memory_and_descriptors_stay_flat() {
    let length = std::env::var("SOAK").map(|text| humantime::parse_duration(&text).unwrap());
    let (start, length) = (Instant::now(), length.unwrap_or(Duration::ZERO));
    let rig = Rig::start(Mode::Quic, RULES).await;
    let (mut samples, mut next_block) = (Vec::new(), Instant::now());
    while samples.len() < MIN_ROUNDS || start.elapsed() < length {
        let blocks_udp = Instant::now() >= next_block;
        rig.network.block_udp(blocks_udp);
        // An upgrade would hide a leak, so there is none after the first quarter.
        let is_early = samples.len() < MIN_ROUNDS / 4 || start.elapsed() < length / 4;
        let upgrades = is_early && samples.len().is_multiple_of(FAULTS.len() + 1);
        play_round(&rig, samples.len(), upgrades).await;
        if blocks_udp {
            next_block = Instant::now() + UDP_BLOCK_GAP;
        }
        let use_of = |sidecar: &Sidecar| [sidecar.memory(), sidecar.descriptors()];
        samples.push(rig.sidecars().flat_map(use_of).collect::<Vec<_>>());
    }

    let processes = rig.sidecar.successors();
    let (_, replaced) = processes.split_last().unwrap();
    eventually(async || !replaced.iter().any(|&pid| rig.sidecar.runs(pid))).await;

    let (sessions, upgrades) = (samples.len() * PLAYERS, processes.len());
    println!("{sessions} sessions and {upgrades} upgrades; the median in each quarter of the run:");
    let mut grown = Vec::new();
    for (column, (gauge, slack)) in GAUGES.into_iter().enumerate() {
        let quarters = samples.chunks_exact(samples.len() / 4);
        let median = |quarter: &[Vec<usize>]| {
            let mut values: Vec<_> = quarter.iter().map(|sample| sample[column]).collect();
            *values.select_nth_unstable(quarter.len() / 2).1
        };
        let medians: Vec<_> = quarters.map(median).collect();
        println!("{gauge}: {medians:?}");
        grown.extend((medians[3] > medians[1] + slack).then_some(gauge));
    }
    assert!(grown.is_empty(), "{grown:?} grew");
}

/// Half of the players come by the edge and half straight to the origin; half have a token.
async fn play_round(rig: &Rig, round: usize, upgrades: bool) {
    let mut sessions = Vec::new();
    for player in 0..PLAYERS {
        let entrance = if player % 2 == 0 { rig.address() } else { rig.sidecar.address("ws") };
        let token = if player % 4 < 2 { format!("{round}-{player}") } else { String::new() };
        sessions.push(rig.connect_at(entrance, &format!("/?token={token}")).await);
    }
    fetch_once(rig).await;
    if upgrades {
        rig.sidecar.upgrade().await;
    }

    rig.network.stall();
    for (client, _) in &mut sessions {
        client.send(request(1, "buy")).await;
        client.send(request(2, "buy")).await;
    }
    pause(200).await;
    FAULTS[round % FAULTS.len()](&rig.network);
    rig.network.resume();

    for (client, server) in &mut sessions {
        assert_eq!(server.recv().await, request(1, "buy"));
        server.send(reply(1, "sword")).await;
        assert_eq!(client.recv_sorted(2).await, [reply(1, "sword"), reply(2, "sword")]);
        assert_runs(client, server, request(3, "load"), &"x".repeat(10_000)).await;
        client.send(request(4, "slow")).await;
    }
    for (player, (mut client, mut server)) in sessions.into_iter().enumerate() {
        assert_eq!(client.recv().await["error"]["data"]["reason"], "timeout");
        // The third way to leave is that both ends just vanish.
        match player / 4 {
            0 => client.close(1000, "").await,
            1 => server.close(4400, "kicked").await,
            _ => (),
        }
    }
}

async fn fetch_once(rig: &Rig) {
    let mut client = Client::connect(rig.address()).await;
    let answer = client.start(get("/news")).await;
    let mut server = Connection::serve(rig.server.accept().await);
    let mut news = response(200, body("none"));
    news.headers_mut().insert("connection", "close".parse().unwrap());
    server.next().await.unwrap().respond(news);
    assert_eq!(read(answer.await.unwrap().body_mut()).await, "none");
}
