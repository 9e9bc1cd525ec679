//! The first dial of a session that starts with no server, since its client's login may show that
//! it belongs to another session or another server.

use std::time::Duration;

use web_time::Instant;

use super::{action::Action, context::Context};

/// A client that says nothing for this long may be waiting for the server to speak.
const FIRST_MESSAGE_TIMEOUT: Duration = Duration::from_millis(500);
/// This allows for a probe of a held session, and for all the tries of a connect.
const DIAL_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(super) struct DeferredDial {
    /// When to dial even though the client has sent nothing.
    dial_at: Option<Instant>,
    is_dialling: bool,
    give_up_at: Instant,
}

impl DeferredDial {
    pub fn new(cx: &mut Context) -> Self {
        cx.sides.server.detach(cx.now);
        // A server that was never there is not away, so nothing stands in for its heartbeats.
        cx.sides.server.come_back();
        let dial_at = Some(cx.now + FIRST_MESSAGE_TIMEOUT);
        Self { dial_at, is_dialling: false, give_up_at: cx.now + DIAL_TIMEOUT }
    }

    /// Dials, unless the session is still looking for a held one that would take its client.
    pub fn start(&mut self, is_searching: bool, cx: &mut Context) {
        self.dial_at = None;
        if !self.is_dialling && !is_searching {
            self.is_dialling = true;
            cx.emit(Action::Dial);
        }
    }

    pub fn is_dialling(&self) -> bool {
        self.is_dialling
    }

    pub fn has_failed(&self, now: Instant) -> bool {
        self.give_up_at <= now
    }

    pub fn deadline(&self) -> Instant {
        self.dial_at.unwrap_or(self.give_up_at)
    }
}
