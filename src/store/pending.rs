//! Bounds the memory of settlements that wait for a slow or absent backend.

use std::sync::Arc;

use crate::{
    limits::{Account, Charge, Memory, Seniority},
    message::Settlement,
};

/// What a settlement's task and its held claim take, beside the reply.
const OVERHEAD: usize = 2048;
/// The smallest budget, which has room for one reply of the largest size that is kept by default.
const MIN_BYTES: usize = 48 << 20;

/// Waiting writes count against `memory`, and have a budget of a quarter of it, so that an outage
/// of the store leaves room for the traffic that needs no store.
pub struct PendingWrites {
    process: Arc<Memory>,
    own: Arc<Memory>,
}

impl PendingWrites {
    pub fn new(process: &Arc<Memory>) -> Self {
        Self { process: process.clone(), own: Memory::new(MIN_BYTES.max(process.limit() / 4)) }
    }

    /// Whether a client may make a claim, which will have to be settled.
    pub fn has_room(&self, account: Account) -> bool {
        self.own.has_room(account.address.ip(), Seniority::Playing)
    }

    /// Counts a settlement until the charges are dropped. A reply that has no room is left out, and
    /// the record then says only that the request ran.
    pub fn admit(&self, account: Account, settlement: &mut Settlement) -> [Charge; 2] {
        let address = account.address.ip();
        let mut own = self.own.charge(address, OVERHEAD);
        if let Settlement::Replied(reply) = settlement {
            // The record is a second copy of the reply.
            own.set(OVERHEAD + 2 * reply.len());
            if !self.own.has_room(address, Seniority::Newcomer) {
                *settlement = Settlement::Executed;
                own.set(OVERHEAD);
            }
        }
        [self.process.charge(address, own.bytes()), own]
    }
}
