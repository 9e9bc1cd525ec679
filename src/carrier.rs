//! Runs the link's machines: one task for each link moves packets between its end and its carrier,
//! and each session gets a [`Peer`](crate::net::Peer) for its channel.

mod edge;
mod limits;
#[cfg(feature = "server")]
mod origin;
mod pump;
mod shared;

pub use edge::{Edge, LastRun};
#[cfg(feature = "server")]
pub use limits::PACKET_LIMIT;
#[cfg(feature = "server")]
pub use origin::{FirstSession, NewChannel, Origin, OriginContext};
