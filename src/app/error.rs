//! The errors of a start or a reload.

use std::io;

use crate::{config::Endpoint, net::tls::TlsError};

/// Each of these is one line.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {endpoint}: {cause}")]
    Listen { endpoint: Endpoint, cause: io::Error },
    #[error("cannot listen on the address of [fleet]: {0}")]
    Replicas(io::Error),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[cfg(feature = "server")]
    #[error(transparent)]
    Store(#[from] crate::store::StoreError),
    #[error("a change of {0} needs a restart")]
    NeedsRestart(&'static str),
}
