//! Reads the balances of the resource guard from a session's messages.

use super::context::Context;
use crate::{
    protocol::Packet,
    rules::{Route, Spend},
};

/// The balances that a request says the player saw, if its route spends any.
pub(super) fn spend_of(request: &Packet, route: &Route, cx: &mut Context) -> Option<Box<Spend>> {
    if route.spends.is_empty() {
        return None;
    }
    let seen = route.spends.iter();
    let seen = seen.map(|(resource, path)| (resource.clone(), cx.codec.field(request, path)));
    Some(Box::new(Spend::new(cx.player.state().balances(), seen)))
}

/// Notes the balances in a message from the server.
pub(super) fn observe(packet: &Packet, cx: &mut Context) {
    for (resource, paths) in &cx.rules.resources {
        if let Some(value) = paths.iter().find_map(|path| cx.codec.field(packet, path)) {
            cx.player.state().balances().observe(resource, value);
        }
    }
}

/// Forgets the balances, since the session may have missed a change.
pub(super) fn forget(cx: &mut Context) {
    if !cx.rules.resources.is_empty() {
        cx.player.state().balances().forget();
    }
}
