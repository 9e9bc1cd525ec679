//! WebSocket frames byte by byte: fragments, broken frames and compressed payloads.

use miniz_oxide::deflate::compress_to_vec;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::tungstenite::ClientRequestBuilder;

use crate::support::*;

every_mode!(
    fragments_are_no_larger_than_the_senders,
    a_replayed_reply_keeps_the_size_of_its_fragments,
    a_packet_sent_in_several_messages_leaves_in_frames_of_their_size,
    broken_text_is_left_for_the_far_end_to_judge,
    a_protocol_error_has_the_same_close_code_at_both_ends,
    a_compressed_message_arrives_as_it_was_sent,
    compressed_data_is_checked_and_bounded,
);

const FIN: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const EXTENSIONS: &str = "sec-websocket-extensions";

/// One end of a session, past its handshake.
struct End {
    io: Box<dyn Io>,
    masks: bool,
}

impl End {
    async fn send(&mut self, first_byte: u8, payload: &[u8]) {
        let mask_bit = u8::from(self.masks) << 7;
        let mut frame = vec![first_byte];
        match payload.len() {
            length @ ..126 => frame.push(mask_bit | length as u8),
            length @ ..65_536 => {
                frame.push(mask_bit | 126);
                frame.extend((length as u16).to_be_bytes());
            }
            length => {
                frame.push(mask_bit | 127);
                frame.extend((length as u64).to_be_bytes());
            }
        }
        if self.masks {
            frame.extend([0; 4]);
        }
        frame.extend(payload);
        soon(self.io.write_all(&frame)).await.unwrap();
    }

    async fn send_fragments(&mut self, first_byte: u8, message: &[u8], size: usize) {
        let last = message.len().div_ceil(size) - 1;
        for (number, part) in message.chunks(size).enumerate() {
            let start = if number == 0 { first_byte } else { 0 };
            self.send(if number == last { start | FIN } else { start }, part).await;
        }
    }

    async fn recv(&mut self) -> (u8, Vec<u8>) {
        let [first, second] = soon(self.io.read_u16()).await.unwrap().to_be_bytes();
        let length = match second & 0x7f {
            126 => self.io.read_u16().await.unwrap().into(),
            127 => self.io.read_u64().await.unwrap() as usize,
            length => length.into(),
        };
        let mask = if second & 0x80 == 0 { 0 } else { self.io.read_u32().await.unwrap() };
        let mut payload = vec![0; length];
        soon(self.io.read_exact(&mut payload)).await.unwrap();
        let keys = mask.to_be_bytes().into_iter().cycle();
        (first, payload.iter().zip(keys).map(|(byte, key)| byte ^ key).collect())
    }

    /// The first byte of a message less `FIN`, its payload, and the size of its largest frame.
    async fn recv_message(&mut self) -> (u8, Vec<u8>, usize) {
        let (first, mut message) = self.recv().await;
        let (mut latest, mut largest) = (first, message.len());
        while latest & FIN == 0 {
            let part;
            (latest, part) = self.recv().await;
            assert_eq!(latest & !FIN, 0, "not a plain continuation");
            largest = largest.max(part.len());
            message.extend(part);
        }
        (first & !FIN, message, largest)
    }

    async fn recv_close(&mut self) -> u16 {
        let (first, payload) = self.recv().await;
        assert_eq!(first, FIN | CLOSE);
        u16::from_be_bytes([payload[0], payload[1]])
    }
}

/// The client's end and the server's, which agree on `extensions`.
async fn connect(rig: &Rig, extensions: Option<&str>) -> [End; 2] {
    let mut request = ClientRequestBuilder::new(rig.url("/").parse().unwrap());
    if let Some(extensions) = extensions {
        request = request.with_header(EXTENSIONS, extensions);
    }
    let server = async {
        Socket::accept_with(rig.server.accept().await, |request, response| {
            if let Some(offer) = request.headers().get(EXTENSIONS) {
                response.headers_mut().insert(EXTENSIONS, offer.clone());
            }
        })
        .await
    };
    let (client, server) =
        tokio::join!(Socket::connect(dial(rig.address()).await, request), server);
    let (client, response) = client.unwrap();
    assert_eq!(response.headers().get(EXTENSIONS).map(|it| it.to_str().unwrap()), extensions);
    [(client, true), (server, false)].map(|(it, masks)| End { io: it.stream.into_inner(), masks })
}

/// A sender and a receiver on a session of their own, for each direction.
async fn both_ways(rig: &Rig, extensions: Option<&str>) -> [[End; 2]; 2] {
    let [client, server] = connect(rig, extensions).await;
    [connect(rig, extensions).await, [server, client]]
}

async fn fragments_are_no_larger_than_the_senders(mode: Mode) {
    let rig = Rig::start(mode, "").await;
    for [mut sender, mut receiver] in both_ways(&rig, None).await {
        for (length, size) in [(200 << 10, 16 << 10), (10, 3), (100_000, 100_000)] {
            sender.send_fragments(BINARY, &noise(length), size).await;
            assert!(receiver.recv_message().await == (BINARY, noise(length), size), "{size}");
        }
    }
}

