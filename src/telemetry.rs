//! What the operator sees of the traffic: metrics and the journal of requests.

#[cfg(feature = "server")]
pub mod journal;
pub mod log;
pub mod metrics;
mod unprotected;
#[cfg(feature = "server")]
pub mod watch;

pub use unprotected::unprotected;
