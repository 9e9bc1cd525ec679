//! Short of memory or descriptors, the sidecar sheds new work and keeps those who are playing.

use std::process::Command;

use tokio::io::AsyncWriteExt;

use crate::support::{http::*, *};

const MIB: usize = 1 << 20;

every_mode!(a_session_past_the_cap_is_refused_until_one_leaves);

async fn start(mode: Mode) -> Rig {
    Rig::with(mode, Setup { top: "memory = '4MiB'", ..Setup::WS }).await
}

/// Sends `sent` bytes of a 4 MiB message, which the sidecar has to keep.
async fn hoard(client: &mut Socket, sent: usize) {
    let header = [&[0x82, 0xff][..], &(4 * MIB as u64).to_be_bytes(), &[0; 4]].concat();
    soon(client.stream.get_mut().write_all(&[header, vec![0; sent]].concat())).await.unwrap();
}

/// Whether a request on a new connection is turned away before it reaches the server.
pub async fn is_refused(rig: &Rig, request: hyper::Request<Body>) -> bool {
    let mut client = Client::connect(rig.sidecar.address("ws")).await;
    tokio::select! {
        answer = client.send(request) => answer.status() == 503,
        _ = rig.server.accept() => false,
    }
}

#[tokio::test]
async fn tight_memory_refuses_newcomers_and_a_full_one_ends_the_hoarder() {
    let rig = start(Mode::Solo).await;
    let (mut player, mut players_server) = rig.connect().await;
    let (mut first, mut second) = (rig.connect().await, rig.connect().await);
    hoard(&mut first.0, 7 * MIB / 2).await;
    eventually(async || is_refused(&rig, get_upgrade("/")).await).await;
    assert!(is_refused(&rig, get("/")).await);
    assert_quiet(&mut player, &mut players_server).await;

    hoard(&mut second.0, MIB).await;
    assert_eq!(second.0.recv_close().await, (1013, "tideover: overloaded".into()));
    assert_quiet(&mut player, &mut players_server).await;

    drop((first, second));
    eventually(async || !is_refused(&rig, get_upgrade("/")).await).await;
}

#[tokio::test]
async fn the_oldest_held_session_goes_first() {
    let rig = start(Mode::Quic).await;
    let (mut player, mut players_server) = rig.connect_at(rig.sidecar.address("ws"), "/").await;
    let mut held = Vec::new();
    for _ in 0..4 {
        let network = Relay::start(rig.sidecar.address("link")).await.unwrap();
        let edge = rig.start_edge(Setup::WS, network.address()).await;
        let (client, mut server) = rig.connect_at(edge.address("ws"), "/").await;
        network.stall();
        server.send("unacked, so the origin finds the link down").await;
        pause(3000).await;
        server.send_frame(Message::binary(noise(MIB - 100_000))).await;
        held.push((network, edge, client, server));
    }
    let (_, _, _, mut oldest) = held.remove(0);
    assert_eq!(oldest.recv_close().await, (1013, "tideover: overloaded".into()));
    assert_quiet(&mut player, &mut players_server).await;

    let (network, _edge, mut newest, _server) = held.pop().unwrap();
    network.resume();
    newest.recv_text().await;
    assert!(newest.recv_message().await == Some(Message::binary(noise(MIB - 100_000))));
}

#[tokio::test]
async fn a_crowd_cannot_take_the_last_descriptors() {
    let server = Server::start();
    let upstream = format!("upstream = 'ws://{}'", server.address());
    let config =
        format!("[[proxy]]\nlisten = 'ws://127.0.0.1:0'\n{upstream}\nlimits.handshake = '1h'");
    let sidecar = Sidecar::start(&config).await;
    let pid = format!("--pid={}", sidecar.pid());
    assert!(Command::new("prlimit").args([&pid, "--nofile=200"]).status().unwrap().success());
    let connect = async || {
        let client = async { Socket::connect(dial(sidecar.address("ws")).await, "ws://g/").await };
        let (client, server) =
            tokio::join!(client, async { Socket::accept(server.accept().await).await });
        (client.unwrap().0, server)
    };
    let (mut player, mut players_server) = connect().await;
    let baseline = sidecar.descriptors();

    let mut crowd = Vec::new();
    for _ in 0..300 {
        crowd.push(dial(sidecar.address("ws")).await);
    }
    assert!(Socket::connect(dial(sidecar.address("ws")).await, "ws://g/").await.is_err());
    assert!(sidecar.descriptors() < 150);
    assert_quiet(&mut player, &mut players_server).await;

    drop(crowd);
    eventually(async || sidecar.descriptors() <= baseline).await;
    connect().await;
}

async fn a_session_past_the_cap_is_refused_until_one_leaves(mode: Mode) {
    let rig = Rig::start(mode, "limits.sessions = 2").await;
    let ((mut player, mut players_server), second) = (rig.connect().await, rig.connect().await);
    let mut newcomer = Client::connect(rig.address()).await;
    assert_eq!(newcomer.send(get_upgrade("/")).await.status(), 503);
    assert!(is_refused(&rig, get_upgrade("/")).await);
    assert_quiet(&mut player, &mut players_server).await;
    drop(second);
    eventually(async || !is_refused(&rig, get_upgrade("/")).await).await;
}
