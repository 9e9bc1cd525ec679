//! A bare carrier to a rig's origin, and an edge on it that keeps no rules.

use std::{
    future::{pending, poll_fn},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tideover::{
    link::{Carrier, EdgeLink, End, Features, Hello, Limits, Secret},
    message::{Frame, Message, Opening, PeerEvent, Upgrade},
    net::{Peer, quic, tls, websocket},
};
use tokio::time::timeout;

use crate::support::{Mode, Rig, Socket, dial, soon};

pub const NEWCOMER: Hello =
    Hello { attempt: 1, resume: None, abandon: None, features: Features::ALL };

pub struct Wire(Box<dyn Peer>);

impl Wire {
    pub async fn dial(mode: Mode, rig: &Rig) -> Self {
        let address = rig.sidecar.address("link");
        let trust = tls::client_config(Some(&rig.sidecar.path("cert.pem")), None).unwrap();
        if mode == Mode::Quic {
            return Self(Box::new(soon(quic::connect(&trust, "origin", address)).await.unwrap()));
        }
        let stream = soon(tls::connect(trust.into(), "origin", dial(address).await)).await.unwrap();
        let upgraded = websocket::connect(Box::new(stream), "origin", upgrade(), usize::MAX);
        Self(soon(upgraded).await.unwrap().1)
    }

    pub async fn send(&mut self, packet: impl Into<Bytes>) {
        poll_fn(|cx| self.0.poll_ready(cx)).await;
        self.0.send(Frame::Data(Message::binary(packet.into())));
        poll_fn(|cx| self.0.poll_flush(cx)).await;
    }

    /// `None` once the origin has hung up.
    pub async fn recv(&mut self) -> Option<Bytes> {
        match poll_fn(|cx| self.0.poll_event(cx, true)).await {
            PeerEvent::Frame(Frame::Data(packet)) => Some(packet.bytes),
            _ => None,
        }
    }

    /// Takes what comes and answers none of it, until the origin hangs up.
    pub async fn swallow(&mut self) {
        while self.recv().await.is_some() {}
    }

    /// The secret of the link that the origin gives this carrier, or `None` if it is full.
    pub async fn greet(&mut self, hello: Bytes) -> Option<Secret> {
        self.send(hello).await;
        match &soon(self.recv()).await.expect("an answer")[..] {
            [2, 1, 16, welcome @ ..] => Some(Secret(*welcome.first_chunk().unwrap())),
            [2, 2, 1] => None,
            other => panic!("{other:?} is no answer to a hello"),
        }
    }
}

/// The edge's own state machine, with no limits of its own, and driven only when a test likes.
pub struct Rogue {
    link: EdgeLink,
    pub wire: Wire,
}

impl Rogue {
    pub async fn open_sessions(mode: Mode, rig: &Rig, count: usize) -> Self {
        let limits = Limits { message: usize::MAX / 4, sessions: usize::MAX };
        let mut link = EdgeLink::new(Instant::now(), limits, None, 1);
        let wire = Wire::dial(mode, rig).await;
        for _ in 0..count {
            link.open(Instant::now(), Opening::WebSocket(upgrade()));
        }
        let carrier = if mode == Mode::Quic { Carrier::Udp } else { Carrier::Tcp };
        assert!(link.handle_connected(Instant::now(), carrier));
        Self { link, wire }
    }

    pub async fn behave(&mut self) -> ! {
        loop {
            while let Some(packet) = self.link.poll_transmit(Instant::now()) {
                self.wire.send(packet).await;
            }
            match timeout(Duration::from_millis(20), self.wire.recv()).await {
                Ok(Some(packet)) => self.link.handle_packet(Instant::now(), &packet),
                Ok(None) => pending().await,
                Err(_) => self.link.handle_timeout(Instant::now()),
            }
        }
    }

    pub async fn accepted_by(&mut self, rig: &Rig) -> Socket {
        tokio::select! {
            server = async { Socket::accept(rig.server.accept().await).await } => server,
            never = self.behave() => never,
        }
    }
}

fn upgrade() -> Upgrade {
    Upgrade { target: "/".parse().unwrap(), headers: Default::default() }
}
