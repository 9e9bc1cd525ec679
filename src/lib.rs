//! A sidecar that tides an online game over a bad network, with no change to its client or server.
//!
//! `docs/architecture.md` describes the modules and how they fit. For a browser, only
//! the pure ones are compiled. Without the feature `server`, this is the edge inside a game.

pub mod compression;
pub mod host;
pub mod link;
pub mod message;
pub mod policy;
pub mod protocol;
pub mod rules;
pub mod session;

#[cfg(not(target_family = "wasm"))]
mod accept;
#[cfg(feature = "server")]
pub mod activity;
#[cfg(feature = "server")]
pub mod admin;
#[cfg(not(target_family = "wasm"))]
pub mod app;
#[cfg(not(target_family = "wasm"))]
mod carrier;
#[cfg(feature = "server")]
pub mod cli;
#[cfg(feature = "server")]
pub mod cluster;
#[cfg(not(target_family = "wasm"))]
pub mod config;
#[cfg(not(target_family = "wasm"))]
mod dead_letters;
#[cfg(not(target_family = "wasm"))]
pub mod edge;
#[cfg(not(target_family = "wasm"))]
pub mod gateway;
#[cfg(not(target_family = "wasm"))]
pub mod limits;
#[cfg(not(target_family = "wasm"))]
pub mod net;
#[cfg(not(target_family = "wasm"))]
mod private_file;
#[cfg(not(target_family = "wasm"))]
pub mod relay;
#[cfg(feature = "server")]
pub mod store;
#[cfg(not(target_family = "wasm"))]
pub mod telemetry;
#[cfg(not(target_family = "wasm"))]
pub mod upstream;
#[cfg(target_family = "wasm")]
mod web;
