//! How a session gets its server.

use std::sync::Arc;

use http::StatusCode;

use crate::{
    message::{Opening, Terms},
    session::{Dialled, Route, Rules},
};

/// What decides whether the server is dialled before the client is accepted, or once it has spoken.
#[derive(Clone, Copy, Debug)]
pub struct FirstDial {
    pub is_linked: bool,
    pub has_several_servers: bool,
    /// The sidecar knows what the server would answer to this upgrade.
    pub can_predict_acceptance: bool,
}

impl FirstDial {
    /// The dial waits for a login that picks the server, or that may lead to a held session.
    pub fn is_deferred(self, rules: &Rules, opening: &Opening) -> bool {
        let login_picks_server = self.has_several_servers
            && !rules.observe
            && rules.may_dial_late(opening)
            && rules.login_comes_first();
        let may_resume = !self.is_linked && rules.dials_late(opening);
        login_picks_server || (may_resume && self.can_predict_acceptance)
    }
}

/// Whether a dial that was answered with this status is worth repeating.
pub fn failed_dial(status: StatusCode) -> Dialled {
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        Dialled::Unreachable
    } else {
        Dialled::Refused
    }
}

/// For a session that relays to another replica, which applies the rules and keeps the time. The
/// relay only answers what is pending when that replica dies.
pub fn relay_rules(full: &Rules) -> (Arc<Rules>, Option<Terms>) {
    let fallback = Route { error: full.fallback.error.clone(), ..Route::default() };
    let rules = Rules { protocol: full.protocol.clone(), fallback, ..full.pass_through() };
    let mut terms = Terms { timeout: None, ..full.terms() };
    for route in &mut terms.routes {
        route.timeout = None;
    }
    (Arc::new(rules), Some(terms))
}
