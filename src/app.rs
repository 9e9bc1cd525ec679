//! Puts a configuration to work: start, listeners, reload and drain.

mod backing;
mod names;
mod running;
mod service;

use std::io;

pub use running::{Running, check, start};
pub use service::Service;

use crate::{config::Endpoint, net::tls::TlsError, store::StoreError};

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
