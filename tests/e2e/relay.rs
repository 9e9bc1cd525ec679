//! The relay's faults are real, or the tests and the demo that lean on it prove nothing.

use std::{io::ErrorKind, net::Ipv4Addr};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UdpSocket,
};

use crate::support::*;

const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

#[tokio::test]
async fn a_stall_keeps_bytes_and_a_cut_loses_them() {
    let server = Server::start();
    let relay = Relay::start(server.address()).await.unwrap();
    let mut client = dial(relay.address()).await;
    let mut accepted = server.accept().await;

    relay.stall();
    client.write_u8(1).await.unwrap();
    pause(50).await;
    assert_eq!(relay.traffic().tcp, 0);
    relay.resume();
    assert_eq!(soon(accepted.read_u8()).await.unwrap(), 1);

    relay.stall();
    client.write_u8(2).await.unwrap();
    relay.cut();
    relay.resume();
    for mut end in [client, accepted] {
        assert_eq!(soon(end.read_u8()).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

#[tokio::test]
async fn a_new_address_leaves_old_connections_open_and_silent() {
    let server = Server::start();
    let relay = Relay::start(server.address()).await.unwrap();
    let mut client = dial(relay.address()).await;
    let old = server.accept().await;

    relay.resume_from(ELSEWHERE);
    client.write_u8(1).await.unwrap();
    drop(client);
    let _client = dial(relay.address()).await;
    assert_eq!(server.accept().await.peer_addr().unwrap().ip(), ELSEWHERE);
    assert_eq!(old.try_read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[tokio::test]
async fn datagrams_are_lost_blocked_and_moved() {
    let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let relay = Relay::start(server.local_addr().unwrap()).await.unwrap();
    let client = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    client.connect(relay.address()).await.unwrap();

    for (blocked, loss) in [(true, 0.0), (false, 1.0)] {
        relay.block_udp(blocked);
        relay.lose(loss);
        client.send(b"lost").await.unwrap();
        pause(50).await;
        assert_eq!(relay.traffic().udp, 0);
    }

    relay.lose(0.0);
    relay.resume_from(ELSEWHERE);
    client.send(b"ping").await.unwrap();
    let mut datagram = [0; 4];
    let (_, source) = soon(server.recv_from(&mut datagram)).await.unwrap();
    assert_eq!(source.ip(), ELSEWHERE);
    server.send_to(b"pong", source).await.unwrap();
    soon(client.recv(&mut datagram)).await.unwrap();
    assert_eq!(&datagram, b"pong");
}
