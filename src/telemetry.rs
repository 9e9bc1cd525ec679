//! What the operator sees of the traffic.

mod unprotected;

pub use unprotected::unprotected;

/// The target of log lines that are exempt from the log's rate limit, since the operator has asked
/// for them or they have a limit of their own.
pub const UNLIMITED: &str = "unlimited";
