//! The server's end of a WebTransport session, as a peer of datagrams. It speaks only as much
//! HTTP/3 as one session with no streams needs.

use std::{
    io,
    task::{Context, Poll, ready},
};

use bytes::Buf;
use quinn_proto::{Connection, Dir, ReadError, StreamId};
use web_transport_proto::{
    ConnectError, ConnectRequest, ConnectResponse, Setting, Settings, VarInt,
};

use super::datagrams::Datagrams;
use crate::{
    message::{Frame, Message, PeerEvent},
    net::Peer,
};

/// The name that later drafts give to the number of sessions, which Safari looks for.
const MAX_SESSIONS: Setting = Setting(VarInt::from_u32(0x14e9_cd29));
/// Each datagram starts with a quarter of its session's stream id (RFC 9297). A client may open
/// only one stream, whose id is zero.
const PREFIX: u8 = 0;

pub struct WebTransport(Datagrams);

impl WebTransport {
    /// The settings leave with the server's half of the handshake, which saves a round trip.
    pub(super) async fn accept(mut datagrams: Datagrams) -> io::Result<Self> {
        let (mut settings, mut bytes) = (Settings::default(), Vec::new());
        settings.enable_webtransport(1);
        settings.insert(MAX_SESSIONS, VarInt::from_u32(1));
        settings.encode(&mut bytes);
        let control = datagrams.wait_for(|it| it.streams().open(Dir::Uni)).await?;
        datagrams.write(control, &bytes)?;

        let stream = datagrams.wait_for(|it| it.streams().accept(Dir::Bi)).await?;
        let mut received = Vec::new();
        datagrams.wait_for(|it| read_request(it, stream, &mut received).transpose()).await??;
        let mut response = Vec::new();
        ConnectResponse::OK.encode(&mut response).map_err(io::Error::other)?;
        datagrams.write(stream, &response)?;
        Ok(Self(datagrams))
    }
}

/// Returns `None` while the request is incomplete.
fn read_request(
    connection: &mut Connection,
    stream: StreamId,
    received: &mut Vec<u8>,
) -> io::Result<Option<ConnectRequest>> {
    let mut stream = connection.recv_stream(stream);
    let mut chunks = stream.read(true).map_err(io::Error::other)?;
    loop {
        match chunks.next(usize::MAX) {
            Ok(Some(chunk)) if received.len() < super::tuning::STREAM_WINDOW.into() => {
                received.extend(chunk.bytes);
            }
            Err(ReadError::Blocked) => break,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
    match ConnectRequest::decode(&mut received.as_slice()) {
        Ok(request) => Ok(Some(request)),
        Err(ConnectError::UnexpectedEnd) => Ok(None),
        Err(error) => Err(io::Error::other(error)),
    }
}

impl Peer for WebTransport {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        let mut event = ready!(self.0.poll_event(cx, reading));
        if let PeerEvent::Frame(Frame::Data(datagram)) = &mut event {
            datagram.bytes.advance(datagram.bytes.len().min(size_of_val(&PREFIX)));
        }
        Poll::Ready(event)
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_ready(cx)
    }

    fn send(&mut self, frame: Frame) {
        if let Frame::Data(packet) = frame {
            self.0.send(Frame::Data(Message::binary([&[PREFIX], &packet.bytes[..]].concat())));
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_flush(cx)
    }

    fn datagram_size(&mut self) -> Option<usize> {
        Some(self.0.datagram_size()?.saturating_sub(size_of_val(&PREFIX)))
    }
}
