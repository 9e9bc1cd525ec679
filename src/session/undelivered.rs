//! Reports the messages that a session gives up on, and that no error reply accounts for.

use super::{
    action::{Action, Undelivered},
    context::Context,
    packets::is_request,
    part::HAS_RULES,
};
use crate::{
    message::{Close, Frame, Outcome, Reason, Side},
    protocol::{Kind, Packet},
};

const CLIENT_GONE: &str = "client_gone";

pub(super) fn report(
    to: Side,
    packets: impl IntoIterator<Item = Packet>,
    outcome: Outcome,
    cx: &mut Context,
) {
    if let Some(undelivered) = describe(to, packets, outcome, cx) {
        cx.emit(Action::Undelivered(Box::new(undelivered)));
    }
}

/// Drops what is queued for a side that is dead, and reports it.
pub(super) fn abort(side: Side, close: Close, cx: &mut Context) {
    let unsent = match side {
        Side::Client => packets_in(cx.sides.client.frames(), cx),
        Side::Server => cx.send_queue.abandon().collect(),
    };
    report(side, unsent, Outcome::NotExecuted, cx);
    cx.sides[side].abort(close);
}

/// Leaves out heartbeats and handshakes, which nobody misses, and requests, which get an error.
#[cold]
pub(super) fn describe(
    to: Side,
    packets: impl IntoIterator<Item = Packet>,
    outcome: Outcome,
    cx: &Context,
) -> Option<Undelivered> {
    if !HAS_RULES {
        return None;
    }
    let is_missed = |packet: &Packet| {
        let is_answered = to == Side::Server && is_request(packet);
        !(is_answered || packet.kind.is_heartbeat() || packet.kind == Kind::Handshake)
    };
    let packets: Vec<_> = packets.into_iter().filter(is_missed).collect();
    let reason = match cx.closing.reason() {
        Some(reason) => reason.label(),
        None if to == Side::Server && !cx.sides.server.is_listening() => {
            Reason::UpstreamUnavailable.label()
        }
        None => CLIENT_GONE,
    };
    let since = cx.sides[to].away_since();
    (!packets.is_empty()).then_some(Undelivered { to, packets, reason, outcome, since })
}

/// Reads again the frames that were queued for the client.
pub(super) fn packets_in<'a>(frames: impl Iterator<Item = &'a Frame>, cx: &Context) -> Vec<Packet> {
    let packet = |frame: &Frame| match frame {
        Frame::Data(message) => Some(cx.codec.classify(Side::Server, message.clone())),
        _ => None,
    };
    frames.filter_map(packet).collect()
}
