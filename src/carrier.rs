//! Runs the link's machines: one task for each link moves packets between its end and its carrier,
//! and each session gets a [`Peer`](crate::net::Peer) for its channel.

mod edge;
mod origin;
mod pump;
mod shared;

pub use edge::Edge;
pub use origin::{NewChannel, Origin, OriginContext};

use crate::{config, link::Limits};

/// Above the largest packet that the link sends over TCP.
const PACKET_LIMIT: usize = 16 * 1024;

fn limits(settings: &config::Proxy) -> Limits {
    Limits { message: settings.rules.limits.message, sessions: settings.limits.sessions_per_link }
}
