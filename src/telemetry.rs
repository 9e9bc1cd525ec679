//! What the operator sees of the traffic: metrics and the journal of requests.

pub mod journal;
pub mod log;
pub mod metrics;
mod unprotected;
pub mod watch;

pub use unprotected::unprotected;
