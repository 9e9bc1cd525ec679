//! Puts a configuration to work: start, listeners, reload, upgrade and drain.

mod error;
#[cfg(feature = "server")]
mod inheritance;
#[cfg(not(feature = "server"))]
mod library;
mod listener;
#[cfg(feature = "server")]
mod names;
#[cfg(feature = "server")]
mod proxy;
#[cfg(feature = "server")]
mod resources;
#[cfg(feature = "server")]
mod running;
mod timing;

pub use self::error::StartError;
#[cfg(not(feature = "server"))]
pub use self::library::{Proxy, Running, start};
#[cfg(feature = "server")]
pub use self::{
    inheritance::Inheritance,
    proxy::Proxy,
    running::{Running, Status, check, start, start_with},
};
