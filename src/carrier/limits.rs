//! The limits of a link, at either end.

use crate::{config, link::Limits};

/// Above the largest packet that the link sends over TCP.
pub const PACKET_LIMIT: usize = 16 * 1024;

pub fn link_limits(settings: &config::Proxy) -> Limits {
    Limits { message: settings.rules.limits.message, sessions: settings.limits.sessions_per_link }
}
