//! Puts a configuration to work: start, listeners, reload and drain.

mod error;
mod listener;
mod names;
mod proxy;
mod resources;
mod running;

pub use self::{
    error::StartError,
    proxy::Proxy,
    running::{Running, Status, check, start},
};
