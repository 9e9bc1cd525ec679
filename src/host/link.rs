//! One turn of either end of a link: packets in, timeouts, packets out.

use std::time::Duration;

use bytes::Bytes;
use web_time::Instant;

use super::next::Next;
use crate::link::End;

/// What one turn takes in and sends out before other tasks get theirs. An ack covers twice as many
/// packets.
const PACKETS_IN: usize = 64;
const BYTES_OUT: usize = 64 * 1024;
/// How often timeouts are looked at while the carrier takes nothing.
const BLOCKED_TICK: Duration = Duration::from_millis(10);

/// A link's present carrier, if it has one, and its clock. A method that has nothing to give sees to
/// it that the link gets another turn once it has.
pub trait CarrierIo {
    /// It is read for each packet, since the link measures its path by it.
    fn now(&self) -> Instant;

    fn receive(&mut self) -> Option<Received>;

    /// Says whether there is a carrier that takes nothing at the moment.
    fn poll_blocked(&mut self) -> bool;

    /// The largest packet, if the carrier is one of datagrams.
    fn datagram_size(&mut self) -> Option<usize>;

    fn send(&mut self, packet: Bytes);

    /// Drops the carrier.
    fn hang_up(&mut self);
}

pub enum Received {
    Packet(Bytes),
    /// Something that means nothing to the link, such as a WebSocket ping.
    Other,
    Closed,
}

/// Says whether more may be waiting.
pub(super) fn receive(end: &mut impl End, io: &mut impl CarrierIo) -> bool {
    for _ in 0..PACKETS_IN {
        match io.receive() {
            None => return false,
            Some(Received::Packet(packet)) => end.handle_packet(io.now(), &packet),
            Some(Received::Other) => {}
            Some(Received::Closed) => {
                io.hang_up();
                end.handle_hangup(io.now());
            }
        }
    }
    true
}

/// Sends what is due, and says when more will be.
pub(super) fn transmit(end: &mut impl End, io: &mut impl CarrierIo, now: Instant) -> Next {
    if let Some(size) = io.datagram_size() {
        end.set_packet_size(size);
    }
    let mut sent = 0;
    // What the carrier cannot take has to stay in the link, which otherwise cannot tell that it is
    // behind.
    while !io.poll_blocked() {
        let Some(packet) = end.poll_transmit(now) else {
            return end.poll_timeout().map_or(Next::Idle, Next::At);
        };
        sent += packet.len();
        io.send(packet);
        if sent >= BYTES_OUT {
            return Next::Now;
        }
    }
    end.poll_timeout().map_or(Next::Idle, |due| Next::At(due.max(now + BLOCKED_TICK)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::{Channels, Report};

    /// Has this many packets to send.
    struct Backlog(usize);

    impl End for Backlog {
        fn channels(&mut self) -> &mut Channels {
            unreachable!("sending needs no channels")
        }

        fn handle_packet(&mut self, _: Instant, _: &[u8]) {}

        fn handle_hangup(&mut self, _: Instant) {}

        fn handle_timeout(&mut self, _: Instant) {}

        fn set_packet_size(&mut self, _: usize) {}

        fn poll_transmit(&mut self, _: Instant) -> Option<Bytes> {
            self.0 = self.0.checked_sub(1)?;
            Some(Bytes::from_static(b"packet"))
        }

        fn poll_timeout(&self) -> Option<Instant> {
            None
        }

        fn report(&self) -> Option<Report> {
            None
        }
    }

    /// Has room for this many packets.
    struct Room(usize);

    impl CarrierIo for Room {
        fn now(&self) -> Instant {
            Instant::now()
        }

        fn receive(&mut self) -> Option<Received> {
            None
        }

        fn poll_blocked(&mut self) -> bool {
            self.0 == 0
        }

        fn datagram_size(&mut self) -> Option<usize> {
            None
        }

        fn send(&mut self, _: Bytes) {
            self.0 = self.0.saturating_sub(1);
        }

        fn hang_up(&mut self) {}
    }

    #[test]
    fn what_a_carrier_cannot_take_stays_in_the_link() {
        let mut backlog = Backlog(10);
        transmit(&mut backlog, &mut Room(3), Instant::now());
        assert_eq!(backlog.0, 7);
    }
}
