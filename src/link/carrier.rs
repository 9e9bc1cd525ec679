//! The kinds of connection that a link runs over.

/// What carries a link's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// QUIC datagrams, which may be lost, doubled or reordered.
    Udp,
    /// WebSocket messages over TLS, which arrive in order until the connection dies.
    Tcp,
}

impl Carrier {
    /// The name used in logs and metrics.
    pub fn label(self) -> &'static str {
        match self {
            Carrier::Udp => "udp",
            Carrier::Tcp => "tcp",
        }
    }
}
