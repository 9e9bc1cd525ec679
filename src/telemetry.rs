//! What the operator sees of the traffic: metrics, dead letters and the journal of requests.

pub mod dead_letters;
pub mod journal;
pub mod log;
pub mod metrics;
mod unprotected;

pub use unprotected::unprotected;
