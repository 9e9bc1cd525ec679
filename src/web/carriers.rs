//! A browser's carriers and dials, as the link's host sees them.

use std::{
    collections::VecDeque,
    fmt::Display,
    io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use web_time::{Instant, SystemTime};

use super::runtime::{Runtime, now};
use crate::{
    host::{CarrierIo, Dial, EdgeIo, Received},
    link::{Carrier, Secret},
};

/// A browser chooses among a name's addresses by itself, and does not tell which one answered.
const UNKNOWN_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

pub struct Carriers {
    runtime: Runtime,
    received: VecDeque<Received>,
    /// The dial that has just ended, and whether it connected.
    dialled: Option<(Carrier, bool)>,
}

impl Carriers {
    pub fn new(runtime: Runtime) -> Self {
        Self { runtime, received: VecDeque::new(), dialled: None }
    }

    pub fn handle_packet(&mut self, packet: Bytes) {
        self.received.push_back(Received::Packet(packet));
    }

    pub fn handle_hangup(&mut self) {
        self.received.push_back(Received::Closed);
    }

    pub fn handle_dial(&mut self, carrier: Carrier, has_connected: bool) {
        self.dialled = Some((carrier, has_connected));
    }
}

impl EdgeIo for Carriers {
    type Connection = ();

    fn carrier(&mut self) -> &mut impl CarrierIo {
        self
    }

    fn wall_clock(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn dial(&mut self, dial: Dial) {
        self.runtime.dial(dial.carrier == Carrier::Udp);
    }

    fn cancel_dials(&mut self, carrier: Carrier) {
        self.runtime.cancel_dial(carrier == Carrier::Udp);
    }

    /// A browser never says why a dial has failed, so none is taken for a refusal.
    fn poll_dial(&mut self) -> Option<(Dial, io::Result<(SocketAddr, ())>)> {
        let (carrier, has_connected) = self.dialled.take()?;
        let result = if has_connected {
            Ok((UNKNOWN_ADDRESS, ()))
        } else {
            Err(io::ErrorKind::TimedOut.into())
        };
        Some((Dial { carrier, origin: 0, preferred: None }, result))
    }

    fn attach(&mut self, _: Dial, (): ()) {
        self.received.clear();
        self.runtime.attach();
    }

    /// A link ends with its page, so there is no next run.
    fn remember(&mut self, _: Secret) {}

    /// The browser's console already shows each failed dial.
    fn warn(&mut self, _: usize, _: &dyn Display) {}
}

impl CarrierIo for Carriers {
    fn now(&self) -> Instant {
        now()
    }

    fn receive(&mut self) -> Option<Received> {
        self.received.pop_front()
    }

    fn poll_blocked(&mut self) -> bool {
        self.runtime.is_blocked()
    }

    fn datagram_size(&mut self) -> Option<usize> {
        self.runtime.datagram_size()
    }

    fn send(&mut self, packet: Bytes) {
        self.runtime.send_packet(&packet);
    }

    fn hang_up(&mut self) {
        self.received.clear();
        self.runtime.hang_up();
    }
}
