//! What a host does with either end of a link.

use bytes::Bytes;
use web_time::Instant;

use super::{Channels, Report};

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
    /// told, a new datagram carrier is taken to carry [`super::MIN_PACKET`], the least that any may.
    fn set_packet_size(&mut self, size: usize);

    /// The next packet for the present carrier.
    fn poll_transmit(&mut self, now: Instant) -> Option<Bytes>;

    fn poll_timeout(&self) -> Option<Instant>;

    /// What has been measured of the present carrier.
    fn report(&self) -> Option<Report>;
}
