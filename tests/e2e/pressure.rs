//! Short of memory or descriptors, the sidecar sheds new work and keeps those who are playing.

use std::{pin::pin, process::Command};

use futures_util::future::select_all;
use tokio::{io::AsyncWriteExt, net::TcpSocket};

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
async fn a_hoarder_makes_way_for_a_newcomer_and_for_a_smaller_user() {
    let rig = Rig::with(Mode::Solo, Setup { top: "memory = '8MiB'", ..Setup::WS }).await;
    let (mut player, mut players_server) = rig.connect().await;
    let mut hoarders = Vec::new();
    for _ in 0..8 {
        let (mut client, server) = rig.connect().await;
        hoard(&mut client, 2 * MIB).await;
        hoarders.push((client, server));
    }
    assert!(!is_refused(&rig, get("/")).await);
    let closes = hoarders.iter_mut().map(|(client, _)| Box::pin(client.recv_close()));
    assert_eq!(select_all(closes).await.0, (1013, "tideover: overloaded".into()));

    player.send_frame(Message::binary(noise(MIB / 2))).await;
    assert!(players_server.recv_message().await == Some(Message::binary(noise(MIB / 2))));
}

#[tokio::test]
async fn a_half_sent_message_on_a_byte_stream_counts_too() {
    let server = Server::start();
    let config = format!(
        "memory = '2MiB'\n[[proxy]]\nlisten = 'tcp://127.0.0.1:0'\nupstream = 'tcp://{}'\n\
         protocol = {{ preset = 'json-rpc', delimiter = \"\\n\" }}",
        server.address()
    );
    let sidecar = Sidecar::start(&config).await;
    let mut client = dial(sidecar.address("tcp")).await;
    // The sidecar may hang up before it has taken all of it.
    let _ = soon(client.write_all(&vec![b' '; 3 * MIB])).await;
    assert!(sidecar.wait_for_log("session ended").await.contains("overloaded"));
}

/// Asks for a WebSocket from one of the machine's loopback addresses.
async fn join_from(rig: &Rig, host: u8) -> Option<(Socket, Socket)> {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, host], 0).into()).unwrap();
    let stream = socket.connect(rig.sidecar.address("ws")).await.unwrap();
    let mut client = pin!(Socket::connect(stream, "ws://game/"));
    tokio::select! {
        refused = &mut client => refused.ok().map(|_| unreachable!("the server has not answered")),
        server = rig.server.accept() => {
            let (client, server) = tokio::join!(client, Socket::accept(server));
            Some((client.unwrap().0, server))
        }
    }
}

#[tokio::test]
async fn one_address_cannot_take_the_last_memory_sessions_or_connections() {
    for (top, rules) in
        [("memory = '2MiB'", ""), ("", "limits.sessions = 64"), ("", "limits.connections = 64")]
    {
        let rig = Rig::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await;
        let mut crowd = Vec::new();
        while let Some(session) = join_from(&rig, 2).await {
            crowd.push(session);
        }
        assert!(crowd.len() >= 60, "{top}{rules}: only {} joined", crowd.len());
        // The connection that was refused counts until it has closed.
        eventually(async || join_from(&rig, 3).await.is_some()).await;
        assert!(join_from(&rig, 2).await.is_none(), "{top}{rules}");
    }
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
    // As a balancer, the crowd's address may go on until the descriptors run out.
    let config = format!(
        "admin.listen = '127.0.0.1:0'\n[[proxy]]\nlisten = 'ws://127.0.0.1:0'\n{upstream}\nlimits.handshake = '1h'\ntrusted = ['127.0.0.1']"
    );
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
    let mut probe = Client::connect(sidecar.admin_address().await).await;
    assert_eq!(probe.send(get("/healthz")).await.status(), 200);
    sidecar.wait_for_log("raise the limit on open files").await;
    assert_quiet(&mut player, &mut players_server).await;

    drop((crowd, probe));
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
