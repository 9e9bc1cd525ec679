//! QUIC's settings. Resends, congestion control and liveness are the link's own, so QUIC's are
//! switched off or made as quiet as they can be.

use std::{
    any::Any,
    sync::Arc,
    time::{Duration, Instant},
};

use quinn_proto::{
    AckFrequencyConfig, EndpointConfig, RandomConnectionIdGenerator, TransportConfig,
    congestion::{Controller, ControllerFactory},
};

pub const ALPN: &[u8] = b"tideover";

/// The smallest MTU that QUIC allows. Neither end looks for a larger one.
pub const PACKET: u16 = 1200;
/// Twice the link's own largest window.
const WINDOW: u64 = 8 << 20;
/// QUIC keeps a record of each unacked packet, however small. This many fill `WINDOW` twice over
/// when they are full, so only a peer that withholds QUIC's acks gets there.
const MAX_UNACKED: u64 = 16 * 1024;

pub fn endpoint(connection_id_length: usize) -> EndpointConfig {
    let mut config = EndpointConfig::default();
    config.cid_generator(move || Box::new(RandomConnectionIdGenerator::new(connection_id_length)));
    config.max_udp_payload_size(PACKET).expect("QUIC allows it");
    config
}

/// Enough for a browser's request for a session, which is all that is read from a stream.
#[cfg(feature = "server")]
pub const STREAM_WINDOW: u16 = 16 * 1024;

/// HTTP/3 needs one stream for its request, three for itself, and some that a browser may open to
/// see that unknown ones are ignored.
#[cfg(feature = "server")]
pub fn transport_with_streams() -> Arc<TransportConfig> {
    let mut config = transport();
    config
        .max_concurrent_bidi_streams(1u8.into())
        .max_concurrent_uni_streams(6u8.into())
        .stream_receive_window(STREAM_WINDOW.into())
        .receive_window(STREAM_WINDOW.into());
    Arc::new(config)
}

pub fn transport() -> TransportConfig {
    let mut lazy = AckFrequencyConfig::default();
    // QUIC cuts the delay down to the round trip. Most of its acks then ride on the link's packets.
    lazy.max_ack_delay(Some(Duration::from_secs(1)))
        .ack_eliciting_threshold(64u8.into())
        .reordering_threshold(0u8.into());
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams(0u8.into())
        .max_idle_timeout(None)
        .mtu_discovery_config(None)
        // A lost handshake packet is then resent after 150 ms, not after a second.
        .initial_rtt(Duration::from_millis(50))
        .ack_frequency_config(Some(lazy))
        .congestion_controller_factory(Arc::new(OpenWindow::default()));
    config
}

/// A window that does not bind. If one filled up in an outage, only QUIC's probe timer could send,
/// and that doubles without limit.
#[derive(Clone, Default)]
struct OpenWindow {
    last_sent: u64,
    /// On a new path, the first packet sent stands in for it.
    last_acked: Option<u64>,
}

impl Controller for OpenWindow {
    fn on_sent(&mut self, _: Instant, _: u64, packet: u64) {
        self.last_sent = packet;
        self.last_acked.get_or_insert(packet);
    }

    fn on_end_acks(&mut self, _: Instant, _: u64, _: bool, largest: Option<u64>) {
        self.last_acked = self.last_acked.max(largest);
    }

    fn on_congestion_event(&mut self, _: Instant, _: Instant, _: bool, _: u64) {}

    fn on_mtu_update(&mut self, _: u16) {}

    fn window(&self) -> u64 {
        let is_withheld = self.last_sent > self.last_acked.unwrap_or(0) + MAX_UNACKED;
        if is_withheld { PACKET.into() } else { WINDOW }
    }

    fn initial_window(&self) -> u64 {
        WINDOW
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(self.clone())
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

impl ControllerFactory for OpenWindow {
    fn build(self: Arc<Self>, _: Instant, _: u16) -> Box<dyn Controller> {
        self.clone_box()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_shuts_while_acks_are_withheld() {
        let (mut controller, now) = (OpenWindow::default(), Instant::now());
        let first = 10 * MAX_UNACKED;
        (first..=first + MAX_UNACKED).for_each(|packet| controller.on_sent(now, 30, packet));
        assert_eq!(controller.window(), WINDOW);
        controller.on_sent(now, 30, first + MAX_UNACKED + 1);
        assert_eq!(controller.window(), u64::from(PACKET));
        controller.on_end_acks(now, 0, false, Some(first + 1));
        assert_eq!(controller.window(), WINDOW);
    }
}
