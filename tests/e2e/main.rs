//! The real binary between scripted clients and servers. `support` has the kit.

#[macro_use]
mod support;

mod crashes;
mod front_door;
mod http_keys;
mod http_wire;
mod relay;
mod servers;
mod stores;
