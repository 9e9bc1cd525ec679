//! WebSocket frames, PROXY headers and polling payloads.

#![no_main]

use std::{future::poll_fn, io::Cursor, sync::LazyLock};

use bytes::Bytes;
use tideover::{
    message::{Frame, PeerEvent},
    transport::{polling::payload, proxy_header, websocket},
};
use tokio::{
    io::AsyncWriteExt,
    runtime::{Builder, Runtime},
};

const UPGRADE: &[u8] =
    b"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
const LIMIT: usize = 300;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = Bytes::copy_from_slice(input);
    while !rest.is_empty()
        && let Ok(message) = payload::split_first(&mut rest)
    {
        payload::Open::parse(&message).map(|open| (open.ping_timeout(), open.for_polling("id", 1)));
        assert_eq!(payload::split_first(&mut payload::join([message.clone()])), Ok(message));
    }
    RUNTIME.block_on(async {
        let _ = proxy_header::read(&mut Cursor::new(input)).await;
        assert_eq!(
            frames(input, 3).await,
            frames(input, 4096).await,
            "it matters how bytes arrive"
        );
    });
});

/// What a server hears from a client that sends these bytes, `piece` at a time.
async fn frames(input: &[u8], piece: usize) -> Vec<PeerEvent> {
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
    let Ok((_, mut peer)) = websocket::accept(Box::new(server), LIMIT).await else { return events };
    while !matches!(events.last(), Some(PeerEvent::Frame(Frame::Close(_)) | PeerEvent::Failed(_))) {
        events.push(poll_fn(|cx| peer.poll_event(cx, true)).await);
    }
    sending.abort();
    events
}
