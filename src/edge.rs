//! The edge as a library, for a game that cannot start a second process.
//!
//! ```no_run
//! let url = tideover::edge::wrap("wss://game.example.com/play")?;
//! // The game dials `url` with the client that it already has.
//! tideover::edge::shutdown();
//! # Ok::<(), tideover::edge::EdgeError>(())
//! ```
//!
//! An [`Edge`] is set up in TOML instead, which raw TCP needs.

mod c;
mod configured;
mod error;
mod panics;
mod thread;
mod worker;
mod wrapped;

pub use self::{
    configured::Edge,
    error::EdgeError,
    wrapped::{link_status, network_changed, pause, resume, shutdown, use_folder, wrap},
};
pub use crate::link::{Carrier, LinkStatus};
