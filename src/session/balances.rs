//! Reads the balances of the resource guard from a session's messages.

use super::{Matched, Session};
use crate::{protocol::Packet, rules::Spend};

impl Session {
    pub(super) fn spend_of(&mut self, request: &Packet, route: &Matched) -> Option<Box<Spend>> {
        if route.spends.is_empty() {
            return None;
        }
        let balances = self.player.get_or_insert_default().balances();
        let seen = route.spends.iter();
        let seen = seen.map(|(resource, path)| (resource.clone(), self.codec.field(request, path)));
        Some(Box::new(Spend::new(balances, seen)))
    }

    pub(super) fn watch_balances(&mut self, packet: &Packet) {
        for (resource, paths) in &self.rules.resources {
            if let Some(value) = paths.iter().find_map(|path| self.codec.field(packet, path)) {
                self.player.get_or_insert_default().balances().observe(resource, value);
            }
        }
    }

    pub(super) fn forget_balances(&mut self) {
        if let Some(player) = &self.player
            && !self.rules.resources.is_empty()
        {
            player.balances().forget();
        }
    }
}
