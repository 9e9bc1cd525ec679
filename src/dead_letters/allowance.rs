//! Tells a client's few dead letters from a flood of them.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use super::letter::DeadLetter;
use crate::{
    limits::{Usage, network},
    message::Digest,
};

/// Some hundred letters in ten minutes, for a player or for a connection that names none.
const PER_CLIENT: (u64, Duration) = (32 << 10, Duration::from_secs(600));
/// At this pace, one address would need over a week to rotate a letter away.
const PER_NETWORK: (u64, Duration) = (8 << 20, Duration::from_secs(24 * 3600));

#[derive(Hash)]
enum Client {
    Player(Digest),
    Connection(Option<SocketAddr>),
}

pub(super) struct Allowances {
    clients: Usage,
    networks: Usage,
}

impl Allowances {
    pub fn new(now: Instant) -> Self {
        Self { clients: Usage::new(now), networks: Usage::new(now) }
    }

    /// Takes a letter from its sender's allowance, and returns whether that covered it.
    pub fn spend(&mut self, letter: &DeadLetter, bytes: usize, now: Instant) -> bool {
        let client = letter.player.map_or(Client::Connection(letter.address), Client::Player);
        let network: Option<IpAddr> = letter.address.map(|address| network(address.ip()));
        self.clients.expire(now);
        self.networks.expire(now);
        if self.clients.of(&client) >= PER_CLIENT.0 || self.networks.of(network) >= PER_NETWORK.0 {
            return false;
        }
        self.clients.add(client, bytes, PER_CLIENT.1, now);
        self.networks.add(network, bytes, PER_NETWORK.1, now);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Outcome;

    #[test]
    fn made_up_players_use_up_only_their_own_address() {
        let now = Instant::now();
        let mut allowances = Allowances::new(now);
        let mut spend = |host: u8, player: usize| {
            let letter = DeadLetter {
                player: Some(Digest::of([player.to_be_bytes()])),
                address: Some(([192, 0, 2, host], 1).into()),
                route: "buy",
                http_label: None,
                id: None,
                reason: "timeout",
                outcome: Outcome::Unknown,
                elapsed: Duration::ZERO,
                tries: 1,
                payload: None,
            };
            allowances.spend(&letter, 1024, now)
        };
        assert_eq!((0..1000).filter(|_| spend(1, 0)).count(), 32);
        assert!(spend(1, 1));
        assert!((2..20_000).filter(|&player| spend(1, player)).count() < 8192);
        assert!(spend(2, 20_000));
    }
}
