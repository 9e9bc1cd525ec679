//! The real binary between scripted clients and servers. `support` has the kit.

#[macro_use]
mod support;

mod answers;
mod carriers;
mod command_line;
mod cors;
mod crashes;
mod dead_letters;
mod dedup;
mod device;
mod differential;
mod fleet;
mod frames;
mod front_door;
mod http_keys;
mod http_pressure;
mod http_wire;
mod limits;
mod link_compression;
mod log;
mod observe;
mod operations;
mod outbox;
mod panics;
mod plain_http;
mod players;
mod polling;
mod pressure;
mod protocols;
mod proxy_names;
mod quic;
mod rates;
mod relay;
mod restarts;
mod resume;
mod retries;
mod retry_storm;
mod rogue_edge;
mod servers;
mod soak;
mod stores;
mod streams;
mod tls;
mod transparency;
mod upgrade;
