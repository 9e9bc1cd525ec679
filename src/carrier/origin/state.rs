//! What an origin's tasks share, and what they pass to each other.

use std::{future::poll_fn, sync::Arc, time::Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::context::{FirstSession, OriginContext};
use crate::{
    limits::ConnectionPermit,
    link::{Carrier, Directory, Hello},
    message::{Frame, Message, PeerEvent},
    net::{Client, Peer, quic::RemoteAddr},
};

pub struct OriginState {
    pub context: OriginContext,
    pub directory: Mutex<Directory<mpsc::Sender<Command>>>,
    /// The packet that tells a carrier on a web listener where UDP is.
    pub announcement: Mutex<Bytes>,
}

impl OriginState {
    pub fn new(context: OriginContext) -> Self {
        let directory = Mutex::new(Directory::new(Instant::now()));
        Self { context, directory, announcement: Mutex::default() }
    }
}

pub enum Command {
    Attach(Box<(Hello, Arrival)>),
    /// The edge has restarted, or given the link up.
    Abandon,
}

/// A carrier that has shaken hands.
pub struct Arrival {
    pub carrier: Carrier,
    pub peer: Box<dyn Peer>,
    pub remote: Remote,
    pub permit: Arc<ConnectionPermit>,
    pub first_session: Option<FirstSession>,
}

/// The edge at the other end of a carrier.
pub struct Remote {
    pub client: Client,
    /// It is a point of presence: it speaks for its clients, and may have many.
    pub is_certified: bool,
    /// Only QUIC's can change.
    pub address: Option<RemoteAddr>,
}

pub async fn next_packet(peer: &mut dyn Peer) -> Option<Message> {
    match poll_fn(|cx| peer.poll_event(cx, true)).await {
        PeerEvent::Frame(Frame::Data(packet)) => Some(packet),
        _ => None,
    }
}
