//! Puts a configuration to work: start, listeners, reload, upgrade and drain.

mod error;
mod inheritance;
mod listener;
mod names;
mod proxy;
mod resources;
mod running;

pub use self::{
    error::StartError,
    inheritance::Inheritance,
    proxy::Proxy,
    running::{Running, Status, check, start, start_with},
};
