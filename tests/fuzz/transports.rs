//! WebSocket frames, PROXY headers and polling payloads.

use std::{future::poll_fn, io::Cursor};

use bytes::Bytes;
use tideover::{
    message::{Format, Frame, PeerEvent},
    net::{polling::payload, proxy_header, websocket},
};
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::tungstenite::{
    WebSocket,
    protocol::{Role, WebSocketConfig},
};

use crate::{Target, block_on, seeds_of};

pub const WEBSOCKET: Target = Target { name: "websocket", check: frame, seeds: frame_seeds };
pub const PROXY_HEADERS: Target = Target { name: "proxy", check: greet, seeds: header_seeds };
pub const POLLING: Target = Target { name: "polling", check: split, seeds: payload_seeds };

const UPGRADE: &[u8] =
    b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
const LIMIT: usize = 300;

fn frame_seeds() -> Vec<Vec<u8>> {
    seeds_of(&[
        &b"\x01\x81\0\0\0\0\xc3\x89\x81abcdx\x80\x81\0\0\0\0\xa9\x88\x84\0\0\0\0\x11\x30ok"[..],
        &[b"\x82\xfe\0\x80abcd", &[7; 128][..], b"\x81\x80abcd"].concat(),
        b"\x82\xff\0\0\0\0\0\0\0\x01abcdx\x8a\x80abcd\x88\x80abcd",
    ])
}

/// The messages are those that tungstenite reads, however the bytes arrive.
fn frame(input: &[u8]) {
    let events = block_on(hear(input, 4096));
    assert_eq!(block_on(hear(input, 3)), events, "it matters how bytes arrive");
    let ours = events.into_iter().filter_map(|event| match event {
        PeerEvent::Frame(Frame::Data(message)) => Some(message),
        _ => None,
    });
    // We leave broken text for the other end to judge, and tungstenite stops there.
    let ours =
        ours.take_while(|it| it.format == Format::Binary || str::from_utf8(&it.bytes).is_ok());
    let ours = ours.map(|message| message.bytes);
    let config = WebSocketConfig::default().read_buffer_size(4096);
    let config = config.max_message_size(Some(LIMIT)).max_frame_size(Some(LIMIT));
    let mut peer =
        WebSocket::from_partially_read(std::io::empty(), input.into(), Role::Server, Some(config));
    let theirs = std::iter::from_fn(|| peer.read().ok().filter(|message| !message.is_close()));
    let theirs = theirs.filter(|it| it.is_text() || it.is_binary()).map(|it| it.into_data());
    assert_eq!(ours.collect::<Vec<_>>(), theirs.collect::<Vec<_>>());
}

/// What a server hears from a client that sends these bytes, `piece` at a time.
async fn hear(input: &[u8], piece: usize) -> Vec<PeerEvent> {
    let (client, server) = tokio::io::duplex(piece);
    let bytes = [UPGRADE, input].concat();
    let sending = tokio::spawn(async move {
        let (mut hearing, mut speaking) = tokio::io::split(client);
        let speak = async {
            speaking.write_all(&bytes).await?;
            speaking.shutdown().await
        };
        let mut nowhere = tokio::io::sink();
        tokio::join!(speak, tokio::io::copy(&mut hearing, &mut nowhere))
    });
    let mut events = Vec::new();
    // A client that hangs up before its first frame may never be accepted.
    let Ok((_, mut peer)) = websocket::accept(Box::new(server), LIMIT).await else { return events };
    while !matches!(events.last(), Some(PeerEvent::Frame(Frame::Close(_)) | PeerEvent::Failed(_))) {
        events.push(poll_fn(|cx| peer.poll_event(cx, true)).await);
    }
    sending.abort();
    events
}

fn header_seeds() -> Vec<Vec<u8>> {
    let pairs = ["192.0.2.1:1", "[2001:db8::1]:1"].map(|it| it.parse().ok().map(|it| (it, it)));
    let addresses = pairs.into_iter().chain([None]);
    addresses.flat_map(|it| [proxy_header::text(it), proxy_header::binary(it)]).collect()
}

/// No byte after a header is taken, and an address that was read can be passed on.
fn greet(input: &[u8]) {
    let read = |bytes: &[u8]| {
        let mut stream = Cursor::new(bytes);
        let addresses = block_on(proxy_header::read(&mut stream)).ok()?;
        Some((addresses, stream.position()))
    };
    let Some((addresses, length)) = read(input) else { return };
    assert_eq!(read(&[input, b"\r\nmore"].concat()), Some((addresses, length)));
    for header in [proxy_header::text(addresses), proxy_header::binary(addresses)] {
        assert_eq!(read(&header).unwrap().0.map(|it| it.0), addresses.map(|it| it.0));
    }
}

fn payload_seeds() -> Vec<Vec<u8>> {
    seeds_of(&[
        "0{\"sid\":\"a\",\"pingTimeout\":1,\"maxPayload\":9}\x1e42[\"é\"]\x1ebAQIDBA==\x1e2",
    ])
}

fn split(input: &[u8]) {
    let mut rest = Bytes::copy_from_slice(input);
    while !rest.is_empty()
        && let Ok(message) = payload::split_first(&mut rest)
    {
        if let Some(open) = payload::Open::parse(&message) {
            let timeout = open.ping_timeout();
            let offered = payload::Open::parse(&open.for_polling("id", 1));
            assert_eq!(offered.unwrap().ping_timeout(), timeout);
        }
        assert_eq!(payload::split_first(&mut payload::join([message.clone()])), Ok(message));
    }
}
