//! Opens and runs WebSocket and TCP sessions, whether they come from a listener or over a link.

#[cfg(feature = "server")]
mod admission;
#[cfg(feature = "server")]
mod context;
#[cfg(feature = "server")]
mod forward;
#[cfg(feature = "server")]
mod inspection;
#[cfg(feature = "server")]
mod io;
#[cfg(feature = "server")]
mod jobs;
#[cfg(not(feature = "server"))]
mod library;
#[cfg(feature = "server")]
mod mailbox;
#[cfg(feature = "server")]
mod meters;
#[cfg(feature = "server")]
mod open;
#[cfg(feature = "server")]
mod outbox;
#[cfg(feature = "server")]
mod permit;
#[cfg(feature = "server")]
mod registry;
#[cfg(feature = "server")]
mod reporter;
#[cfg(feature = "server")]
mod resume;
#[cfg(feature = "server")]
mod rule_state;
#[cfg(feature = "server")]
mod task;

#[cfg(not(feature = "server"))]
pub use self::library::{Opened, SessionContext, open};
#[cfg(feature = "server")]
pub(crate) use self::{
    admission::pass_guards,
    reporter::{Reporter, count_observed},
    rule_state::RuleState,
};
#[cfg(feature = "server")]
pub use self::{
    context::SessionContext,
    inspection::Snapshot,
    mailbox::Command,
    open::{Opened, open},
    registry::Sessions,
};
