//! Applies a route's rate to one player.

use std::time::{Duration, Instant};

use super::{players::Player, route::RateLimit};

#[derive(Clone, Debug)]
pub struct RateCheck {
    player: Player,
    limit: RateLimit,
    /// Counts the secrets from the client's address that the server has refused.
    refusals: Option<Player>,
}

impl RateCheck {
    pub fn new(player: Player, limit: RateLimit) -> Self {
        Self { player, limit, refusals: None }
    }

    /// For a player that is only a secret in a request. Anyone can make up such players, each with
    /// a full bucket, so one that the server has not accepted yet also needs room in `refusals`.
    pub fn unverified(player: Player, limit: RateLimit, refusals: Player) -> Self {
        Self { player, limit, refusals: Some(refusals) }
    }

    /// Takes a token, or says how long it is until there is one.
    pub fn take(&self, now: Instant) -> Result<(), Duration> {
        if let Some(refusals) = &self.refusals
            && !self.player.is_accepted(now)
        {
            refusals.take(self.limit, now)?;
            refusals.give_back(self.limit);
        }
        self.player.take(self.limit, now)
    }

    pub(super) fn give_back(&self) {
        self.player.give_back(self.limit);
    }

    /// Notes that the server has refused the request's secret.
    pub fn secret_refused(&self, now: Instant) {
        if let Some(refusals) = &self.refusals {
            // An empty bucket has nothing more to count.
            let _ = refusals.take(self.limit, now);
            self.player.set_accepted(None);
        }
    }

    pub fn secret_accepted(&self, now: Instant) {
        if self.refusals.is_some() {
            self.player.set_accepted(Some(now));
        }
    }
}
