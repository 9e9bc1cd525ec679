//! Opens and runs WebSocket and TCP sessions, whether they come from a listener or over a link.

#[cfg(not(feature = "server"))]
mod library;
mod schedule;
#[cfg(feature = "server")]
mod server;

#[cfg(not(feature = "server"))]
pub use self::library::{Opened, SessionContext, open};
#[cfg(feature = "server")]
pub use self::server::{Command, Opened, SessionContext, Sessions, Snapshot, open};
#[cfg(feature = "server")]
pub(crate) use self::server::{Reporter, RuleState, count_observed, pass_guards};
