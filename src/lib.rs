//! A sidecar that tides an online game over a bad network, with no change to its client or server.
//!
//! `docs/architecture.md` describes the modules and what each may import.

#[cfg(feature = "server")]
pub mod admin;
#[cfg(feature = "server")]
pub mod cli;
pub mod cluster;
pub mod compression;
pub mod config;
pub mod edge;
pub mod host;
pub mod limits;
pub mod link;
pub mod message;
pub mod policy;
mod private_file;
pub mod protocol;
pub mod proxy;
pub mod rules;
pub mod session;
pub mod store;
pub mod telemetry;
pub mod transport;
