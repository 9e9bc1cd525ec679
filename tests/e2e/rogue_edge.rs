//! An edge is untrusted: one that lies or misbehaves harms nobody else.

mod wire;

use std::{fs, future::pending, time::Duration};

use futures_util::{FutureExt, future::select_all};
use tideover::{
    link::{Hello, Secret},
    net::{quic, tls},
};
use tokio::{io::AsyncReadExt, net::UdpSocket, time::timeout};

use self::wire::{NEWCOMER, Rogue, Wire};
use crate::support::*;

paired_modes!(
    only_the_secret_resumes_a_link,
    withheld_acks_fill_no_memory,
    withheld_acks_end_their_sessions_when_memory_is_short,
    a_flood_of_openings_stops_at_the_cap,
    unfinished_openings_end_their_link_when_memory_is_short,
    a_flood_of_links_stops_when_memory_is_tight,
    a_carrier_that_says_no_hello_is_closed,
    nonsense_on_a_link_harms_no_other,
);

/// A rig with a player in good standing.
struct Scene {
    rig: Rig,
    client: Socket,
    server: Socket,
    memory_before: usize,
}

impl Scene {
    async fn start(mode: Mode, top: &str, rules: &str) -> Self {
        let rig = Rig::with(mode, Setup { top, rules, ..Setup::WS }).await;
        let (client, server) = rig.connect().await;
        Self { memory_before: rig.sidecar.memory(), rig, client, server }
    }

    async fn assert_unharmed(&mut self) {
        let growth = self.rig.sidecar.memory().saturating_sub(self.memory_before);
        assert!(growth < 20 << 20, "the origin grew by {growth} bytes");
        assert_quiet(&mut self.client, &mut self.server).await;
    }
}

async fn only_the_secret_resumes_a_link(mode: Mode) {
    let mut rig = Rig::start(mode, "").await;
    rig.sidecar.env.push(("TIDEOVER_LOG", "trace"));
    rig.restart_sidecar().await;
    let edge = rig.edge.as_mut().unwrap();
    edge.env.push(("TIDEOVER_LOG", "trace"));
    edge.restart().await;
    let state = edge.path("tideover-state");
    let (mut client, mut server) = rig.connect().await;
    let mut files = fs::read_dir(state).unwrap().map(|file| file.unwrap());
    let kept = files.find(|file| file.file_name().to_string_lossy().starts_with("edge-")).unwrap();
    let secret = Secret(fs::read(kept.path()).unwrap().try_into().unwrap());

    let hello = |resume, abandon| Hello { attempt: 1000, resume, abandon, ..NEWCOMER }.encode();
    let mut nearly = secret;
    nearly.0[15] ^= 1;
    let public_name = Secret(*secret.digest().0.first_chunk().unwrap());
    let guesses = [None, Some(Secret([0; 16])), Some(nearly), Some(public_name)];
    let truncated = [&[2, 0, 100, 15], &secret.0[..15], &[0, 0]].concat().into();
    rig.network.stall();
    rig.network.cut();
    server.send("for the owner").await;
    for forgery in guesses.map(|guess| hello(guess, guess)).into_iter().chain([truncated]) {
        assert!(Wire::dial(mode, &rig).await.greet(forgery).await.unwrap() != secret);
    }
    rig.network.resume();
    assert_eq!(client.recv_text().await, "for the owner");
    assert_quiet(&mut client, &mut server).await;
    assert!(Wire::dial(mode, &rig).await.greet(hello(Some(secret), None)).await == Some(secret));

    let spellings = [
        data_encoding::HEXLOWER.encode(&secret.0),
        secret.0.map(|byte| byte.to_string()).join(", "),
        secret.0.escape_ascii().to_string(),
    ];
    for log in rig.sidecars().map(Sidecar::log) {
        assert!(!spellings.iter().any(|spelling| log.contains(spelling)));
    }
}

/// Pushes until the origin stops reading or hangs up.
async fn push_without_end(server: &mut Socket) {
    let push = Message::binary(noise(50_000));
    for _ in 0..4000 {
        let sent = timeout(Duration::from_secs(2), server.try_send(push.clone())).await;
        if !matches!(sent, Ok(Ok(()))) {
            return;
        }
    }
    panic!("the origin took all 200 MB");
}

async fn withheld_acks_fill_no_memory(mode: Mode) {
    // It looks like an outage, for which a session may queue 32 times this.
    let mut scene = Scene::start(mode, "", "hold = '1h'\nlimits.buffer = '256KiB'").await;
    let mut rogue = Rogue::open_sessions(mode, &scene.rig, 1).await;
    let mut server = rogue.accepted_by(&scene.rig).await;
    tokio::select! {
        () = push_without_end(&mut server) => (),
        () = rogue.wire.swallow().then(|()| pending()) => (),
    }
    scene.assert_unharmed().await;
}