async fn a_replayed_reply_keeps_the_size_of_its_fragments(mode: Mode) {
    let route = "route = [{ match = 'load', dedup = { by = 'content', window = '1h' } }]";
    let rig = Rig::start(mode, &format!("protocol = 'json-rpc'\n{route}")).await;
    let [mut client, mut server] = connect(&rig, None).await;
    let save = |id| reply(id, "x".repeat(5000)).to_string().into_bytes();
    client.send(FIN | TEXT, request(1, "load").to_string().as_bytes()).await;
    server.recv().await;
    server.send_fragments(TEXT, &save(1), 1000).await;
    assert_eq!(client.recv_message().await, (TEXT, save(1), 1000));
    client.send(FIN | TEXT, request(22, "load").to_string().as_bytes()).await;
    assert_eq!(client.recv_message().await, (TEXT, save(22), 1000));
}

async fn a_packet_sent_in_several_messages_leaves_in_frames_of_their_size(mode: Mode) {
    let rig = Rig::start(mode, r#"protocol = { preset = "json-rpc", delimiter = "\n" }"#).await;
    let line = format!("{}\n", notification("save", json!(["x".repeat(5000)]))).into_bytes();
    for [mut sender, mut receiver] in both_ways(&rig, None).await {
        for part in line.chunks(1000) {
            sender.send(FIN | TEXT, part).await;
        }
        assert_eq!(receiver.recv_message().await, (TEXT, line.clone(), 1000));
    }
}

async fn broken_text_is_left_for_the_far_end_to_judge(mode: Mode) {
    for rules in ["", "protocol = 'json-rpc'"] {
        let rig = Rig::start(mode, rules).await;
        for [mut sender, mut receiver] in both_ways(&rig, None).await {
            sender.send(FIN | TEXT, b"\xed\xa0\x80").await;
            assert_eq!(receiver.recv().await, (FIN | TEXT, b"\xed\xa0\x80".into()));
            receiver.send(FIN | CLOSE, &1007u16.to_be_bytes()).await;
            assert_eq!(sender.recv_close().await, 1007);
        }
    }
}

async fn assert_closes(rig: &Rig, extensions: Option<&str>, first: u8, payload: &[u8], code: u16) {
    for [mut sender, mut receiver] in both_ways(rig, extensions).await {
        sender.send(first, payload).await;
        let codes = [sender.recv_close().await, receiver.recv_close().await];
        assert_eq!(codes, [code; 2], "a frame of {first:#x} and {} bytes", payload.len());
    }
}

async fn a_protocol_error_has_the_same_close_code_at_both_ends(mode: Mode) {
    let rig = Rig::start(mode, "limits = { message = '2KiB' }").await;
    for (first, payload, code) in [
        (FIN | COMPRESSED | TEXT, &b"\0"[..], 1002),
        (FIN | 3, b"a reserved opcode", 1002),
        (FIN, b"a stray continuation", 1002),
        (PING, b"a fragmented ping", 1002),
        (FIN | PING, &[0; 126], 1002),
        (FIN | CLOSE, b"\x03", 1002),
        (FIN | CLOSE, b"\x03\xe8\xff", 1007),
        (FIN | BINARY, &[0; 2049], 1009),
    ] {
        assert_closes(&rig, None, first, payload, code).await;
    }
}

async fn a_compressed_message_arrives_as_it_was_sent(mode: Mode) {
    // "Hello" twice, from RFC 7692. The second refers to the first.
    let (hello, again) = (b"\xf2\x48\xcd\xc9\xc9\x07\x00", b"\xf2\x00\x11\x00\x00");
    let rig = Rig::start(mode, "").await;
    for [mut sender, mut receiver] in both_ways(&rig, Some("permessage-deflate")).await {
        for (first, payload, size) in [
            (COMPRESSED | TEXT, &hello[..], 3),
            (BINARY, &[7; 500], 500),
            (COMPRESSED | TEXT, again, 5),
        ] {
            sender.send_fragments(first, payload, size).await;
            assert_eq!(receiver.recv_message().await, (first, payload.into(), size));
        }
    }
}

async fn compressed_data_is_checked_and_bounded(mode: Mode) {
    let rig = Rig::start(mode, "limits = { message = '64KiB' }").await;
    for (first, payload, code) in [
        (FIN | COMPRESSED | BINARY, &compress_to_vec(&[0; (64 << 10) + 1], 6)[..], 1009),
        (FIN | COMPRESSED | BINARY, b"\x07", 1007),
        (FIN | COMPRESSED | PING, b"\0", 1002),
    ] {
        assert_closes(&rig, Some("permessage-deflate"), first, payload, code).await;
    }
}
