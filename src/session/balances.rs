//! Reads the balances of the resource guard from the server's messages.

use super::{context::Context, part::HAS_RULES};
use crate::protocol::Packet;

/// Notes the balances in a message from the server.
pub(super) fn observe(packet: &Packet, cx: &mut Context) {
    for (resource, paths) in cx.rules.resources.iter().filter(|_| HAS_RULES) {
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
