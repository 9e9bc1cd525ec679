//! The QUIC carrier by itself, with the test at both ends.

use std::future::poll_fn;

use tideover::{
    message::{self, Close, Frame, PeerEvent},
    net::{Peer, Ports, quic, tls},
};

use crate::support::*;

/// An edge's end and an origin's, with the network between them.
async fn connect() -> (Box<dyn Peer>, Box<dyn Peer>, Relay, quic::Listener) {
    let identity = Identity::generate().await;
    let (cert, key) = (&identity.certificate(), &identity.folder.path().join("key.pem"));
    let config = tls::server_config(tls::Identity { cert, key }, None).unwrap();
    let acceptor = quic::Acceptor::new(&config, quic::Clients::Edges);
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let listener = quic::Listener::new(socket, &acceptor, &Ports::default()).unwrap();
    let network = Relay::start(listener.address()).await.unwrap();
    let trust = tls::client_config(Some(cert), None).unwrap();
    let mut edge = None::<Box<dyn Peer>>;
    let dial = async {
        let connected = quic::connect(&trust, "origin", network.address()).await.unwrap();
        next(edge.insert(Box::new(connected))).await
    };
    let accept = async { listener.accept().await.unwrap().accept(acceptor).await.unwrap() };
    let origin =
        tokio::select! { origin = soon(accept) => origin, event = dial => panic!("{event:?}") };
    (edge.unwrap(), origin.peer, network, listener)
}

async fn send(end: &mut Box<dyn Peer>, datagrams: &[Frame]) {
    datagrams.iter().for_each(|datagram| end.send(datagram.clone()));
    soon(poll_fn(|cx| end.poll_flush(cx))).await;
}

async fn next(end: &mut Box<dyn Peer>) -> PeerEvent {
    soon(poll_fn(|cx| end.poll_event(cx, true))).await
}

#[tokio::test]
async fn small_datagrams_do_not_share_a_packet() {
    const AUTHENTICATION_TAG: u64 = 16;
    let (mut edge, mut origin, network, _listener) = connect().await;
    let datagrams: Vec<_> =
        (0..100).map(|n| Frame::Data(message::Message::binary(vec![n]))).collect();
    let before = network.traffic().udp;
    send(&mut edge, &datagrams).await;
    for datagram in datagrams {
        assert_eq!(next(&mut origin).await, PeerEvent::Frame(datagram));
    }
    assert!(network.traffic().udp - before > 100 * AUTHENTICATION_TAG);
}

#[tokio::test]
async fn an_edge_learns_of_a_close_that_was_lost() {
    let (mut edge, origin, network, _listener) = connect().await;
    network.lose(1.0);
    drop(origin);
    pause(50).await;
    network.lose(0.0);
    send(&mut edge, &[Frame::Data(message::Message::binary(vec![0; 100]))]).await;
    assert_eq!(next(&mut edge).await, PeerEvent::Frame(Frame::Close(Close::Abrupt)));
}
