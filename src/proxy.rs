//! Where the pure machines meet sockets, clocks and the store.

mod backing;
mod client;
pub mod http;
mod link;
mod listener;
mod names;
mod problem;
mod running;
mod service;
pub mod session;
mod upstream;

use std::io;

pub use client::{Client, ForwardedClient};
pub use problem::Problem;
pub use running::{Running, check, start};
pub use service::Service;
pub use upstream::Upstream;

use crate::{config::Endpoint, store::StoreError, transport::tls::TlsError};

/// Why a configuration cannot be put to work. Each is one line.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {endpoint}: {cause}")]
    Listen { endpoint: Endpoint, cause: io::Error },
    #[error("cannot listen on the address of [fleet]: {0}")]
    Replicas(io::Error),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("a change of {0} needs a restart")]
    NeedsRestart(&'static str),
}
