//! What the hosts of the edges and of the origin's links see of the simulated world.

use std::{
    fmt::Display,
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use tideover::{
    host::{CarrierIo, Dial, EdgeIo, LinkedClient, OriginIo, Received},
    link::{Carrier, ChannelId, Secret},
    message::{Digest, Opening, Reason},
};

use super::{ADDRESS, Connection, Host, UP, World, inbound};

pub struct Io<'a> {
    pub world: &'a mut World,
    pub host: Host,
    /// The name of an origin's link.
    pub name: Option<Digest>,
}

impl Io<'_> {
    fn connection(&self) -> Option<usize> {
        self.world.carriers.get(&self.host).copied()
    }
}

impl CarrierIo for Io<'_> {
    fn now(&self) -> Instant {
        self.world.now
    }

    fn receive(&mut self) -> Option<Received> {
        let connection = self.connection()?;
        let arrived = self.world.connections[connection].arrived[inbound(self.host)].pop_front()?;
        Some(arrived.map_or(Received::Closed, Received::Packet))
    }

    fn poll_blocked(&mut self) -> bool {
        false
    }

    fn datagram_size(&mut self) -> Option<usize> {
        let is_udp = self.world.connections[self.connection()?].carrier == Carrier::Udp;
        is_udp.then_some(self.world.datagram_size)
    }

    fn send(&mut self, packet: Bytes) {
        self.world.transmit(self.host, Some(packet));
    }

    fn hang_up(&mut self) {
        self.world.hang_up(self.host);
    }
}

impl EdgeIo for Io<'_> {
    type Connection = ();

    fn carrier(&mut self) -> &mut impl CarrierIo {
        self
    }

    fn wall_clock(&self) -> Duration {
        self.world.now - self.world.began + self.world.slept
    }

    fn dial(&mut self, dial: Dial) {
        let world = &mut *self.world;
        if world.can_pass(dial.carrier) {
            let trips = if dial.carrier == Carrier::Udp { 1 } else { 3 };
            let done = world.now + world.networks[UP].conditions.delay * 2 * trips;
            world.dials.push((done, self.host, dial));
        }
    }

    fn cancel_dials(&mut self, carrier: Carrier) {
        self.world.dials.retain(|(_, host, dial)| (*host, dial.carrier) != (self.host, carrier));
    }

    fn poll_dial(&mut self) -> Option<(Dial, io::Result<(SocketAddr, ())>)> {
        let world = &mut *self.world;
        loop {
            let is_due = |&(done, host, _): &_| host == self.host && done <= world.now;
            let (_, _, dial) = world.dials.remove(world.dials.iter().position(is_due)?);
            if world.refuses_dials {
                return Some((dial, Err(io::ErrorKind::ConnectionRefused.into())));
            }
            if world.can_pass(dial.carrier) {
                return Some((dial, Ok((ADDRESS, ()))));
            }
        }
    }

    fn attach(&mut self, dial: Dial, (): ()) {
        self.world.connections.push(Connection {
            carrier: dial.carrier,
            readers: [None; 2],
            is_listening: true,
            is_severed: false,
            streams: Default::default(),
            arrived: Default::default(),
        });
        self.world.attach(self.host, self.world.connections.len() - 1);
    }

    fn remember(&mut self, secret: Secret) {
        self.world.secrets.insert(self.host, secret);
    }

    fn warn(&mut self, _: usize, _: &dyn Display) {}
}

impl OriginIo for Io<'_> {
    fn carrier(&mut self) -> &mut impl CarrierIo {
        self
    }

    fn remote_address(&self) -> Option<SocketAddr> {
        None
    }

    fn open(&mut self, id: ChannelId, opening: Opening, _: LinkedClient) {
        self.world.openings.push_back(((self.host, id), opening));
    }

    fn charge(&mut self, _: usize, _: bool) -> bool {
        true
    }

    fn unlist(&mut self, _: Reason) {
        self.world.directory.remove(self.world.now, self.name.unwrap());
    }
}
