//! What the benchmarks and the namespace tests share: hosts, a wire between them, the tunnels
//! that are compared, and a plain game to play through them.
#![allow(dead_code, reason = "each target that includes the rig uses a part of it")]

pub mod alarm;
pub mod contender;
pub mod download;
pub mod figures;
pub mod game;
pub mod host;
pub mod path;
pub mod players;
pub mod process;
pub mod scenario;
pub mod table;
pub mod trace;
pub mod trial;
pub mod wire;
