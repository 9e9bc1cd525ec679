//! Why an edge did not start.

use std::io;

use crate::{app::StartError, config::ConfigError};

#[derive(Debug, thiserror::Error)]
pub enum EdgeError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("cannot wrap this URL: {0}")]
    Url(String),
    #[error("the URLs of {0} servers are wrapped already, which is the limit")]
    TooManyServers(usize),
    #[error("this system has no loopback address left, and two hosts on one would share cookies")]
    NoLoopbackAddress,
    #[error("the edge has stopped, since it kept panicking")]
    Stopped,
    #[error("the `upstream` of an edge is a link:// address")]
    NotAnEdge,
    #[error("cannot start the edge's thread: {0}")]
    Thread(#[from] io::Error),
}
