//! Moves bytes: TCP, TLS, WebSocket, HTTP and QUIC. Nothing here looks inside a game's messages.

mod client;
pub mod http;
mod peer;
mod peer_stream;
pub mod polling;
mod ports;
pub mod proxy_header;
pub mod quic;
mod raw;
mod shutdown;
mod socket;
mod stream;
pub mod tcp;
mod timer;
pub mod tls;
pub(crate) mod tracked;
mod udp;
mod url;
pub mod websocket;

pub use client::{Client, ForwardedClient, Networks, Via, X_FORWARDED_PROTO};
pub use peer::Peer;
pub use peer_stream::PeerStream;
pub use ports::Ports;
pub use raw::raw_peer;
pub use shutdown::Shutdown;
pub use socket::{close_gently, lingering};
pub use stream::{Io, Stream};
pub use timer::Timer;
pub use url::in_ascii;
