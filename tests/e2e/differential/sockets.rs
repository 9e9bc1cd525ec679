//! WebSocket and raw TCP conversations, in which the two ends take turns at random.

use std::{net::SocketAddr, time::Duration};

use futures_util::SinkExt;
use rand::{RngExt, rngs::StdRng};
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::tungstenite::{
    client::IntoClientRequest,
    protocol::{
        CloseFrame,
        frame::{
            Frame,
            coding::{Data, OpCode},
        },
    },
};

use super::{Transcript, payload, pick, summary, write_split};
use crate::support::*;

pub async fn play_tcp(mut rng: StdRng, entrance: SocketAddr, server: &Server) -> Transcript {
    let (mut writer, mut reader) = tokio::join!(dial(entrance), server.accept());
    let mut seen = Transcript::new();
    for _ in 0..rng.random_range(1..6) {
        if rng.random() {
            (writer, reader) = (reader, writer);
        }
        let (bytes, split) = (payload(&mut rng), rng.random_range(..3usize));
        let mut received = vec![0; bytes.len()];
        let (_, read) =
            tokio::join!(write_split(&mut writer, &bytes, split), reader.read_exact(&mut received));
        seen.push(format!("{:?}, {}", read.map_err(|error| error.kind()), summary(&received)));
    }
    if rng.random_ratio(1, 4) {
        // A reset must not pass for the orderly end of a download.
        SockRef::from(&writer).set_linger(Some(Duration::ZERO)).unwrap();
        drop(writer);
        seen.push(format!("{:?}", reader.read(&mut [0]).await.map_err(|error| error.kind())));
        return seen;
    }
    // Each end in turn says its last words and shuts its side.
    for _ in 0..2 {
        let (bytes, mut received) = (payload(&mut rng), Vec::new());
        let write = async {
            writer.write_all(&bytes).await.unwrap();
            writer.shutdown().await.unwrap();
        };
        let ((), read) = tokio::join!(write, reader.read_to_end(&mut received));
        seen.push(format!("{:?}, {}", read.map_err(|error| error.kind()), summary(&received)));
        (writer, reader) = (reader, writer);
    }
    seen
}

pub async fn play_websocket(mut rng: StdRng, entrance: SocketAddr, server: &Server) -> Transcript {
    let mut seen = Transcript::new();
    let target = pick(&mut rng, &["/", "//a/../b", "/room?a=1&a=%zz&b={1}|2", "/?"]);
    let mut request = format!("ws://game.test{target}").into_client_request().unwrap();
    for (name, value) in [("origin", "null"), ("cookie", "a=1"), ("cookie", "b=2"), ("x_e", "")] {
        if rng.random() {
            request.headers_mut().append(name, value.parse().unwrap());
        }
    }
    let accept = async {
        Socket::accept_with(server.accept().await, |request, response| {
            seen.push(request.uri().to_string());
            for name in ["host", "origin", "x_e"] {
                seen.push(format!("{name}: {:?}", request.headers().get(name)));
            }
            seen.push(format!("{:?}", Vec::from_iter(request.headers().get_all("cookie"))));
            response.headers_mut().append("set-cookie", "c=3; Secure".parse().unwrap());
        })
        .await
    };
    let (client, mut reader) = tokio::join!(Socket::connect(dial(entrance).await, request), accept);
    let (mut writer, response) = client.unwrap();
    seen.push(format!("{:?}", response.headers().get("set-cookie")));

    for is_last in [false, false, false, true] {
        if rng.random() {
            (writer, reader) = (reader, writer);
        }
        let mut frames: Vec<_> =
            (0..rng.random_range(0..4)).flat_map(|_| message(&mut rng)).collect();
        frames.push(if is_last { close(&mut rng) } else { Message::text("over") });
        let write = async {
            for frame in frames {
                writer.send_frame(frame).await;
            }
        };
        tokio::join!(write, read_turn(&mut reader, &mut seen));
    }
    // The reader's library echoes the close.
    let _ = reader.stream.flush().await;
    read_turn(&mut writer, &mut seen).await;
    seen
}

async fn read_turn(socket: &mut Socket, seen: &mut Transcript) {
    // Control frames may overtake data, so they are listed apart.
    let mut pings = Vec::new();
    loop {
        match socket.recv_frame().await {
            Some(Message::Text(text)) if text == "over" => break,
            Some(Message::Text(text)) => seen.push(format!("text, {}", summary(text.as_bytes()))),
            Some(Message::Binary(bytes)) => seen.push(format!("binary, {}", summary(&bytes))),
            Some(Message::Ping(bytes)) => pings.push(format!("ping, {}", summary(&bytes))),
            Some(Message::Pong(_)) => {}
            end => {
                seen.push(format!("{end:?}"));
                break;
            }
        }
    }
    seen.extend(pings);
}

/// Returns the frames of one message, which may be cut anywhere and have a ping among them.
fn message(rng: &mut StdRng) -> Vec<Message> {
    let (mut kind, mut rest) = (Data::Binary, payload(rng));
    if rng.random() {
        let text = pick(rng, &["é", "\0", "{\"a\":1} ", "\u{feff}", "𝄞"]);
        (kind, rest) = (Data::Text, text.repeat(rest.len() / text.len()).into_bytes());
    }
    let mut frames = Vec::new();
    for left in (0..pick(rng, &[1, 1, 2, 4])).rev() {
        let length = if left == 0 { rest.len() } else { rng.random_range(..=rest.len()) };
        let piece: Vec<u8> = rest.drain(..length).collect();
        frames.push(Message::Frame(Frame::message(piece, OpCode::Data(kind), left == 0)));
        kind = Data::Continue;
        if rng.random_ratio(1, 6) {
            frames.push(Message::Ping(noise(pick(rng, &[0, 4, 125])).into()));
        }
    }
    frames
}

fn close(rng: &mut StdRng) -> Message {
    let code = pick(rng, &[None, Some(1000u16), Some(1001), Some(1011), Some(3000), Some(4999)]);
    let reason = "é".repeat(pick(rng, &[0, 1, 61]));
    Message::Close(code.map(|code| CloseFrame { code: code.into(), reason: reason.into() }))
}
