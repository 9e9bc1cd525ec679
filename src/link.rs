//! The link between an edge and its origin: sessions carried in order, exactly once, over carriers
//! that lose packets, stall and get replaced. `docs/link.md` describes it and its wire format.
//!
//! An [`EdgeLink`] and an [`OriginLink`] are the two ends. Each owns the [`Channels`] of its
//! sessions, which last, and a path for its present carrier, which does not.

mod channel;
mod channels;
mod core;
mod dialer;
mod directory;
mod edge;
mod envelope;
mod fallback;
mod greeting;
mod item;
mod origin;
mod path;
mod wire;

use bytes::Bytes;
pub use channels::{ChannelId, Channels, Limits};
pub use directory::{Directory, LinkParams};
pub use edge::{Command, ConnectTimeouts, EdgeLink};
pub use envelope::SMALLEST_PACKET;
pub use greeting::{Features, Hello, Rejection, Secret};
pub use origin::OriginLink;
pub use path::{Counts, Report};
use web_time::Instant;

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

/// Either end of a link. After any input, its channels' included, call [`End::poll_transmit`] until
/// it gives nothing, then [`End::poll_timeout`].
pub trait End {
    /// The sessions' side of the link.
    fn channels(&mut self) -> &mut Channels;

    /// Takes a packet from the present carrier.
    fn handle_packet(&mut self, now: Instant, packet: &[u8]);

    /// The present carrier is closed.
    fn handle_hangup(&mut self, now: Instant);

    /// Harmless when nothing is due.
    fn handle_timeout(&mut self, now: Instant);

    /// Says how large a packet the present carrier takes, which may change at any time. Until it is
    /// told, a new datagram carrier is taken to carry [`SMALLEST_PACKET`], the least that any may.
    fn set_packet_size(&mut self, size: usize);

    /// The next packet for the present carrier.
    fn poll_transmit(&mut self, now: Instant) -> Option<Bytes>;

    fn poll_timeout(&self) -> Option<Instant>;

    /// What has been measured of the present carrier.
    fn report(&self) -> Option<Report>;
}

/// Frees what a burst made a queue take, once it has drained, so that an idle link stays small.
fn give_back<T>(queue: &mut std::collections::VecDeque<T>) {
    if queue.capacity() > 64 && queue.len() <= 8 {
        queue.shrink_to(16);
    }
}
