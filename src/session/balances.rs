//! The resource guard: refuses a spend that was decided on a balance which is no longer true.
//!
//! The sidecar only watches the server, so whenever it might have missed a change it forgets the
//! value, and an unknown value lets every spend through.

use super::{Matched, Player, Session};
use crate::{
    message::Cause,
    protocol::{Packet, Value},
};

/// Longer values are no balances.
const LONGEST_VALUE: usize = 256;

#[derive(Debug, Default)]
pub(super) struct Balance {
    value: Option<Value>,
    spending: bool,
}

/// The balances that one request says it saw. Once begun, it is the only spend of them in flight
/// until it is dropped.
#[derive(Debug)]
pub(super) struct Spend {
    seen: Vec<(String, Option<Value>)>,
    begun_for: Option<Player>,
}

/// The cause of a refused spend, and the details for its error.
pub(super) type Objection = (Cause, Vec<(&'static str, Value)>);

impl Spend {
    pub fn begin(&mut self, player: &Player) -> Result<(), Objection> {
        let balances = &mut player.state().balances;
        for (resource, seen) in &self.seen {
            let balance = balances.entry(resource.clone()).or_default();
            let name = ("resource", Value::Text(resource.clone().into()));
            if balance.spending {
                return Err((Cause::Busy, vec![name]));
            }
            let differs =
                |known: &mut Value| !seen.as_ref().is_some_and(|seen| is_same(known, seen));
            // Refusing once is enough: if the client insists, it may know better.
            if let Some(current) = balance.value.take_if(differs) {
                return Err((Cause::StaleBalance, vec![name, ("current", current)]));
            }
        }
        for (resource, _) in &self.seen {
            balances.insert(resource.clone(), Balance { value: None, spending: true });
        }
        self.begun_for = Some(player.clone());
        Ok(())
    }
}

impl Drop for Spend {
    fn drop(&mut self) {
        let Some(player) = &self.begun_for else { return };
        let balances = &mut player.state().balances;
        self.seen.iter().for_each(|(resource, _)| drop(balances.remove(resource)));
    }
}

/// JSON often carries a 64-bit number as text in one direction only.
fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.as_int().is_some_and(|a| b.as_int() == Some(a))
}

impl Session {
    pub(super) fn spend_of(&self, request: &Packet, route: &Matched) -> Option<Box<Spend>> {
        let seen = route.spends.iter().map(|(resource, path)| {
            (resource.clone(), self.codec.field(request, path).filter(is_short))
        });
        (!route.spends.is_empty())
            .then(|| Box::new(Spend { seen: seen.collect(), begun_for: None }))
    }

    pub(super) fn watch_balances(&mut self, packet: &Packet) {
        for (resource, paths) in &self.rules.resources {
            if let Some(value) = paths.iter().find_map(|path| self.codec.field(packet, path)) {
                let balances = &mut self.player.get_or_insert_default().state().balances;
                balances.entry(resource.clone()).or_default().value = Some(value).filter(is_short);
            }
        }
    }

    pub(super) fn forget_balances(&mut self) {
        if let Some(player) = &self.player {
            player.state().balances.values_mut().for_each(|balance| balance.value = None);
        }
    }
}

fn is_short(value: &Value) -> bool {
    value.to_bytes().len() <= LONGEST_VALUE
}
