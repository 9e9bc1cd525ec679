//! Who is charged for the use of a shared resource.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use crate::message::Digest;

/// A client. Its address is always charged as well as its player, since tokens can be made up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account {
    /// Behind a trusted balancer, this is the client's IP address with the balancer's port.
    pub address: SocketAddr,
    pub player: Option<Digest>,
}

impl Account {
    pub fn new(address: SocketAddr, player: Option<Digest>) -> Self {
        Self { address, player }
    }

    pub fn network(&self) -> IpAddr {
        network(self.address.ip())
    }
}

/// The addresses that count as one. An IPv6 subscriber has a whole /64 to choose from.
pub fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address @ IpAddr::V4(_) => address,
    }
}
