//! Past a limit one session ends or is refused, with a reason, and the player beside it plays on.

use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use crate::support::*;

every_mode!(
    an_oversized_message_ends_its_session,
    a_huge_length_is_refused_before_its_bytes,
    a_broken_frame_ends_its_session,
    old_requests_make_way_at_the_limit_of_pending_ones,
    oversized_headers_are_refused,
    a_handshake_that_never_ends_is_dropped,
    a_slow_reader_stalls_only_its_own_sender,
);
paired_modes!(an_edge_cannot_open_sessions_without_end);

const MIB: usize = 1 << 20;

/// A rig with a well-behaved player, who must be unharmed at the end.
struct Watched {
    rig: Rig,
    bystander: (Socket, Socket),
}

impl Watched {
    async fn start(mode: Mode, limits: &str) -> Self {
        Self::under(mode, &format!("limits = {{ {limits} }}")).await
    }

    async fn under(mode: Mode, rules: &str) -> Self {
        let rig = Rig::start(mode, &format!("protocol = 'json-rpc'\n{rules}")).await;
        Self { bystander: rig.connect().await, rig }
    }

    async fn assert_unharmed(&mut self) {
        let (client, server) = &mut self.bystander;
        assert_runs(client, server, request(1, "buy"), "sword").await;
    }

    fn memory(&self) -> usize {
        self.rig.sidecars().map(Sidecar::memory).sum()
    }
}

async fn an_oversized_message_ends_its_session(mode: Mode) {
    let mut watched = Watched::start(mode, "message = '64KiB'").await;
    let (first, second) = (watched.rig.connect().await, watched.rig.connect().await);
    for (mut sender, mut other) in [first, (second.1, second.0)] {
        let largest = Message::binary(noise(64 << 10));
        sender.send_frame(largest.clone()).await;
        assert!(other.recv_message().await == Some(largest));
        sender.send_frame(Message::binary(noise((64 << 10) + 1))).await;
        for mut end in [sender, other] {
            assert_eq!(end.recv_close().await, (1009, "tideover: message_too_large".into()));
        }
    }
    watched.assert_unharmed().await;
}

async fn a_huge_length_is_refused_before_its_bytes(mode: Mode) {
    let mut watched = Watched::start(mode, "").await;
    let (mut client, _server) = watched.rig.connect().await;
    let header = [&[0x82, 0xff][..], &(1u64 << 40).to_be_bytes(), &[0; 4]].concat();
    client.stream.get_mut().write_all(&header).await.unwrap();
    assert_eq!(client.recv_close().await.0, 1009);
    watched.assert_unharmed().await;
}

async fn a_broken_frame_ends_its_session(mode: Mode) {
    let mut watched = Watched::start(mode, "").await;
    let (unknown_opcode, unmasked) = (&[0x83, 0x80, 0, 0, 0, 0][..], &[0x81, 0x01, b'x'][..]);
    for frame in [unknown_opcode, unmasked] {
        let (mut client, server) = watched.rig.connect().await;
        client.stream.get_mut().write_all(frame).await.unwrap();
        for mut end in [client, server] {
            assert_eq!(end.recv_close().await, (1002, "tideover: malformed".into()));
        }
    }
    watched.assert_unharmed().await;
}

async fn old_requests_make_way_at_the_limit_of_pending_ones(mode: Mode) {
    let rules = "limits = { pending = 3 }\nroute = [{ match = 'buy', timeout = '1h' }]";
    let mut watched = Watched::under(mode, rules).await;
    let (mut client, mut server) = watched.rig.connect().await;
    for (id, method) in [(1, "buy"), (2, "poll"), (3, "buy")] {
        client.send(request(id, method)).await;
        server.recv().await;
    }
    client.send(request(4, "buy")).await;
    assert_failure(&client.recv().await, 1, "overloaded", "unknown");
    assert_eq!(server.recv().await, request(4, "buy"));
    // A request with no timeout was only forgotten, so its reply still arrives.
    server.send(reply(2, "news")).await;
    assert_eq!(client.recv().await, reply(2, "news"));
    watched.assert_unharmed().await;
}

async fn assert_refused(rig: &Rig) {
    let mut client = http::Client::connect(rig.address()).await;
    assert_eq!(client.send(http::get_upgrade("/")).await.status(), 503);
    rig.server.assert_no_new_connection();
}

async fn an_edge_cannot_open_sessions_without_end(mode: Mode) {
    let (rules, edge) = ("limits = { sessions_per_link = 3 }", "limits = {}");
    let rig = Rig::with(mode, Setup { rules, edge, ..Setup::WS }).await;
    let mut sessions = Vec::new();
    for _ in 0..3 {
        sessions.push(rig.connect().await);
    }
    for _ in 0..50 {
        assert_refused(&rig).await;
    }

    let other_edge = rig.start_edge(Setup::WS, rig.network.address()).await;
    sessions.push(rig.connect_at(other_edge.address("ws"), "/").await);
    for (client, server) in &mut sessions {
        assert_quiet(client, server).await;
    }
}

async fn oversized_headers_are_refused(mode: Mode) {
    let mut watched = Watched::start(mode, "headers = '16KiB'").await;
    let mut request = http::get_upgrade("/");
    request.headers_mut().insert("cookie", "x".repeat(40_000).parse().unwrap());
    let mut client = http::Client::connect(watched.rig.address()).await;
    assert_eq!(client.send(request).await.status(), 431);
    watched.assert_unharmed().await;
}

async fn a_handshake_that_never_ends_is_dropped(mode: Mode) {
    let mut watched = Watched::start(mode, "handshake = '2s'").await;
    let mut addresses = vec![watched.rig.address()];
    addresses.extend(watched.rig.sidecar.addresses("link"));
    let mut idlers = Vec::new();
    for address in addresses {
        for opening in [&b""[..], b"GET / HTTP/1.1\r\nHost: ga", &[0x16, 3, 1, 2, 0, 1]] {
            let mut idler = dial(address).await;
            idler.write_all(opening).await.unwrap();
            idlers.push(idler);
        }
    }
    watched.assert_unharmed().await;
    for mut idler in idlers {
        // An end and a reset are equally good.
        let _ = soon(idler.read_to_end(&mut Vec::new())).await;
    }
    watched.assert_unharmed().await;
}

async fn a_slow_reader_stalls_only_its_own_sender(mode: Mode) {
    const PIECE: usize = 50_000;
    let piece = |n: usize| Message::binary(vec![n as u8; PIECE]);
    let mut watched = Watched::start(mode, "").await;
    let (first, second) = (watched.rig.connect().await, watched.rig.connect().await);
    for (mut sleeper, mut sender) in [first, (second.1, second.0)] {
        let baseline = watched.memory();
        let mut sent = 0;
        while let Ok(result) = timeout(Duration::from_secs(2), sender.try_send(piece(sent))).await {
            result.unwrap();
            sent += 1;
            assert!(sent * PIECE < 200 * MIB, "all 200 MB were taken");
        }
        let growth = watched.memory().saturating_sub(baseline);
        assert!(growth < 32 * MIB, "the sidecars grew by {growth} bytes");
        watched.assert_unharmed().await;

        for n in 0..sent {
            assert!(sleeper.recv_message().await == Some(piece(n)), "piece {n} differs");
        }
    }
}
