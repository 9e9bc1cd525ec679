//! Runs the sessions of a sidecar, with its store, its limits, its metrics and its replicas.

mod admission;
mod context;
mod forward;
mod inspection;
mod io;
mod jobs;
mod mailbox;
mod meters;
mod open;
mod outbox;
mod permit;
mod registry;
mod reporter;
mod resume;
mod rule_state;
mod task;

pub(crate) use self::{
    admission::pass_guards,
    reporter::{Reporter, count_observed},
    rule_state::RuleState,
};
pub use self::{
    context::SessionContext,
    inspection::Snapshot,
    mailbox::Command,
    open::{Opened, open},
    registry::Sessions,
};
