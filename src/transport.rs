//! Moves bytes: TCP, TLS, WebSocket, HTTP and QUIC. Nothing here looks inside a game's messages.

mod peer;

pub use peer::Peer;
