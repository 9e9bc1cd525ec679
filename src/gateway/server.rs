//! What only a server does: it applies rules to plain requests, and takes the links of edges.

mod admission;
pub mod carriers;
pub mod edge_channel;
mod exchange;
mod observe;
pub mod plain;
pub mod predecessor;
mod recording;
pub mod replies;
mod retry;
pub mod sockets;
