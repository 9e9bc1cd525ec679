//! What the code that logs has to know of the log.

/// The target of log lines that are exempt from the log's rate limit, since the operator has asked
/// for them or they have a limit of their own.
pub const UNLIMITED: &str = "unlimited";
