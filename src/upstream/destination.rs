//! The other end of a session's server side.

use std::{net::SocketAddr, sync::Arc};

use crate::{config::Endpoint, net::Peer};

/// Where a session leads, as the operator sees it.
#[derive(Debug)]
pub struct Destination {
    /// This is the entry of `upstream`.
    pub endpoint: Endpoint,
    /// An edge's link has none, since it may move.
    pub address: Option<SocketAddr>,
}

/// The server's side of a session.
pub struct ServerConnection {
    pub peer: Box<dyn Peer>,
    pub destination: Arc<Destination>,
}
