//! A sidecar that tides an online game over a bad network, with no change to its client or server.
//!
//! `docs/architecture.md` describes the modules and what each may import.

mod accept;
#[cfg(feature = "server")]
pub mod admin;
pub mod app;
mod carrier;
#[cfg(feature = "server")]
pub mod cli;
pub mod cluster;
pub mod compression;
pub mod config;
pub mod edge;
pub mod gateway;
pub mod host;
pub mod limits;
pub mod link;
pub mod message;
pub mod net;
pub mod policy;
mod private_file;
pub mod protocol;
pub mod relay;
pub mod rules;
pub mod session;
pub mod store;
pub mod telemetry;
pub mod upstream;
