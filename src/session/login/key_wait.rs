//! Holds a login back while the key of its token is being fetched. A server often has a new key
//! sooner than the sidecar, and would accept a login that names no player here.

use std::time::Duration;

use web_time::Instant;

use crate::{protocol::Packet, rules::MAX_KEY_WAIT, session::context::Context};

/// A session is not told when a fetch ends, so it looks this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// One login starts at most one fetch, since any client can name a key that does not exist.
#[derive(Debug, Default)]
pub(super) struct KeyWait {
    until: Option<Instant>,
    next_check: Option<Instant>,
}

impl KeyWait {
    /// Starts a fetch if the login needs one. Returns when to ask again, if the login has to wait.
    pub fn request(&mut self, login: &Packet, cx: &Context) -> Option<Instant> {
        let identity = cx.rules.player.as_ref()?;
        if self.until.is_none() && identity.fetch_login_key(&cx.codec, login).is_some() {
            self.until = Some(cx.now + MAX_KEY_WAIT);
        }
        let is_waiting =
            cx.now < self.until? && identity.verifiers().any(|it| it.is_fetching_keys());
        self.next_check = is_waiting.then(|| cx.now + CHECK_INTERVAL);
        self.next_check
    }

    pub fn expire(&mut self, now: Instant) {
        self.next_check.take_if(|check| *check <= now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_check
    }
}
