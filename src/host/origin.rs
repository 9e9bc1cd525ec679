//! An origin's links: which one a hello belongs to, and one turn of each.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use web_time::Instant;

use super::{
    link::{self, CarrierIo},
    next::Next,
};
use crate::{
    link::{Carrier, ChannelId, Directory, End, Hello, LinkParams, OriginLink, Rejection},
    message::{Opening, Reason},
};

/// What an idle link and its carrier count for. What it holds counts in steps of the same size.
pub const LINK_MEMORY: usize = 32 * 1024;
/// By now QUIC has gone back to the old address if the new one did not answer.
const ADDRESS_PROBATION: Duration = Duration::from_secs(3);
const ADDRESS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub trait OriginIo {
    fn carrier(&mut self) -> &mut impl CarrierIo;

    /// Where the carrier's packets come from now, if that can change.
    fn remote_address(&self) -> Option<SocketAddr>;

    /// Starts a session. It is owed an answer, and must be released whatever that is.
    fn open(&mut self, id: ChannelId, opening: Opening, client: LinkedClient);

    /// Counts the link's memory, and says whether it may keep that much.
    fn charge(&mut self, bytes: usize, can_be_shed: bool) -> bool;

    /// Takes a link that is over out of the directory.
    fn unlist(&mut self, reason: Reason);
}

#[derive(Clone, Copy, Debug)]
pub struct LinkedClient {
    pub address: SocketAddr,
    /// Where its link was at its first session. `None` if a point of presence vouches for it.
    pub first_address: Option<IpAddr>,
}

/// What an origin knows of the edge behind a new carrier.
#[derive(Clone, Copy, Debug)]
pub struct EdgeInfo {
    pub address: SocketAddr,
    /// It is a point of presence: it speaks for its clients, and has too many of them to be shed.
    pub is_certified: bool,
    pub max_sessions: usize,
}

/// The link that a hello resumes, or else a new one, of which the directory files what `keep` makes.
/// `new_link` is told how many there are, and gives `None` if there is no room for another.
pub fn find_link<T: Clone>(
    directory: &mut Directory<T>,
    (hello, now): (&Hello, Instant),
    is_replica: bool,
    new_link: impl FnOnce(usize) -> Option<LinkParams>,
    keep: impl FnOnce(OriginLink) -> T,
) -> Result<T, Rejection> {
    if let Some(link) = directory.find(hello) {
        return Ok(link.clone());
    }
    // It may have lived on a replica that is gone, so nothing that was sent on it counts as unseen.
    if is_replica && let Some(secret) = hello.resume {
        directory.remove(now, secret.digest());
    }
    let params = new_link(directory.count()).ok_or(Rejection::Full)?;
    Ok(directory.create(now, hello, params, keep).clone())
}

#[derive(Debug, Default)]
pub struct OriginHost {
    address: Option<EdgeAddress>,
    is_certified: bool,
    first_address: Option<IpAddr>,
    has_ended: bool,
}

impl OriginHost {
    /// A carrier has greeted the link. If this says so, it replaces the present one; else drop it.
    pub fn greet(
        &mut self,
        end: &mut OriginLink,
        (hello, carrier): (&Hello, Carrier),
        edge: EdgeInfo,
        now: Instant,
    ) -> bool {
        let wins = end.handle_hello(now, hello, carrier);
        if wins {
            end.channels().limits.sessions = edge.max_sessions;
            self.address = Some(EdgeAddress::new(edge.address, now));
            self.is_certified = edge.is_certified;
        }
        wins
    }

    /// Ends the link. The first reason given is the one that its sessions hear.
    pub fn end(&mut self, end: &mut OriginLink, reason: Reason, io: &mut impl OriginIo) {
        if !std::mem::replace(&mut self.has_ended, true) {
            end.end(io.carrier().now(), reason);
            io.carrier().hang_up();
            io.unlist(reason);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn turn(&mut self, end: &mut OriginLink, io: &mut impl OriginIo) -> Next {
        let has_unread = link::receive(end, io.carrier());
        let now = io.carrier().now();
        end.handle_timeout(now);
        self.open_sessions(end, io, now);
        let bytes = LINK_MEMORY + end.channels().unowned_bytes() / LINK_MEMORY * LINK_MEMORY;
        if end.is_over() {
            self.end(end, Reason::HoldExpired, io);
        }
        if !io.charge(bytes, bytes > LINK_MEMORY && !self.is_certified) {
            self.end(end, Reason::Overloaded, io);
        }
        if self.has_ended {
            return if end.channels().is_empty() { Next::Never } else { Next::Idle };
        }
        let next = link::transmit(end, io.carrier(), now);
        if has_unread { Next::Now } else { next }
    }

    fn open_sessions(&mut self, end: &mut OriginLink, io: &mut impl OriginIo, now: Instant) {
        let Some(address) = &mut self.address else { return };
        address.follow(now, || io.remote_address());
        while let Some((id, opening)) = end.poll_opening() {
            let first_address = Some(*self.first_address.get_or_insert(address.believed.ip()));
            let client = match end.claimed_client(id) {
                Some(address) if self.is_certified => LinkedClient { address, first_address: None },
                _ => LinkedClient { address: address.believed, first_address },
            };
            io.open(id, opening, client);
        }
    }
}

/// Where an edge is. A QUIC packet can claim any address, so a new one counts once it has lasted.
#[derive(Debug)]
struct EdgeAddress {
    believed: SocketAddr,
    last_seen: SocketAddr,
    seen_since: Instant,
    checked_at: Instant,
}

impl EdgeAddress {
    fn new(address: SocketAddr, now: Instant) -> Self {
        Self { believed: address, last_seen: address, seen_since: now, checked_at: now }
    }

    fn follow(&mut self, now: Instant, current: impl FnOnce() -> Option<SocketAddr>) {
        if now < self.checked_at + ADDRESS_CHECK_INTERVAL {
            return;
        }
        self.checked_at = now;
        let Some(current) = current() else { return };
        if current != self.last_seen {
            self.last_seen = current;
            self.seen_since = now;
        } else if now >= self.seen_since + ADDRESS_PROBATION {
            self.believed = current;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_address_is_believed_once_it_has_lasted() {
        let [old, new] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 7)));
        let start = Instant::now();
        let mut address = EdgeAddress::new(old, start);
        let believed = [new, new, old, new, new, new, new].into_iter().zip(1..).map(|(seen, n)| {
            address.follow(start + ADDRESS_CHECK_INTERVAL * n, || Some(seen));
            address.believed
        });
        assert!(believed.eq([old, old, old, old, old, old, new]));
    }
}
