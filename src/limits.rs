//! Shares out what all clients draw on, so that the biggest user is turned away first.
//!
//! No client has a fixed quota. Each may hold some multiple of what is still free, so one address
//! that hides many players can use most of a resource, and yet always leaves room for the others.

mod account;
mod connections;
mod memory;
mod usage;

pub use self::{
    account::{Account, network},
    connections::{ConnectionLimiter, ConnectionPermit},
    memory::{Charge, Memory, Seniority},
    usage::{Usage, UsageEntry},
};
