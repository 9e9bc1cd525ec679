//! The pure machines in a seeded simulator.

mod cases;
mod http;
mod link;
mod network;
mod promises;
mod seeds;
mod world;

use self::seeds::for_each_seed;

/// The program's own, which is also much the faster.
#[cfg(feature = "server")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
