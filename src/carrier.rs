//! Runs the link's machines: one task for each link moves packets between its end and its carrier,
//! and each session gets a [`Peer`](crate::net::Peer) for its channel.

mod edge;
mod limits;
mod origin;
mod pump;
mod shared;

pub use edge::Edge;
pub use limits::PACKET_LIMIT;
pub use origin::{FirstSession, NewChannel, Origin, OriginContext};
