//! What an origin's tasks share, and what they pass to each other.

use std::{future::poll_fn, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::context::OriginContext;
use crate::{
    limits::ConnectionPermit,
    link::{Carrier, Directory, Hello},
    message::{Frame, Message, PeerEvent},
    net::{Client, Peer, quic::RemoteAddr},
};

pub struct OriginState {
    pub context: OriginContext,
    pub address: SocketAddr,
    pub directory: Mutex<Directory<mpsc::Sender<Command>>>,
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
