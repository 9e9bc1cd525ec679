//! The link's two carriers, and whom an edge trusts.

use std::fs;

use rustls::{HandshakeKind, NamedGroup};
use tideover::net::{quic, tls};

use crate::support::*;

/// Plays on until the session's messages travel by the carrier of this mode.
async fn play_until_on(mode: Mode, rig: &Rig, client: &mut Socket, server: &mut Socket) {
    const SIZE: u64 = 20_000;
    eventually(async || {
        let before = rig.network.traffic();
        assert_runs(client, server, request(1, "save"), &"x".repeat(SIZE as usize)).await;
        let after = rig.network.traffic();
        let (tcp, udp) = (after.tcp - before.tcp, after.udp - before.udp);
        let (used, idle) = if mode == Mode::Quic { (udp, tcp) } else { (tcp, udp) };
        used >= SIZE && idle < SIZE
    })
    .await;
}

#[tokio::test]
async fn a_session_moves_to_tcp_and_back() {
    let rig = Rig::start(Mode::Quic, "protocol = 'json-rpc'").await;
    let (mut client, mut server) = rig.connect().await;
    for mode in [Mode::Quic, Mode::Fallback, Mode::Quic] {
        rig.network.block_udp(mode == Mode::Fallback);
        play_until_on(mode, &rig, &mut client, &mut server).await;
    }
    assert_quiet(&mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn a_session_born_on_tcp_moves_to_udp() {
    let rig = Rig::start(Mode::Fallback, "protocol = 'json-rpc'").await;
    let (mut client, mut server) = rig.connect().await;
    rig.network.block_udp(false);
    play_until_on(Mode::Quic, &rig, &mut client, &mut server).await;
    rig.server.assert_no_new_connection();
}

#[tokio::test]
async fn heavy_loss_keeps_messages_whole_and_in_order() {
    let rig = Rig::start(Mode::Quic, "").await;
    let (mut client, mut server) = rig.connect().await;
    play_until_on(Mode::Quic, &rig, &mut client, &mut server).await;
    rig.network.lose(0.2);
    for _ in 0..2 {
        let messages = (0..200).map(|n| Message::binary(noise(n * n % 9001)));
        let sending = async {
            for message in messages.clone() {
                client.send_frame(message).await;
            }
        };
        let receiving = async {
            for (n, message) in messages.clone().enumerate() {
                assert!(server.recv_message().await == Some(message), "message {n} differs");
            }
        };
        tokio::join!(sending, receiving);
        std::mem::swap(&mut client, &mut server);
    }
}

#[tokio::test]
async fn an_origin_serves_plain_clients_too() {
    let rules = "protocol = 'json-rpc'\nroute = [{ match = 'buy', rate = '1/h' }]";
    let rig = Rig::start(Mode::Quic, rules).await;
    let plain = rig.connect_at(rig.sidecar.address("ws"), "/").await;
    for (mut client, mut server) in [plain, rig.connect().await] {
        assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;
        client.send(request(2, "buy")).await;
        assert_failure(&client.recv().await, 2, "rate_limited", "not_executed");
    }
}

#[tokio::test]
async fn an_edge_refuses_an_origin_with_another_certificate() {
    let (trusted, impostor) = tokio::join!(Rig::start(Mode::Quic, ""), Rig::start(Mode::Quic, ""));
    let edge = trusted.start_edge(Setup::WS, impostor.network.address()).await;
    let mut client = http::Client::connect(edge.address("ws")).await;
    assert_eq!(client.send(http::get_upgrade("/")).await.status(), 503);
    edge.wait_for_log("link.trust").await;
    impostor.server.assert_no_new_connection();
}

#[tokio::test]
async fn the_first_dial_after_a_renewal_meets_the_new_certificate() {
    let (rig, renewed) = tokio::join!(Rig::start(Mode::Fallback, ""), Identity::generate());
    for name in ["cert.pem", "key.pem"] {
        fs::copy(renewed.folder.path().join(name), rig.sidecar.path(name)).unwrap();
    }
    rig.sidecar.wait_for_log("configuration reloaded").await;
    let trust = tls::client_config(Some(&renewed.certificate()), None).unwrap();
    soon(quic::connect(&trust, "origin", rig.sidecar.address("link"))).await.unwrap();
}

#[tokio::test]
async fn a_client_that_also_offers_p384_gets_x25519_in_one_round() {
    let rig = Rig::start(Mode::Quic, "").await;
    let trust = tls::client_config(Some(&rig.sidecar.path("cert.pem")), None).unwrap();
    let socket = dial(rig.sidecar.address("link")).await;
    let stream = soon(tls::connect(trust.into(), "origin", socket)).await.unwrap();
    let session = stream.get_ref().1;
    assert_eq!(session.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519);
    assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
}

#[tokio::test]
async fn pasted_key_files_load_or_say_what_is_wrong() {
    let (own, other) = tokio::join!(Identity::generate(), Identity::generate());
    let (cert, key) = (own.certificate(), own.folder.path().join("key.pem"));
    let pem = fs::read_to_string(&cert).unwrap();
    let load = |content: &[u8]| {
        fs::write(&cert, content).unwrap();
        let loaded = tls::server_config(tls::Identity { cert: &cert, key: &key }, None);
        loaded.map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(load(format!("\u{feff}  {}", pem.replace('\n', "\r\n  ")).as_bytes()), Ok(()));
    for (content, complaint) in [
        (pem.replace('\n', " ").into_bytes(), "line breaks"),
        (vec![0x30, 0x82, 0x01, 0xff], "no PEM certificate"),
        (fs::read(other.certificate()).unwrap(), "is not the key of"),
    ] {
        let error = load(&content).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}
