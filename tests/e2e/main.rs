//! The real binary between scripted clients and servers. `support` has the kit.

#[macro_use]
mod support;

mod crashes;
mod relay;
mod stores;
