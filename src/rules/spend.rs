//! The resource guard: refuses a spend that was decided on a balance which is no longer true.
//!
//! The sidecar only watches the server, so whenever it might have missed a change it forgets the
//! value, and an unknown value lets every spend through.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::{message::Cause, protocol::Value};

/// A longer value is not taken for a balance.
const MAX_VALUE_LEN: usize = 256;

/// Named values for the template of an error.
pub(super) type Details = Vec<(&'static str, Value)>;

/// One player's balances, by resource. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Balances(Arc<Mutex<BTreeMap<String, Balance>>>);

#[derive(Debug, Default)]
struct Balance {
    value: Option<Value>,
    spending: bool,
}

impl Balances {
    /// Notes a balance that the server has sent.
    pub fn observe(&self, resource: &str, value: Value) {
        self.0.lock().entry(resource.to_owned()).or_default().value = Some(value).filter(is_short);
    }

    pub fn forget(&self) {
        for balance in self.0.lock().values_mut() {
            balance.value = None;
        }
    }
}

/// The balances that one request says it saw. Once begun, it is the only spend of them in flight
/// until it is dropped.
#[derive(Debug)]
pub struct Spend {
    balances: Balances,
    seen: Vec<(String, Option<Value>)>,
    is_begun: bool,
}

impl Spend {
    pub fn new(balances: Balances, seen: impl Iterator<Item = (String, Option<Value>)>) -> Self {
        let seen = seen.map(|(resource, value)| (resource, value.filter(is_short))).collect();
        Self { balances, seen, is_begun: false }
    }

    /// Fails with the cause, and the details for its error.
    pub(super) fn begin(&mut self) -> Result<(), (Cause, Details)> {
        if self.is_begun {
            return Ok(());
        }
        let mut balances = self.balances.0.lock();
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
        self.is_begun = true;
        Ok(())
    }
}

impl Drop for Spend {
    fn drop(&mut self) {
        if self.is_begun {
            let mut balances = self.balances.0.lock();
            for (resource, _) in &self.seen {
                balances.remove(resource);
            }
        }
    }
}

/// JSON often carries a 64-bit number as text in one direction only.
fn is_same(a: &Value, b: &Value) -> bool {
    a == b || a.as_int().is_some_and(|a| b.as_int() == Some(a))
}

fn is_short(value: &Value) -> bool {
    value.to_bytes().len() <= MAX_VALUE_LEN
}
