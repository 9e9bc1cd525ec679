//! What the operator sees of the traffic.

mod unprotected;

pub use unprotected::unprotected;
