//! The log never holds up traffic, and no client can flood it.

use std::{net::SocketAddr, process::Stdio};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::support::{
    http::{Client, get, read},
    *,
};

async fn connect(address: SocketAddr, server: &Server) -> (Socket, Socket) {
    let client = async { Socket::connect(dial(address).await, "ws://game/").await.unwrap().0 };
    tokio::join!(client, async { Socket::accept(server.accept().await).await })
}

/// Has the sidecar end a session, which it logs.
async fn spoil_a_session(address: SocketAddr, server: &Server) {
    let (mut client, _server) = connect(address, server).await;
    let unknown_opcode = [0x83, 0x80, 0, 0, 0, 0];
    client.stream.get_mut().write_all(&unknown_opcode).await.unwrap();
    soon(client.stream.get_mut().read_u8()).await.unwrap();
}

#[tokio::test]
async fn traffic_flows_while_nobody_reads_the_log() {
    let (folder, server) = (TempDir::new().unwrap(), Server::start());
    let config = format!(
        "state = 'memory'\n[[proxy]]\nlisten = 'ws://127.0.0.1:0'\nupstream = 'ws://{}'\n\
         protocol = 'json-rpc'\nroute = [{{ match = '*', timeout = '10ms' }}]",
        server.address()
    );
    std::fs::write(folder.path().join("tideover.toml"), config).unwrap();
    let mut child = tideover(folder.path()).arg("run").stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    let line = soon(log.next_line()).await.unwrap().unwrap();
    let address: SocketAddr = line.split_once("ws://").unwrap().1.parse().unwrap();

    // Each request times out and is logged as a dead letter, which makes more than a pipe holds.
    let (mut client, _server) = connect(address, &server).await;
    for id in 0..500 {
        client.send(request(id, &"x".repeat(200))).await;
        client.recv_text().await;
    }
    send_signal(child.id().unwrap(), "TERM").await;
    assert!(soon(child.wait()).await.unwrap().success());
}

#[tokio::test]
async fn one_address_gets_a_limited_number_of_lines() {
    let rig =
        Rig::with(Mode::Solo, Setup { top: "admin.listen = '127.0.0.1:0'", ..Setup::WS }).await;
    for _ in 0..150 {
        spoil_a_session(rig.address(), &rig.server).await;
    }
    let mut admin = Client::connect(rig.sidecar.admin_address().await).await;
    eventually(async || {
        let metrics = read(admin.send(get("/metrics")).await.body_mut()).await;
        String::from_utf8_lossy(&metrics).contains(r#"log_dropped_total{cause="rate"} 50"#)
    })
    .await;
    eventually(async || rig.sidecar.log().matches("session ended").count() == 100).await;
}
