//! Each preset with its stock client, through the real binary. `npm ci` here installs them.

#[macro_use]
#[path = "../e2e/support.rs"]
mod support;

mod aspnet;
mod boardgame_io;
mod colyseus;
mod deflate;
mod engine_io;
mod fetch;
mod game;
mod nakama;
mod pinus;
mod presets;
mod reconnect;
mod record;
mod sizes;
mod socket_io;
mod solo_hold;
mod transcripts;
