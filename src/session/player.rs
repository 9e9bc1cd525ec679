//! The player that a session counts as, and so whose rate buckets and balances it uses.

use std::net::IpAddr;

use web_time::Instant;

use crate::{
    message::Digest,
    rules::{Player, Players},
};

#[derive(Debug)]
pub(super) struct CurrentPlayer {
    id: Option<Digest>,
    state: Option<Player>,
    address: IpAddr,
}

impl CurrentPlayer {
    pub fn new(address: IpAddr) -> Self {
        Self { id: None, state: None, address }
    }

    /// The hash of the player's secret.
    pub fn id(&self) -> Option<Digest> {
        self.id
    }

    pub fn set(&mut self, id: Option<Digest>, players: &Players, now: Instant) {
        if self.id != id {
            self.state = id.map(|id| self.look_up(id, players, now));
            self.id = id;
        }
    }

    /// The shared state of a player that this connection may become.
    pub fn look_up(&self, id: Digest, players: &Players, now: Instant) -> Player {
        players.get(id, self.address, now)
    }

    /// What the player's sessions share. A session with no player gets a state of its own.
    pub fn state(&mut self) -> &Player {
        self.state.get_or_insert_default()
    }

    pub fn last_login(&self) -> Option<Instant> {
        self.state.as_ref()?.last_login()
    }
}
