//! The link between an edge and its origin: sessions carried in order, exactly once, over carriers
//! that lose packets, stall and get replaced. `docs/link.md` describes it and its wire format.
//!
//! An [`EdgeLink`] and an [`OriginLink`] are the two ends. Each owns the [`Channels`] of its
//! sessions, which last, and a path for its present carrier, which does not.

mod carrier;
mod channel;
mod channels;
mod command;
mod core;
mod dialer;
#[cfg(feature = "server")]
mod directory;
mod edge;
mod end;
mod envelope;
mod fallback;
mod greeting;
mod item;
#[cfg(feature = "server")]
mod origin;
mod pairing;
mod path;
mod queues;
mod status;
mod wire;

pub use carrier::Carrier;
pub use channels::{Channels, Limits};
pub use command::Command;
#[cfg(feature = "server")]
pub use directory::{Directory, LinkParams};
pub use edge::{ConnectTimeouts, EdgeLink, EdgeOptions};
pub use end::End;
pub use envelope::{ChannelId, MIN_PACKET};
pub use greeting::{Features, Hello, Rejection, Secret};
#[cfg(feature = "server")]
pub use origin::OriginLink;
pub use pairing::{
    Announcement, BrowserRequest, EDGE_HEADER, LINK_PATH, ONE_HOP_TOKEN, Pairing, SUBPROTOCOL,
    join_packets, take_packet,
};
pub use path::{Counts, Report};
use queues::shrink_if_drained;
pub use status::LinkStatus;