async fn withheld_acks_end_their_sessions_when_memory_is_short(mode: Mode) {
    const SESSIONS: usize = 40;
    let mut scene = Scene::start(mode, "memory = '4MiB'", "hold = '1h'").await;
    let mut rogue = Rogue::open_sessions(mode, &scene.rig, SESSIONS).await;
    let mut servers = Vec::new();
    for _ in 0..SESSIONS {
        servers.push(rogue.accepted_by(&scene.rig).await);
    }
    for server in &mut servers {
        // The origin may have hung up already.
        let _ = soon(server.try_send(Message::binary(noise(900_000)))).await;
    }
    // Four of them are as much as the origin has room for.
    while servers.len() > 4 {
        let closes = servers.iter_mut().map(|server| server.recv_close().boxed_local());
        let (close, ended, _) = select_all(closes).await;
        assert_eq!(close, (1013, "tideover: overloaded".into()));
        servers.swap_remove(ended);
    }
    scene.assert_unharmed().await;
}

async fn a_flood_of_openings_stops_at_the_cap(mode: Mode) {
    let mut scene = Scene::start(mode, "", "limits = { sessions_per_link = 3 }").await;
    let mut rogue = Rogue::open_sessions(mode, &scene.rig, 20_000).await;
    let mut admitted = Vec::new();
    for _ in 0..3 {
        admitted.push(rogue.accepted_by(&scene.rig).await);
    }
    let _ = timeout(Duration::from_secs(2), rogue.behave()).await;
    scene.rig.server.assert_no_new_connection();
    scene.assert_unharmed().await;
}

async fn unfinished_openings_end_their_link_when_memory_is_short(mode: Mode) {
    let mut scene = Scene::start(mode, "memory = '2MiB'", "hold = '1h'").await;
    let mut wire = Wire::dial(mode, &scene.rig).await;
    wire.greet(NEWCOMER.encode()).await.unwrap();
    // 16 MB of fragments, whose first ones never come.
    'flood: for channel in 0..127 {
        for place in 1..127 {
            wire.send([&[0x82, 0, 0x67, channel, place], &[0; 1000][..]].concat()).await;
            if wire.swallow().now_or_never().is_some() {
                break 'flood;
            }
        }
    }
    scene.rig.sidecar.wait_for_log("a link is closed to free its memory").await;
    scene.assert_unharmed().await;
    scene.rig.connect().await;
}

async fn a_flood_of_links_stops_when_memory_is_tight(mode: Mode) {
    let mut scene = Scene::start(mode, "memory = '1MiB'", "hold = '1h'").await;
    let mut links = Vec::new();
    loop {
        let mut wire = Wire::dial(mode, &scene.rig).await;
        if wire.greet(NEWCOMER.encode()).await.is_none() {
            break;
        }
        links.push(wire);
        assert!(links.len() < 32, "the origin takes links without end");
    }
    scene.assert_unharmed().await;
}

async fn a_carrier_that_says_no_hello_is_closed(mode: Mode) {
    let mut scene = Scene::start(mode, "", "limits.handshake = '4s'").await;
    let mut before_tls = dial(scene.rig.sidecar.address("link")).await;
    let mut after_tls = Wire::dial(mode, &scene.rig).await;
    scene.assert_unharmed().await;
    assert_eq!(soon(after_tls.recv()).await, None);
    assert_eq!(soon(before_tls.read(&mut [0])).await.unwrap(), 0);
    scene.assert_unharmed().await;
}

#[tokio::test]
async fn idle_handshakes_make_way_for_a_player_who_resumes() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let mut scene = Scene::start(Mode::Fallback, "", "limits.handshake = '1h'").await;
    let mut idlers = Vec::new();
    for _ in 0..1500 {
        idlers.push(dial(scene.rig.sidecar.address("link")).await);
    }
    scene.rig.network.cut();
    scene.assert_unharmed().await;
    assert_eq!(soon(idlers[0].read(&mut [0])).await.unwrap(), 0);
    assert!(scene.rig.sidecar.descriptors() < 1100);
}

/// As when an edge gives a dial up just as an outage ends.
#[tokio::test]
async fn dials_of_which_only_the_close_arrives_leave_nothing_behind() {
    let mut scene = Scene::start(Mode::Quic, "", "").await;
    let trust = tls::client_config(Some(&scene.rig.sidecar.path("cert.pem")), None).unwrap();
    let mut packet = [0; 1500];
    for count in 0..2000 {
        let relay = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        tokio::select! {
            _ = quic::connect(&trust, "origin", relay.local_addr().unwrap()) => panic!("no dial"),
            _lost = relay.recv(&mut packet) => (),
        }
        let length = soon(relay.recv(&mut packet)).await.unwrap();
        relay.send_to(&packet[..length], scene.rig.sidecar.address("link")).await.unwrap();
        // Slowly enough that the origin takes each one.
        if count % 20 == 0 {
            assert_quiet(&mut scene.client, &mut scene.server).await;
        }
    }
    scene.assert_unharmed().await;
}

async fn nonsense_on_a_link_harms_no_other(mode: Mode) {
    let mut scene = Scene::start(mode, "", "").await;
    let mut rogue = Rogue::open_sessions(mode, &scene.rig, 1).await;
    let _server = rogue.accepted_by(&scene.rig).await;
    for (number, junk) in noise(100_000).chunks(37).enumerate() {
        rogue.wire.send([&[0x81, number as u8 & 0x7f], junk].concat()).await;
    }
    scene.assert_unharmed().await;
}
