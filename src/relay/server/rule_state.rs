//! What a proxy's rules remember, for sessions and HTTP requests alike.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    limits::{Charge, Memory},
    message::Digest,
    rules::Players,
    session::Shared,
    store::Store,
};

/// The table of players may take one of this many parts of `memory`.
const PLAYERS_PART: usize = 16;

pub(crate) struct RuleState {
    pub store: Store,
    /// Holds the records of `mode = "observe"`, which must not bind anything once it is turned off.
    pub dry_run_store: Store,
    pub shared: Arc<Shared>,
    memory: Arc<Memory>,
    players_charge: Mutex<Charge>,
}

impl RuleState {
    /// `name` keeps this proxy's records apart from those of others in the same store.
    pub fn new(name: &str, store: Store, dry_run_store: Store, memory: &Arc<Memory>) -> Self {
        Self {
            store,
            dry_run_store,
            shared: Arc::new(Shared::new(Digest::of(["proxy", name]))),
            memory: memory.clone(),
            players_charge: Mutex::new(memory.charge_shared(0)),
        }
    }

    /// Returns the table of players, after counting it against its part of `memory`.
    pub fn meter_players(&self) -> &Players {
        let players = &self.shared.players;
        players.set_limit(self.memory.limit() / PLAYERS_PART);
        self.players_charge.lock().set(players.bytes());
        players
    }
}
