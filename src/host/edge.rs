//! One turn of an edge's link: which origin it dials, and which dial becomes its carrier.

use std::{
    fmt::Display,
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

use web_time::Instant;

use super::{
    link::{self, CarrierIo},
    next::Next,
};
use crate::link::{Carrier, Command, EdgeLink, End, Secret};

const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A connection, with the address that answered.
type DialResult<C> = io::Result<(SocketAddr, C)>;

pub trait EdgeIo {
    type Connection;

    fn carrier(&mut self) -> &mut impl CarrierIo;

    /// The time on a clock that runs on while the device sleeps.
    fn wall_clock(&self) -> Duration;

    fn dial(&mut self, dial: Dial);

    fn cancel_dials(&mut self, carrier: Carrier);

    /// A dial that has ended.
    fn poll_dial(&mut self) -> Option<(Dial, DialResult<Self::Connection>)>;

    /// Makes a connection the carrier, in place of any other.
    fn attach(&mut self, dial: Dial, connection: Self::Connection);

    /// Keeps the link's secret for the next run.
    fn remember(&mut self, secret: Secret);

    /// Tells the operator why there is no link to this origin.
    fn warn(&mut self, origin: usize, cause: &dyn Display);
}

#[derive(Clone, Copy, Debug)]
pub struct Dial {
    pub carrier: Carrier,
    /// Its position among the edge's upstreams.
    pub origin: usize,
    /// The address that answered last, which is tried first.
    pub preferred: Option<SocketAddr>,
}

/// An edge keeps to one of its origins for as long as it can.
#[derive(Debug)]
pub struct EdgeHost {
    origins: usize,
    origin: usize,
    address: Option<SocketAddr>,
    warned_at: Option<Instant>,
}

impl EdgeHost {
    /// `origins` counts the edge's upstreams.
    pub fn new(origins: usize) -> Self {
        Self { origins, origin: 0, address: None, warned_at: None }
    }

    pub fn turn(&mut self, end: &mut EdgeLink, io: &mut impl EdgeIo) -> Next {
        end.handle_clocks(io.carrier().now(), io.wall_clock());
        // A sleep may have cost the link its carrier, which must go before a new one is attached.
        self.execute_commands(end, io);
        while let Some((dial, result)) = io.poll_dial() {
            match result {
                Ok((address, connection))
                    if end.handle_connected(io.carrier().now(), dial.carrier) =>
                {
                    self.origin = dial.origin;
                    self.address = Some(address);
                    io.attach(dial, connection);
                }
                Ok(_) => {}
                Err(error) => self.handle_failed_dial(dial, &error, end, io),
            }
        }
        let has_unread = link::receive(end, io.carrier());
        let now = io.carrier().now();
        end.handle_timeout(now);
        let has_dialled = self.execute_commands(end, io);
        let next = link::transmit(end, io.carrier(), now);
        // A new dial has to be polled once before it can wake the edge.
        if has_unread || has_dialled { Next::Now } else { next }
    }

    /// Says whether a dial was started.
    fn execute_commands(&mut self, end: &mut EdgeLink, io: &mut impl EdgeIo) -> bool {
        let mut has_dialled = false;
        while let Some(command) = end.poll_command() {
            match command {
                Command::Dial(carrier) => {
                    io.dial(Dial { carrier, origin: self.origin, preferred: self.address });
                    has_dialled = true;
                }
                Command::Cancel(carrier) => io.cancel_dials(carrier),
                Command::HangUp(rejection) => {
                    io.carrier().hang_up();
                    if let Some(rejection) = rejection {
                        self.warn(self.origin, &rejection, io);
                    }
                }
                Command::Remember(secret) => io.remember(secret),
            }
        }
        has_dialled
    }

    fn handle_failed_dial(
        &mut self,
        dial: Dial,
        error: &io::Error,
        end: &mut EdgeLink,
        io: &mut impl EdgeIo,
    ) {
        // UDP may be blocked on its own, so only TCP tells anything about the origin.
        if dial.carrier == Carrier::Udp {
            return end.handle_dial_failed(dial.carrier);
        }
        match error.kind() {
            ErrorKind::TimedOut | ErrorKind::NetworkUnreachable | ErrorKind::HostUnreachable => {
                end.handle_dial_failed(dial.carrier);
            }
            ErrorKind::Unsupported => end.handle_no_origin(io.carrier().now()),
            _ => end.handle_dial_refused(io.carrier().now()),
        }
        // While an edge has sessions at its origin, silence is more likely its own network than the
        // origin, so it moves on only if it is refused.
        if error.kind() == ErrorKind::ConnectionRefused || !end.is_bound() {
            self.origin = (dial.origin + 1) % self.origins;
        }
        self.warn(dial.origin, error, io);
    }

    fn warn(&mut self, origin: usize, cause: &dyn Display, io: &mut impl EdgeIo) {
        let now = io.carrier().now();
        if self.warned_at.is_none_or(|at| now >= at + WARNING_INTERVAL) {
            self.warned_at = Some(now);
            io.warn(origin, cause);
        }
    }
}
