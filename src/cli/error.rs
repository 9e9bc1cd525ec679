//! How a command fails.

/// An error is printed as one line, and nothing looks at its type.
pub type CliResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
