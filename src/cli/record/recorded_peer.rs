//! A connection to the server that writes each message to a capture as it passes.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use super::capture_file::CaptureFile;
use crate::{
    cli::inspect::recording::Line,
    message::{Frame, Opening, PeerEvent, Side},
    net::Peer,
};

pub struct RecordedPeer {
    server: Box<dyn Peer>,
    file: Arc<CaptureFile>,
    connection: u64,
    /// It goes into the first line. The query and the headers are left out, since they may hold a
    /// token and no description needs them.
    path: Option<String>,
    opened: Instant,
}

impl RecordedPeer {
    pub fn new(server: Box<dyn Peer>, opening: &Opening, file: Arc<CaptureFile>) -> Self {
        let path = match opening {
            Opening::WebSocket(upgrade) => Some(upgrade.target.path().to_owned()),
            Opening::Stream | Opening::Http => None,
        };
        Self { server, connection: file.add_connection(), file, path, opened: Instant::now() }
    }

    fn record(&mut self, from: Side, frame: &Frame) {
        if let Frame::Data(message) = frame {
            let (path, age) = (self.path.take(), self.opened.elapsed());
            self.file.write(|| Line::new(self.connection, path, age, from, message));
        }
    }
}

impl Peer for RecordedPeer {
    fn poll_event(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<PeerEvent> {
        let event = self.server.poll_event(cx, reading);
        if let Poll::Ready(PeerEvent::Frame(frame)) = &event {
            self.record(Side::Server, frame);
        }
        event
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.server.poll_ready(cx)
    }

    fn send(&mut self, frame: Frame) {
        self.record(Side::Client, &frame);
        self.server.send(frame);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.server.poll_flush(cx)
    }

    fn buffered_bytes(&self) -> usize {
        self.server.buffered_bytes()
    }
}
