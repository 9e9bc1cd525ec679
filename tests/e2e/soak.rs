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
/// Each with how far it may rise in a quarter of the run and still be flat.
const GAUGES: [(&str, usize); 4] = [
    ("the origin's memory", 1 << 19),
    ("the origin's descriptors", 4),
    ("the edge's memory", 1 << 19),
    ("the edge's descriptors", 4),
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
    let length = length.unwrap_or(Duration::ZERO);
    let rig = Rig::start(Mode::Quic, RULES).await;
    // An upgrade would hide a leak, so they come first, and the last process is measured.
    let rounds = play_through_upgrades(&rig, length / 5).await;
    let end = Instant::now() + length * 4 / 5;
    let (mut samples, mut next_block) = (Vec::new(), Instant::now());
    while samples.len() < MIN_ROUNDS || Instant::now() < end {
        let blocks_udp = Instant::now() >= next_block;
        rig.network.block_udp(blocks_udp);
        play_round(&rig, rounds + samples.len(), async {}).await;
        if blocks_udp {
            return_to_udp(&rig).await;
            next_block = Instant::now() + UDP_BLOCK_GAP;
        }
        let use_of = |sidecar: &Sidecar| [sidecar.memory(), sidecar.descriptors()];
        samples.push(rig.sidecars().flat_map(use_of).collect::<Vec<_>>());
    }

    println!("{} sessions and {rounds} upgrades", (rounds + samples.len()) * PLAYERS);
    println!("the median in each quarter of the rest of the run:");
    let mut grown = Vec::new();
    for (column, (gauge, slack)) in GAUGES.into_iter().enumerate() {
        let quarters = samples.chunks_exact(samples.len() / 4);
        let median = |quarter: &[Vec<usize>]| {
            let mut values: Vec<_> = quarter.iter().map(|sample| sample[column]).collect();
            *values.select_nth_unstable(quarter.len() / 2).1
        };
        let medians: Vec<_> = quarters.map(median).collect();
        println!("{gauge}: {medians:?}");
        // A leak grows in every quarter, unlike a buffer that is first used late.
        if medians[1..].windows(2).all(|pair| pair[1] > pair[0] + slack) {
            grown.push(gauge);
        }
    }
    assert!(grown.is_empty(), "{grown:?} grew");
}

/// The faults cut TCP more often than the edge tries UDP, so it would never return by itself.
async fn return_to_udp(rig: &Rig) {
    rig.network.block_udp(false);
    let (edge, _session) = (rig.edge.as_ref().unwrap(), rig.connect().await);
    let is_on_udp = |log: String| log.rfind("over udp") > log.rfind("over tcp");
    eventually(async || is_on_udp(edge.log())).await;
}

/// Upgrades the origin in the middle of each round, and gives the number of rounds.
async fn play_through_upgrades(rig: &Rig, length: Duration) -> usize {
    let (end, mut rounds) = (Instant::now() + length, 0);
    while rounds < FAULTS.len() || Instant::now() < end {
        play_round(rig, rounds, async { _ = rig.sidecar.upgrade().await }).await;
        rounds += 1;
    }
    let replaced = &rig.sidecar.successors()[..rounds - 1];
    eventually(async || !replaced.iter().any(|&pid| rig.sidecar.runs(pid))).await;
    rounds
}

/// Half of the players come by the edge and half straight to the origin; half have a token.
async fn play_round(rig: &Rig, round: usize, once_connected: impl Future<Output = ()>) {
    let mut sessions = Vec::new();
    for player in 0..PLAYERS {
        let entrance = if player % 2 == 0 { rig.address() } else { rig.sidecar.address("ws") };
        let token = if player % 4 < 2 { format!("{round}-{player}") } else { String::new() };
        sessions.push(rig.connect_at(entrance, &format!("/?token={token}")).await);
    }
    fetch_once(rig).await;
    once_connected.await;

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
